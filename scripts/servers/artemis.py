from servers.base import PASSWORD, USER, Server, from_maven

ARTEMIS_VERSION = "2.57.0"
PERMISSIONS = (
    "createNonDurableQueue deleteNonDurableQueue createDurableQueue deleteDurableQueue "
    "createAddress deleteAddress consume browse send"
)

# The permissions, address settings and addresses are those of `artemis create`, so that tests meet the
# defaults that users do. Its limit on disk use is off, as that counts the whole disk.
BROKER = """<configuration xmlns="urn:activemq"><core xmlns="urn:activemq:core">
<journal-type>NIO</journal-type>
<journal-pool-files>10</journal-pool-files>
<max-redelivery-records>1</max-redelivery-records>
<max-disk-usage>-1</max-disk-usage>
<jmx-management-enabled>false</jmx-management-enabled>
<acceptors>{acceptors}</acceptors>
<security-settings>
  <security-setting match="#">{permissions}</security-setting>
  <security-setting match="activemq.management.#">
    {permissions}<permission type="manage" roles="amq"/>
  </security-setting>
</security-settings>
<address-settings><address-setting match="#">
  <dead-letter-address>DLQ</dead-letter-address>
  <expiry-address>ExpiryQueue</expiry-address>
  <redelivery-delay>0</redelivery-delay>
  <address-full-policy>PAGE</address-full-policy>
  <auto-create-queues>true</auto-create-queues>
  <auto-create-addresses>true</auto-create-addresses>
  <auto-delete-queues>false</auto-delete-queues>
  <auto-delete-addresses>false</auto-delete-addresses>
  <max-read-page-messages>-1</max-read-page-messages>
  <max-read-page-bytes>20M</max-read-page-bytes>
</address-setting></address-settings>
<addresses>
  <address name="DLQ"><anycast><queue name="DLQ"/></anycast></address>
  <address name="ExpiryQueue"><anycast><queue name="ExpiryQueue"/></anycast></address>
</addresses>
</core></configuration>
"""

LOGIN = """activemq {
  org.apache.activemq.artemis.spi.core.security.jaas.PropertiesLoginModule required
    org.apache.activemq.jaas.properties.user="users"
    org.apache.activemq.jaas.properties.role="roles";
};
"""


class Artemis(Server):
    port_names = ("plain", "tls")
    greeting = b"AMQP\x03\x01\x00\x00"

    @property
    def url(self):
        return f"amqp1://{USER}:{PASSWORD}@127.0.0.1:{self.ports['plain']}"

    def install(self):
        modules = ["artemis-server", "artemis-amqp-protocol"]
        artifacts = [f"org.apache.artemis:{module}:{ARTEMIS_VERSION}" for module in modules]
        return from_maven(f"artemis-{ARTEMIS_VERSION}", [*artifacts, "org.slf4j:slf4j-simple:2.0.17"])

    def configuration(self):
        listeners = {"plain": ""}
        if self.certificates:
            key_store = self.certificates / "server.pem"
            listeners["tls"] = f";sslEnabled=true;keyStoreType=PEM;keyStorePath={key_store}"
        acceptor = '<acceptor name="{}">tcp://127.0.0.1:{}?securityDomain=activemq{}</acceptor>'.format
        return BROKER.format(
            acceptors="".join(acceptor(name, self.ports[name], more) for name, more in listeners.items()),
            permissions="".join(f'<permission type="{each}" roles="amq"/>' for each in PERMISSIONS.split()),
        )

    def start(self):
        etc = self.home / "etc"
        etc.mkdir(exist_ok=True)
        (etc / "broker.xml").write_text(self.configuration())
        (etc / "login.config").write_text(LOGIN)
        (etc / "users").write_text(f"{USER}={PASSWORD}\nunprivileged={PASSWORD}\n")
        (etc / "roles").write_text(f"amq={USER}\n")
        return self.spawn(
            "java",
            "-Xmx1g",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            f"-Djava.security.auth.login.config={etc / 'login.config'}",
            "-cp",
            f"{self.install()}/*",
            "org.apache.activemq.artemis.core.server.embedded.Main",
            self.home,
            cwd=self.home,
        )
