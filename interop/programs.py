"""Builds the peers, and gives the commands that run them."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent
MAVEN = ["mvn", "--batch-mode", "--quiet", "package", "-DskipTests"]


def quarkus(wiring, *options):
    """`wiring` names a file in quarkus/config, and `options` go to the JVM."""
    jar = _built("quarkus", "quarkus-app/quarkus-run.jar", MAVEN)
    config = HERE / "quarkus/config" / f"{wiring}.properties"
    return ["java", *options, f"-Dquarkus.config.locations={config.as_uri()}", "-jar", jar]


def java_sdk(_wiring):
    return ["java", "-cp", _built("java-sdk", "peer.jar", MAVEN).with_name("*"), "peer.Main"]


def go_sdk(_wiring):
    return [_built("go-sdk", "peer", ["go", "build", "-o", "target/peer"])]


COMMANDS = {"quarkus": quarkus, "java-sdk": java_sdk, "go-sdk": go_sdk}


def _built(name, product, build):
    folder = HERE / name
    product = folder / "target" / product
    sources = [path for pattern in ("*.*", "src/**/*") for path in folder.glob(pattern)]
    if not product.exists() or any(path.stat().st_mtime > product.stat().st_mtime for path in sources):
        subprocess.run(build, cwd=folder, check=True, timeout=900)
        product.touch()  # a build that finds nothing to do leaves it as old as it was
    return product
