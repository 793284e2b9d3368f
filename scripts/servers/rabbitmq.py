import os

from servers.base import PASSWORD, USER, Server, from_conda_forge


class RabbitMQ(Server):
    port_names = ("plain", "tls", "distribution", "epmd")
    greeting = b"AMQP\x00\x00\x09\x01"

    @property
    def url(self):
        return f"amqp://{USER}:{PASSWORD}@127.0.0.1:{self.ports['plain']}/"

    def configuration(self):
        settings = {
            "listeners.tcp.1": f"127.0.0.1:{self.ports['plain']}",
            "distribution.listener.interface": "127.0.0.1",
            "default_user": USER,
            "default_pass": PASSWORD,
            "log.console": "true",
            "log.console.level": "warning",
        }
        if self.certificates:
            settings |= {
                "listeners.ssl.1": f"127.0.0.1:{self.ports['tls']}",
                "ssl_options.cacertfile": self.certificates / "ca.pem",
                "ssl_options.certfile": self.certificates / "server.pem",
                "ssl_options.keyfile": self.certificates / "server.pem",
                "ssl_options.verify": "verify_peer",
                "ssl_options.fail_if_no_peer_cert": "true",
            }
        return "".join(f"{key} = {value}\n" for key, value in settings.items())

    def start(self):
        prefix = from_conda_forge("rabbitmq-server", "4.2")
        config = self.home / "rabbitmq.conf"
        if not config.exists():
            config.write_text(self.configuration())
        (self.home / "plugins").write_text("[].\n")
        environment = os.environ | {
            "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.home),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self.ports["epmd"]),
            "RABBITMQ_NODENAME": "flowbridge@localhost",
            "RABBITMQ_DIST_PORT": str(self.ports["distribution"]),
            "RABBITMQ_CONFIG_FILE": str(config),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.home / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.home / "data"),
            "RABBITMQ_LOG_BASE": str(self.home / "log"),
        }
        # Erlang would start its port mapper as a daemon, which `down` could not find.
        self.spawn(prefix / "bin" / "epmd", env=environment)
        return self.spawn(prefix / "lib/rabbitmq/sbin/rabbitmq-server", env=environment, cwd=self.home)
