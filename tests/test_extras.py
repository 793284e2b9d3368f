import subprocess
import sys

import pytest

CASES = [
    ("dbos", "dbos", "import flowbridge.engines.dbos"),
    ("temporal", "temporalio", "import flowbridge.engines.temporal"),
    ("langgraph", "langgraph", "import flowbridge.engines.langgraph"),
    ("sql", "sqlalchemy", "import flowbridge.sql"),
    ("postgres", "psycopg", "from flowbridge.sql import Store; Store(Bridge(), 'postgresql://127.0.0.1/a')"),
    ("avro", "fastavro", "import flowbridge.avro"),
    ("telemetry", "opentelemetry", "import flowbridge.telemetry"),
    ("testing", "pytest", "import flowbridge.testing.contract"),
    ("amqp1", "proton", "Bridge('amqp1://127.0.0.1')"),
    ("nats", "nats", "Bridge('nats://127.0.0.1')"),
    ("pulsar", "pulsar", "Bridge('pulsar://127.0.0.1')"),
]


@pytest.mark.parametrize(("extra", "library", "use"), CASES, ids=range(len(CASES)))
def test_a_missing_extra_is_named(extra, library, use):
    program = f"import sys; sys.modules[{library!r}] = None; from flowbridge import Bridge; {use}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"install it as flowbridge[{extra}]" in result.stderr.splitlines()[-1]
