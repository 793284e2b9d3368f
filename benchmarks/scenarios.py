"""What is measured. The first side of each scenario is flowbridge."""

from dataclasses import dataclass, field, replace

from benchmarks.workload import Shape

TUNED = {
    "kafka": {"FastStream tuned": "faststream_kafka:Tuned"},
    "amqp": {"FastStream tuned": "faststream_rabbit:Tuned"},
}
DOCUMENTED = {
    "kafka": {"FastStream as documented": "faststream_kafka:Documented"},
    "amqp": {"FastStream as documented": "faststream_rabbit:Documented"},
}
OTHERS = {
    "kafka": {
        "FastStream tuned, on confluent-kafka": "faststream_kafka:TunedConfluent",
        "aiokafka": "raw:Aiokafka",
        "confluent-kafka": "raw:Confluent",
    },
    "amqp": {"aiormq, no codec": "raw:AiormqNoCodec"},
}
WAITING = {
    "FastStream, a subscriber per partition": "faststream_kafka:ByPartition",
    "FastStream, batches split by key by hand": "faststream_kafka:ByKey",
    "faststream-concurrent-aiokafka (no order)": "faststream_kafka:Concurrent",
}
NAMES = {"kafka": "Kafka", "amqp": "RabbitMQ"}
COUNTS = {"kafka": 100_000, "amqp": 10_000}


@dataclass(frozen=True)
class Scenario:
    table: str
    name: str
    broker: str
    job: str
    shape: Shape
    peers: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    """Fewer events for sides that would take minutes."""
    ours: str = "bridge:Flowbridge"

    @property
    def sides(self):
        return {"flowbridge": self.ours} | self.peers


def _headline():
    for broker, name in NAMES.items():
        shape, peers = Shape(COUNTS[broker]), TUNED[broker] | OTHERS[broker]
        yield Scenario("throughput", f"{name} publish_many", broker, "publish_many", shape, peers)
        yield Scenario("throughput", f"{name} consume", broker, "consume", shape, peers)
        shape = Shape(COUNTS[broker] // 2)
        yield Scenario(
            "throughput", f"{name} 256 tasks", broker, "publish_from_256_tasks", shape, TUNED[broker]
        )
        yield Scenario("latency", name, broker, "latency", Shape(2250), DOCUMENTED[broker])
    slow = dict(zip(WAITING, (2000, 40_000, 10_000), strict=True))
    yield Scenario(
        "waiting", "Kafka 5 ms handlers", "kafka", "consume", Shape(40_000, handler="wait"), WAITING, slow
    )
    peer = {
        "FastStream test broker, tuned": "faststream_kafka:InMemory",
        "FastStream test broker, as documented": "faststream_kafka:InMemoryDocumented",
    }
    yield Scenario(
        "throughput",
        "Memory end to end",
        "memory",
        "end_to_end",
        Shape(100_000),
        peer,
        dict.fromkeys(peer, 3000),
    )
    for job in ("decode", "encode"):
        yield Scenario("throughput", job.title(), "memory", job, Shape(50_000), {"SDK bindings": "raw:Sdk"})


def _other_inputs():
    for broker, name in NAMES.items():
        usual = Shape(COUNTS[broker] * 3 // 10)
        both = {
            "16 KB": Shape(2500, padding=16_000),
            "512 KB": Shape(100, padding=512_000),
            "binary": replace(usual, binary=True),
            "512 KB binary": Shape(300, padding=512_000, binary=True),
            "structured": replace(usual, mode="structured"),
            "20 extensions": replace(usual, extensions=20),
            "one key": replace(usual, keys=1),
            "all keys different": replace(usual, keys=usual.count),
        }
        consuming = {
            "1,000 types": replace(usual, types=1000),
            "10,000 handlers come and go": replace(usual, handler="churn"),
            "def handlers": replace(usual, handler="def"),
        }
        jobs = [
            ("publish_many", both | {"SDK events": replace(usual, sdk_events=True)}),
            ("consume", both | consuming),
        ]
        for job, shapes in [*jobs, ("publish_one_by_one", {"350 bytes": Shape(2000)})]:
            for label, shape in shapes.items():
                yield Scenario("inputs", f"{name} {job}, {label}", broker, job, shape, TUNED[broker])


def _connectors():
    for broker, name in {"amqp1": "AMQP 1.0", "nats": "NATS", "pulsar": "Pulsar"}.items():
        peers = {"client and SDK": f"{broker}:Glue"}
        for size, shape in {"": Shape(20_000), ", 16 KB": Shape(5000, padding=16_000)}.items():
            for job in ("publish_many", "consume"):
                yield Scenario("connectors", f"{name} {job}{size}", broker, job, shape, peers)


def _backlogs():
    for broker, name in NAMES.items():
        for count in (100_000, 1_000_000):
            yield Scenario("backlog", f"{name}, {count:,}", broker, "consume", Shape(count, handler="wait"))


def _engines():
    for name, server in {"DBOS": "postgres", "Temporal": "temporal", "LangGraph": "memory"}.items():
        side = f"{name.lower()}_approval"
        peers = {"with lifecycle events": f"{side}:Reporting"}
        peers |= {"bare, with the same two checks": f"{side}:Careful"} if name == "DBOS" else {}
        peers |= {"bare, emitting again on resume": f"{side}:Repeating"} if name == "LangGraph" else {}
        peers["bare engine"] = f"{side}:Bare"
        yield Scenario("engines", name, server, "own_job", Shape(200), peers, ours=f"{side}:Attached")


def _stores():
    for name, server in {"SQLite": "memory", "PostgreSQL": "postgres"}.items():
        for label, side, count in [
            ("relay 10,000 waiting rows", "Relaying", 10_000),
            ("relay 100,000 waiting rows", "Relaying", 100_000),
            ("write, one event a transaction", "WritingSingly", 2000),
            ("write, 100 events a transaction", "Writing", 50_000),
            ("apply once, and write a reply", "Applying", 2000),
        ]:
            yield Scenario("outbox", f"{name}, {label}", server, "own_job", Shape(count), ours=f"sql:{side}")


def _blocking():
    for broker, name in NAMES.items():
        for label, job, count in [
            ("publish_many", "publish_many", COUNTS[broker]),
            ("16 threads", "publish_from_16", 8000),
            ("one at a time", "publish_one_by_one", 2000),
        ]:
            peers = {
                "flowbridge, async": "bridge:Flowbridge",
                "FastStream tuned": TUNED[broker]["FastStream tuned"] + "FromThreads",
            }
            yield Scenario(
                "blocking", f"{name} {label}", broker, job, Shape(count), peers, ours="bridge:Blocking"
            )


def _features():
    without = {"no routes": "bridge:Flowbridge"}
    for name, side, shape in [
        ("100 routes by type", "RoutedByType", Shape(50_000, types=100)),
        ("100 routes by globs, all keys different", "RoutedByKey", Shape(50_000, keys=50_000)),
    ]:
        yield Scenario(
            "features",
            f"publish_many, {name}",
            "kafka",
            "publish_many",
            shape,
            without,
            ours=f"features:{side}",
        )
    peers = {
        "model_validate_json on the body alone": "features:ValidatedByHand",
        "untyped, plus model_validate_json": "features:ParsedThenValidated",
    }
    for name, shape in {"360 bytes": Shape(50_000), "16 KB": Shape(2500, padding=16_000)}.items():
        yield Scenario(
            "features", f"typed handler, {name}", "kafka", "consume", shape, peers, ours="features:Typed"
        )
    peers = {"metrics alone": "features:Metered", "not instrumented": "bridge:Flowbridge"}
    for label, job in {
        "publish_many": "publish_many",
        "256 tasks": "publish_from_256_tasks",
        "consume": "consume",
    }.items():
        yield Scenario(
            "features",
            f"spans and metrics, {label}",
            "kafka",
            job,
            Shape(20_000),
            peers,
            ours="features:Traced",
        )


def _commands():
    for label, side in {"send": "Sending", "tail --json": "Tailing", "trace": "Tracing"}.items():
        for size, shape in {
            "200,000 events": Shape(200_000),
            "2,500 of 16 KB": Shape(2500, padding=16_000),
        }.items():
            yield Scenario("commands", f"{label}, {size}", "kafka", "own_job", shape, ours=f"commands:{side}")


SCENARIOS = [
    *_headline(),
    *_other_inputs(),
    *_connectors(),
    *_backlogs(),
    *_engines(),
    *_stores(),
    *_blocking(),
    *_features(),
    *_commands(),
]
