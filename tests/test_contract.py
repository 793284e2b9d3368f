import pytest

from flowbridge.testing.contract import ConnectorContract
from tests.sandbox import BROKERS


class TestConnectors(ConnectorContract):
    @pytest.fixture(params=["memory", *BROKERS])
    def url(self, request, url_of):
        return url_of(request.param)
