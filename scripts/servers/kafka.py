import base64
import os
import struct

from servers.base import PASSWORD, USER, Server, from_maven, run

KAFKA_VERSION = "4.2.1"


class Kafka(Server):
    port_names = ("plain", "controller", "sasl", "tls")
    greeting = struct.pack(">ihhih", 10, 18, 0, 1, -1)  # ApiVersions

    @property
    def url(self):
        return f"kafka://127.0.0.1:{self.ports['plain']}"

    def install(self):
        artifacts = [f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.slf4j:slf4j-simple:1.7.36"]
        return from_maven(f"kafka-{KAFKA_VERSION}", artifacts)

    def properties(self):
        protocols = {"plain": "PLAINTEXT", "controller": "PLAINTEXT"}
        if self.certificates:
            protocols |= {"sasl": "SASL_SSL", "tls": "SSL"}
        properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@127.0.0.1:{self.ports['controller']}",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAIN",
            "listeners": ",".join(f"{name.upper()}://127.0.0.1:{self.ports[name]}" for name in protocols),
            "listener.security.protocol.map": ",".join(f"{n.upper()}:{p}" for n, p in protocols.items()),
            "log.dirs": self.home / "data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            # A killed broker may register again only once its old session has run out.
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
        }
        if self.certificates:
            jaas = "listener.name.sasl.{}.sasl.jaas.config".format
            module = "org.apache.kafka.common.security.{}LoginModule required {};".format
            properties |= {
                "ssl.keystore.type": "PEM",
                "ssl.keystore.location": self.certificates / "server.pem",
                "ssl.truststore.type": "PEM",
                "ssl.truststore.location": self.certificates / "ca.pem",
                "listener.name.tls.ssl.client.auth": "required",
                "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
                jaas("plain"): module("plain.Plain", f'user_{USER}="{PASSWORD}"'),
                jaas("scram-sha-256"): module("scram.Scram", ""),
                jaas("scram-sha-512"): module("scram.Scram", ""),
                jaas("oauthbearer"): module(
                    "oauthbearer.OAuthBearer", 'unsecuredLoginStringClaim_sub="broker"'
                ),
            }
        return "".join(f"{key}={value}\n" for key, value in properties.items())

    def start(self):
        java = [
            "java",
            "-Xmx1g",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-cp",
            f"{self.install()}/*",
        ]
        config = self.home / "server.properties"
        if not (self.home / "data" / "meta.properties").exists():
            config.write_text(self.properties())
            cluster = base64.b16encode(os.urandom(11)).decode()[:21] + "A"
            logins = [
                f"--add-scram=SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]" for bits in (256, 512)
            ]
            run(*java, "kafka.tools.StorageTool", "format", "-t", cluster, "-c", config, *logins)
        return self.spawn(*java, "kafka.Kafka", config)
