from contextlib import ExitStack
from functools import cache

import pytest

from interop.brokers import running
from interop.pairs import paired

PAIRS = ["quarkus/kafka", "quarkus/amqp", "quarkus/amqp1", "java-sdk/kafka", "go-sdk/kafka"]


def pytest_configure(config):
    config.addinivalue_line("markers", "pairs(word): runs for the pairs that have the word in their name")


def pytest_generate_tests(metafunc):
    if "pair" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("pairs")
        names = [name for name in PAIRS if marker is None or marker.args[0] in name]
        metafunc.parametrize("pair", names, indirect=True)


@pytest.fixture(scope="session")
def pair_named(tmp_path_factory):
    """Starts each broker and each pair when a test first needs it, and keeps it to the end."""
    with ExitStack() as started:

        @cache
        def url_of(broker):
            return started.enter_context(running(broker))

        @cache
        def pair(name):
            log = tmp_path_factory.mktemp("peer") / "log"
            return started.enter_context(paired(name, url_of(name.partition("/")[2]), log))

        yield pair


@pytest.fixture
def pair(request, pair_named):
    return pair_named(request.param)
