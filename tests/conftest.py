import os
import re
from uuid import uuid4

import psycopg
import pytest
from hypothesis import settings

from flowbridge.testing.contract import Site
from tests.certificates import write_certificates
from tests.sandbox import BROKERS, Sandbox, Unavailable

SERVERS = [*BROKERS, "temporal", "postgres", "registry"]

# These servers live for minutes, so a quick start is worth more than their top speed.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each process starts its own servers, so the tests of one server go to one process."""
    for item in items:
        words = {*re.split(r"[\W_]+", item.nodeid), *item.fixturenames}
        if server := next((name for name in SERVERS if name in words), None):
            item.add_marker(pytest.mark.xdist_group("kafka" if server == "registry" else server))


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith("FLOWBRIDGE_") and not name.startswith("FLOWBRIDGE_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    write_certificates(directory)
    return directory


@pytest.fixture(scope="session")
def sandboxes(tmp_path_factory, certificates):
    """Gives the session's own broker of a name, started if it is not up."""
    directory = tmp_path_factory.mktemp("brokers")
    started = {}

    def sandbox(name):
        broker = started.setdefault(name, Sandbox(name, directory, certificates))
        try:
            broker.up()
        except Unavailable as advice:
            del started[name]
            (pytest.fail if os.environ.get("FLOWBRIDGE_TEST_REQUIRE_BROKERS") else pytest.skip)(str(advice))
        return broker

    yield sandbox
    for broker in started.values():
        broker.down()


@pytest.fixture(scope="session")
def url_of(sandboxes):
    def url(name):
        if name == "memory":
            return "memory://"
        return os.environ.get(f"FLOWBRIDGE_TEST_{name.upper()}_URL") or sandboxes(name).url

    return url


@pytest.fixture(params=["memory", *BROKERS])
def site(request, url_of):
    return Site(url_of(request.param))


@pytest.fixture(params=["kafka", "amqp", "nats"])
def real_site(request, url_of):
    return Site(url_of(request.param))


@pytest.fixture(params=BROKERS)
def sandbox(request, sandboxes):
    return sandboxes(request.param)


@pytest.fixture
def kafka(url_of):
    return Site(url_of("kafka"))


@pytest.fixture
def amqp(url_of):
    return Site(url_of("amqp"))


@pytest.fixture
def postgres(url_of):
    """The URL of an empty schema."""
    schema = f"test_{uuid4().hex}"
    with psycopg.connect(url_of("postgres"), autocommit=True) as connection:
        connection.execute(f"create schema {schema}")
    return f"{url_of('postgres')}?options=-csearch_path%3D{schema}"
