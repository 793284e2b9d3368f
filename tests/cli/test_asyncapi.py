import json
import shutil
import subprocess
import tarfile

import jsonschema
import pytest

SERVICE = """
from decimal import Decimal
from pydantic import BaseModel
from flowbridge import Bridge, Event

class Line(BaseModel):
    price: Decimal

class Order(BaseModel):
    lines: list[Line]
    note: str | None = None

bridge = Bridge()

@bridge.on("order.placed")
async def placed(event: Event[Order]): ...

@bridge.on("order.*")
async def other(event): ...
"""


@pytest.fixture(scope="module")
def official_schema(tmp_path_factory):
    """AsyncAPI's own, which is published only on npm."""
    if not shutil.which("npm"):
        pytest.skip("the official AsyncAPI schema needs npm")
    folder = tmp_path_factory.mktemp("asyncapi")
    subprocess.run(["npm", "pack", "@asyncapi/specs@6.11.1"], cwd=folder, check=True, capture_output=True)
    with tarfile.open(next(folder.glob("*.tgz"))) as archive:
        return json.load(archive.extractfile("package/schemas/3.0.0-without-$id.json"))


@pytest.fixture(params=["memory://", "kafka://one:9092,two:9092", "amqp://user:secret@rabbit/orders"])
def document(cli_for, request):
    cli = cli_for()
    cli.configure(f'url = "{request.param}"\n[outgoing.audit]\nurl = "amqps://audit"\ntypes = ["a", "b.*"]')
    (cli.folder / "service.py").write_text(SERVICE)
    return cli("asyncapi", "service:bridge")


def test_the_document_has_the_channels_and_payloads_and_no_secret(document):
    found = json.loads(document)
    assert sorted(each["action"] for each in found["operations"].values()) == ["receive"] * 2 + ["send"] * 3
    assert {each["address"] for each in found["channels"].values()} == {"flow-in", "flow-out", "audit"}
    assert found["components"]["schemas"]["Order"]["required"] == ["lines"]
    assert (found["info"]["title"], "secret" in document) == ("first", False)


def test_the_document_validates_against_the_official_schema(document, official_schema):
    assert not [
        error.message[:300]
        for error in jsonschema.Draft7Validator(official_schema).iter_errors(json.loads(document))
    ]
