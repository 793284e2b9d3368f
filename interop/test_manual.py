import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("heading", "wiring"), [("Kafka", "kafka"), ("RabbitMQ", "amqp"), ("Artemis", "amqp1")]
)
def test_the_channels_in_the_manual_are_the_ones_that_run(heading, wiring):
    manual = (ROOT / "docs/interop.md").read_text(encoding="utf-8")
    shown = re.search(f"### Quarkus on {heading}\n.*?```properties\n(.*?)```", manual, re.DOTALL)[1]
    run = (ROOT / f"interop/quarkus/config/{wiring}.properties").read_text()
    run = run.replace("${PEER_IN}", "flow-in").replace("${PEER_OUT}", "flow-out")
    channels = re.compile(r"^mp\.messaging\.\w+\.flow-.*", re.MULTILINE)
    assert channels.findall(shown) == channels.findall(run) != []
