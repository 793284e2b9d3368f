import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from flowbridge import Bridge, Event, wire
from flowbridge.sql import Store
from flowbridge.telemetry import instrument
from flowbridge.testing import Harness
from flowbridge.testing.contract import collect, numbered, until


class Recorder:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracing = TracerProvider(shutdown_on_exit=False)
        self.tracing.add_span_processor(SimpleSpanProcessor(self._exporter))
        self._metering = MeterProvider([self._reader], shutdown_on_exit=False)

    def watching(self, bridge):
        instrument(bridge, tracer_provider=self.tracing, meter_provider=self._metering)
        return bridge

    @property
    def spans(self):
        return sorted(self._exporter.get_finished_spans(), key=lambda span: span.start_time)

    def points(self):
        [scope] = self._reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [(metric.name, point) for metric in scope.metrics for point in metric.data.data_points]


@pytest.fixture
def recorder():
    return Recorder()


async def test_one_trace_spans_publish_broker_handler_and_the_next_publish(site, recorder):
    bridge = recorder.watching(site.bridge())
    bridge.subscribe(lambda event: bridge.blocking.publish_many([Event(type="next", source="/s")]), "first")
    bridge.subscribe(lambda event: None, "next")
    async with bridge:
        await bridge.publish(Event(type="first", source="/s", id="1"))
        await until(lambda: len(recorder.spans) == 4)
    spans = recorder.spans
    assert [span.name for span in spans] == [f"send {site.address}", f"process {site.address}"] * 2
    assert [span.kind.name for span in spans] == ["PRODUCER", "CONSUMER"] * 2
    assert [span.parent for span in spans[:1]] + [span.parent.span_id for span in spans[1:]] == [
        None,
        *(span.context.span_id for span in spans[:3]),
    ]
    assert len({span.context.trace_id for span in spans}) == 1
    scheme = site.url.partition(":")[0]
    assert spans[1].attributes["messaging.system"] == {"amqp": "rabbitmq"}.get(scheme, scheme)
    assert spans[1].attributes["messaging.consumer.group.name"] == "first"
    assert spans[0].attributes["messaging.message.id"] == spans[1].attributes["messaging.message.id"] == "1"


async def test_a_trace_comes_through_the_outbox_and_from_a_plain_header(recorder, tmp_path):
    bridge = recorder.watching(Bridge(address="loop", lifecycle=False))
    store, received = Store(bridge, f"sqlite:///{tmp_path}/a.db"), collect(bridge)
    foreign = wire.encode(numbered(1)[0])
    foreign.headers.append(("traceparent", b"00-%032x-%016x-01" % (7, 8)))
    async with Harness(bridge) as harness:
        with (
            recorder.tracing.get_tracer("app").start_as_current_span("request") as request,
            store.begin() as transaction,
        ):
            store.publish(transaction, *numbered(1))
        await until(lambda: received)
        await harness.send(foreign)
    handled = [span.context.trace_id for span in recorder.spans if span.name == "process loop"]
    assert handled == [request.context.trace_id, 7]


async def test_metrics_count_by_channel_alone_and_nothing_holds_a_payload(recorder):
    bridge = recorder.watching(Bridge(retry={"attempts": 2}))

    @bridge.on("type-*")
    async def handle(event):
        await bridge.publish(event)
        assert event.type != "type-0", event.data

    async with Harness(bridge) as harness:
        await harness.send(
            *(Event(type=f"type-{n}", source="/s", data="secret") for n in range(50)), *numbered(1)
        )
        points = recorder.points()
    totals = {name.removeprefix("flowbridge."): 0 for name, _ in points}
    for name, point in points:
        totals[name.removeprefix("flowbridge.")] += point.count if "duration" in name else point.value
    counts = {
        "published": 51,
        "handled": 49,
        "retried": 1,
        "dead_lettered": 2,
        "unmatched": 1,
        "handler.duration": 51,
    }
    assert totals == counts | dict.fromkeys(("in_flight", "oldest_unfinished", "lag"), 0)
    assert len(points) < 20
    assert {span.attributes.get("error.type") for span in recorder.spans} == {None, "AssertionError"}
    assert not any("secret" in span.to_json() for span in recorder.spans)


@pytest.mark.parametrize("site", ["memory", "kafka", "amqp", "amqp1", "nats"], indirect=True)
async def test_lag_is_what_waits_at_the_broker(site):
    await site.publish(numbered(50, keys=1))
    bridge = site.bridge(max_in_flight=10, retry={"delay": 60})
    bridge.subscribe(lambda event: 1 / 0)
    async with bridge:
        await until(lambda: (state := bridge.health().incoming["flow-in"]).lag == 50 - state.in_flight < 50)
