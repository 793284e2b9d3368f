import subprocess
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

from servers.base import CACHE, Server, installed, require_java, run

VERSION = "2.6.13.Final"


class Apicurio(Server):
    """A schema registry that keeps its schemas in memory."""

    port_names = ("plain",)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.ports['plain']}/apis/ccompat/v7"

    def install(self):
        def unpack(folder):
            require_java()
            folder.mkdir()
            artifact = f"-Dartifact=io.apicurio:apicurio-registry-app:{VERSION}:tar.gz:all"
            run("mvn", "-q", "-B", "dependency:copy", artifact, "-DoutputDirectory=.", cwd=folder)
            [archive] = folder.glob("*.tar.gz")
            subprocess.run(["tar", "xzf", archive], cwd=folder, check=True)
            archive.unlink()

        folder = installed(CACHE / f"apicurio-{VERSION}", unpack)
        return folder / f"apicurio-registry-app-{VERSION}-runner.jar"

    def answers(self):
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"{self.url}/subjects", timeout=10):
            return True
        return False

    def start(self):
        place = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self.ports['plain']}"]
        return self.spawn(
            "java", "-Xmx512m", "-XX:TieredStopAtLevel=1", *place, "-jar", self.install(), cwd=self.home
        )
