import pytest

from flowbridge.testing.contract import ConnectorContract


class TestConnectors(ConnectorContract):
    @pytest.fixture(params=["memory", "kafka", "amqp"])
    def url(self, request, url_of):
        return url_of(request.param)
