import base64
import hashlib
import socket
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

from servers.base import PASSWORD, USER, Server, from_maven

VERSION = "4.2.4"
PASSWORD_HASH = "$apr1$loopback$tXRSXXIHBBpmF6K4NbDvb0"  # openssl passwd -apr1
TOKEN_KEY = base64.b64encode(hashlib.sha256(PASSWORD.encode()).digest()).decode()


class Pulsar(Server):
    port_names = ("plain", "tls", "http", "bookie")

    @property
    def url(self):
        return f"pulsar://127.0.0.1:{self.ports['plain']}"

    def install(self):
        artifacts = [f"org.apache.pulsar:pulsar-broker:{VERSION}", "org.slf4j:slf4j-simple:2.0.17"]
        # Left to itself, Maven picks versions of the broker's libraries that do not work together.
        versions = (
            "<dependencyManagement><dependencies><dependency><groupId>org.apache.pulsar</groupId>"
            f"<artifactId>pulsar</artifactId><version>{VERSION}</version><type>pom</type><scope>import</scope>"
            "</dependency></dependencies></dependencyManagement>"
        )
        return from_maven(f"pulsar-{VERSION}", artifacts, versions)

    def properties(self):
        """For the broker and its bookie. Retention, topic deletion and syncing keep Pulsar's defaults."""
        properties = {
            "clusterName": "standalone",
            "bindAddress": "127.0.0.1",
            "advertisedAddress": "127.0.0.1",
            "brokerServicePort": self.ports["plain"],
            "webServicePort": self.ports["http"],
            "listeningInterface": socket.if_indextoname(1),
            "allowLoopback": "true",
            "allowEphemeralPorts": "true",  # without it, the bookie ignores the port that it is given
            "managedLedgerDefaultEnsembleSize": 1,
            "managedLedgerDefaultWriteQuorum": 1,
            "managedLedgerDefaultAckQuorum": 1,
            "defaultNumberOfNamespaceBundles": 1,
            "loadBalancerEnabled": "false",
            "loadManagerClassName": "org.apache.pulsar.broker.loadbalance.NoopLoadManager",
            "diskUsageThreshold": 0.999,
            "diskUsageWarnThreshold": 0.999,
        }
        if self.certificates:
            providers = "org.apache.pulsar.broker.authentication.AuthenticationProvider{}".format
            logins = base64.b64encode(f"{USER}:{PASSWORD_HASH}".encode()).decode()
            properties |= {
                "brokerServicePortTls": self.ports["tls"],
                "tlsCertificateFilePath": self.certificate_alone(),
                "tlsKeyFilePath": self.certificates / "server.pem",
                "tlsTrustCertsFilePath": self.certificates / "ca.pem",
                "authenticationEnabled": "true",
                "authenticationProviders": ",".join(map(providers, ["Basic", "Token", "Tls"])),
                "basicAuthConf": f"data:;base64,{logins}",
                "tokenSecretKey": f"data:;base64,{TOKEN_KEY}",
                "anonymousUserRole": "anonymous",  # logins are for the whole broker, not for one listener
            }
        return "".join(f"{key}={value}\n" for key, value in properties.items())

    def certificate_alone(self):
        """The broker cannot read a certificate from a file that also has its key."""
        _, begin, rest = (self.certificates / "server.pem").read_text().partition("-----BEGIN CERTIFICATE")
        path = self.home / "certificate.pem"
        path.write_text(begin + rest)
        return path

    def answers(self):
        """The broker listens before its default namespace is there."""
        url = f"http://127.0.0.1:{self.ports['http']}/admin/v2/namespaces/public/default/bundles"
        with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5):
            return True
        return False

    def start(self):
        config = self.home / "standalone.conf"
        config.write_text(self.properties())
        opened = [
            "java.io",
            "java.lang",
            "java.nio",
            "java.util.zip",
            "jdk.internal.misc",
            "sun.net",
            "sun.nio.ch",
        ]
        return self.spawn(
            *["java", "-Xms256m", "-Xmx1g", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"],
            *["-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"],
            *[f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in opened],
            "-Djava.net.preferIPv4Stack=true",
            f"-Djava.io.tmpdir={self.home}",  # a killed broker leaves its native libraries there
            "-Dslf4j.provider=org.slf4j.simple.SimpleServiceProvider",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            *["-cp", f"{self.install()}/*", "org.apache.pulsar.PulsarStandaloneStarter"],
            *["--config", config, "--no-functions-worker", "--no-stream-storage"],
            *["--bookkeeper-port", str(self.ports["bookie"])],
            cwd=self.home,
        )
