import os
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from tests.sandbox import Sandbox


@contextmanager
def running(name):
    """The URL of the broker that `scripts/brokers up` exported, or of one that lasts for the block."""
    if url := os.environ.get(f"FLOWBRIDGE_TEST_{name.upper()}_URL"):
        yield url
        return
    with TemporaryDirectory() as directory:
        broker = Sandbox(name, directory)
        try:
            broker.up()
            yield broker.url
        finally:
            broker.down()
