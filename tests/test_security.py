import json
import logging
import ssl
import time
import traceback
from base64 import urlsafe_b64encode

import pytest
from faststream.security import SASLPlaintext, SASLScram256

from flowbridge import BrokerError, SettingsError
from flowbridge.testing.contract import Site, collect, numbered, numbers, until
from tests.sandbox import PASSWORD, USER


@pytest.fixture
def sasl_url(sandboxes):
    return f"kafka://127.0.0.1:{sandboxes('kafka').port('sasl')}"


@pytest.fixture(params=["kafka", "amqp", "nats"])
def secure(request, sandboxes, certificates):
    """A site that needs TLS and a login. RabbitMQ wants a client certificate too."""
    sandbox = sandboxes(request.param)
    scheme, listener = {"kafka": ("kafka", "sasl"), "amqp": ("amqps", "tls")}.get(
        sandbox.name, ("nats", "tls")
    )
    tls = {"ca_file": certificates / "ca.pem", "cert_file": certificates / "client.pem"}
    return Site(
        f"{scheme}://127.0.0.1:{sandbox.port(listener)}", {"tls": tls, "username": USER, "password": PASSWORD}
    )


async def round_trip(site):
    bridge = site.bridge()
    received = collect(bridge)
    async with bridge:
        await bridge.publish_many(numbered(3))
        await until(lambda: len(received) == 3)
    return numbers(received)


async def test_a_password_from_a_file_that_never_reaches_the_log(secure, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "secret").write_text(f"{PASSWORD}\r\n")
    secure.options |= {"password": None, "password_file": tmp_path / "secret"}
    assert await round_trip(secure) == [0, 1, 2]
    assert PASSWORD not in caplog.text


async def test_a_password_from_the_environment(secure, monkeypatch):
    monkeypatch.setenv("FLOWBRIDGE_OPTIONS__PASSWORD", secure.options.pop("password"))
    assert await round_trip(secure) == [0, 1, 2]


async def test_faststreams_security_objects(secure, certificates):
    context = ssl.create_default_context(cafile=certificates / "ca.pem")
    context.load_cert_chain(certificates / "client.pem")
    kind = SASLScram256 if secure.url.startswith("kafka") else SASLPlaintext
    assert await round_trip(Site(secure.url, {"security": kind(USER, PASSWORD, context)})) == [0, 1, 2]


async def test_the_tls_option_holds_beside_a_security_object(secure):
    options = {"tls": secure.options["tls"], "security": SASLPlaintext(USER, PASSWORD)}
    assert await round_trip(Site(secure.url, options)) == [0, 1, 2]
    with pytest.raises(BrokerError, match="certificate verify failed"):
        await Site(secure.url, options | {"tls": True}).bridge().start()


async def test_a_wrong_password_is_refused_and_not_shown(secure, caplog):
    caplog.set_level(logging.DEBUG)
    wrong = "hunter2"
    site = Site(secure.url.replace("://", f"://{USER}:{wrong}@"), {"tls": secure.options["tls"]})
    with pytest.raises(
        BrokerError, match=r"invalid credentials|Login was refused|Authorization Violation"
    ) as raised:
        await site.bridge().start()
    assert wrong not in caplog.text + "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("fault", ["another authority", "the system's authorities", "another host name"])
async def test_an_untrusted_certificate_is_refused(secure, certificates, fault):
    if fault == "another host name":
        secure.url = secure.url.replace("127.0.0.1", "localhost")
    else:
        secure.options["tls"] = fault != "another authority" or {"ca_file": certificates / "other-ca.pem"}
    with pytest.raises(BrokerError, match="certificate verify failed"):
        await secure.bridge().start()


async def test_a_missing_secret_or_certificate_is_named():
    with pytest.raises(SettingsError, match=r"absent\.pem"):
        await Site("amqps://127.0.0.1:1", {"tls": {"ca_file": "absent.pem"}}).bridge().start()
    with pytest.raises(SettingsError, match="secret in absent"):
        await Site("kafka://127.0.0.1:1", {"username": "u", "password_file": "absent"}).bridge().start()


@pytest.mark.parametrize("mechanism", ["plain", "scram-sha-256", "scram-sha-512", "oauth"])
async def test_each_sasl_mechanism_of_kafka(sasl_url, certificates, tmp_path, caplog, mechanism):
    caplog.set_level(logging.DEBUG)
    login, secret = {"username": USER, "password": PASSWORD}, PASSWORD
    if mechanism == "oauth":  # the test broker takes unsigned tokens
        parts = [{"alg": "none"}, {"sub": USER, "iat": time.time() - 60, "exp": time.time() + 600}]
        secret = "".join(
            urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts
        )
        (tmp_path / "token").write_text(secret)
        login = {"token_file": tmp_path / "token"}
    options = {"tls": {"ca_file": certificates / "ca.pem"}, "sasl": mechanism, **login}
    assert await round_trip(Site(sasl_url, options)) == [0, 1, 2]
    assert secret not in caplog.text


async def test_a_client_certificate_for_kafka(sandboxes, certificates):
    url = f"kafka://127.0.0.1:{sandboxes('kafka').port('tls')}"
    tls = {"ca_file": certificates / "ca.pem"}
    assert await round_trip(Site(url, {"tls": tls | {"cert_file": certificates / "client.pem"}})) == [0, 1, 2]
    with pytest.raises(BrokerError, match="TLS options"):
        await Site(url, {"tls": tls}).bridge().start()
