import json
import os
import shutil

from servers.base import CACHE, PASSWORD, USER, Server, installed, require, run

VERSION = "2.15.3"


class Nats(Server):
    """It speaks first, and takes TLS on the same port where a client asks for it."""

    port_names = ("plain",)

    def __init__(self, home, certificates):
        super().__init__(home, certificates)
        self.ports["tls"] = self.ports["plain"]

    @property
    def url(self):
        return f"nats://{USER}:{PASSWORD}@127.0.0.1:{self.ports['plain']}"

    def program(self):
        def build(folder):
            require(["go"], "NATS needs nats-server, or Go to build it: apt-get install nats-server")
            module = f"github.com/nats-io/nats-server/v2@v{VERSION}"
            run("go", "install", module, env=os.environ | {"GOBIN": str(folder)})

        return shutil.which("nats-server") or installed(CACHE / f"nats-{VERSION}", build) / "nats-server"

    def start(self):
        config = {
            "listen": f"127.0.0.1:{self.ports['plain']}",
            "jetstream": {"store_dir": str(self.home / "data")},
            "authorization": {"user": USER, "password": PASSWORD},
        }
        if self.certificates:
            pem = str(self.certificates / "server.pem")
            config |= {"tls": {"cert_file": pem, "key_file": pem}, "allow_non_tls": True}
        (self.home / "server.conf").write_text(json.dumps(config))
        return self.spawn(self.program(), "--config", self.home / "server.conf")
