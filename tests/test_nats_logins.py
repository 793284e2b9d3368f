"""A NATS server has one kind of login, so each kind here gets a server of its own."""

import json
import logging
import os
import shutil
import subprocess
from base64 import urlsafe_b64encode
from pathlib import Path

import nkeys
import pytest

from flowbridge import BrokerError
from flowbridge.testing.contract import Site
from tests.test_security import round_trip


@pytest.fixture
def serve(sandboxes, tmp_path, unused_tcp_port):
    sandboxes("nats")  # which installs the program
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    program = shutil.which("nats-server") or max(cache.glob("flowbridge/nats-*/nats-server"))
    servers = []

    def serve(**config):
        config = {
            "listen": f"127.0.0.1:{unused_tcp_port}",
            "jetstream": {"store_dir": str(tmp_path)},
        } | config
        (tmp_path / "server.conf").write_text(json.dumps(config))
        servers.append(subprocess.Popen([program, "-c", tmp_path / "server.conf"], stderr=subprocess.PIPE))
        assert any(b"Server is ready" in line for line in servers[-1].stderr)
        return f"nats://{config['listen']}"

    yield serve
    for server in servers:
        with server:
            server.kill()


class Identity:
    def __init__(self, kind):
        self.seed = nkeys.encode_seed(os.urandom(32), kind).decode()
        self._pair = nkeys.from_seed(self.seed.encode())
        self.key = self._pair.public_key.decode()

    def vouch_for(self, other, **claims):
        def encoded(part):
            return urlsafe_b64encode(part).rstrip(b"=")

        parts = [{"typ": "JWT", "alg": "ed25519-nkey"}, {"iss": self.key, "sub": other.key}]
        parts[1]["nats"] = claims | {"version": 2}
        signed = b".".join(encoded(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + encoded(self._pair.sign(signed))).decode()


async def test_a_token_from_a_file(serve, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    site = Site(serve(authorization={"token": "sesame"}), {"token_file": tmp_path / "token"})
    (tmp_path / "token").write_text("barley\n")
    with pytest.raises(BrokerError, match="Authorization Violation"):
        await round_trip(site)
    (tmp_path / "token").write_text("sesame\r\n")
    assert await round_trip(site) == [0, 1, 2]
    assert "sesame" not in caplog.text


async def test_a_credentials_file(serve, tmp_path):
    operator, user = Identity(nkeys.PREFIX_BYTE_OPERATOR), Identity(nkeys.PREFIX_BYTE_USER)
    system, account = Identity(nkeys.PREFIX_BYTE_ACCOUNT), Identity(nkeys.PREFIX_BYTE_ACCOUNT)
    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = unlimited | dict.fromkeys(["conn", "mem_storage", "disk_storage"], -1)
    url = serve(
        operator=operator.vouch_for(operator, type="operator"),
        system_account=system.key,
        resolver="MEMORY",
        resolver_preload={
            system.key: operator.vouch_for(system, type="account"),
            account.key: operator.vouch_for(account, type="account", limits=limits),
        },
    )
    blocks = {"NATS USER JWT": account.vouch_for(user, type="user", **unlimited), "USER NKEY SEED": user.seed}
    text = "".join(
        f"-----BEGIN {name}-----\n{body}\n------END {name}------\n\n" for name, body in blocks.items()
    )
    (tmp_path / "user.creds").write_text(text, newline="\r\n")
    assert await round_trip(Site(url, {"credentials_file": tmp_path / "user.creds"})) == [0, 1, 2]
    (tmp_path / "user.creds").write_text("not credentials")
    with pytest.raises(BrokerError, match="do not contain the required markers"):
        await round_trip(Site(url, {"credentials_file": tmp_path / "user.creds"}))


async def test_a_server_without_jetstream_is_named(serve):
    with pytest.raises(BrokerError, match="JetStream is not enabled"):
        await round_trip(Site(serve(jetstream=False)))
