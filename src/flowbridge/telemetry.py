"""OpenTelemetry spans and metrics for a bridge."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any

from flowbridge.bridge import Bridge
from flowbridge.errors import needs_extra
from flowbridge.event import Event
from flowbridge.settings import Channel
from flowbridge.wire import Message

with needs_extra("telemetry"):
    from opentelemetry import metrics, trace
    from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation
    from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator


_SYSTEMS = {"amqp": "rabbitmq", "amqps": "rabbitmq"}
_CONTEXT = ("traceparent", "tracestate")
_SECONDS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60, 300]
_NO_SPAN = nullcontext(trace.INVALID_SPAN)
_PROPAGATOR = TraceContextTextMapPropagator()

# For each metric: whether it only grows, the directions that have it in `Health`, its unit and its meaning.
_BOTH = ("incoming", "outgoing")
_METRICS = {
    "published": (True, ("outgoing",), "{event}", "Events that the broker has confirmed"),
    "handled": (True, ("incoming",), "{event}", "Events whose handlers have all returned"),
    "retried": (True, ("incoming",), "{attempt}", "Attempts that failed and will be repeated"),
    "dead_lettered": (True, ("incoming",), "{event}", "Events sent to the dead letters"),
    "unmatched": (True, ("incoming",), "{event}", "Events that no handler matched"),
    "in_flight": (False, _BOTH, "{event}", "Events that are unfinished or unconfirmed"),
    "oldest_unfinished": (False, _BOTH, "s", "The age of the oldest of those"),
    "lag": (False, ("incoming",), "{event}", "Events that wait at the broker for this consumer"),
}


def instrument(
    bridge: Bridge,
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> None:
    """Reports to OpenTelemetry's global providers, unless others are given. Call it before the start."""
    meter = metrics.get_meter("flowbridge", meter_provider=meter_provider)
    bridge.set_observer(_Observer(bridge, tracer_provider, meter))
    bridge.add_decorator(_with_trace_context)
    for name, (grows, directions, unit, description) in _METRICS.items():
        create: Any = meter.create_observable_counter if grows else meter.create_observable_gauge
        create(f"flowbridge.{name}", [partial(_observe, bridge, directions, name)], unit, description)


def _observe(
    bridge: Bridge, directions: Iterable[str], field: str, _: CallbackOptions
) -> Iterator[Observation]:
    health = bridge.health()
    for direction in directions:
        for channel, state in getattr(health, direction).items():
            value = getattr(state, field)
            if value is not None or field != "lag":
                yield Observation(value or 0, {"channel": channel, "direction": direction})


def _with_trace_context(event: Event) -> Event:
    carrier: dict[str, str] = {}
    if event.get_extension("traceparent") is None:
        _PROPAGATOR.inject(carrier)
    return event.replace(**carrier) if carrier else event


class _Observer:
    def __init__(self, bridge: Bridge, provider: TracerProvider | None, meter: metrics.Meter) -> None:
        settings, tracer = bridge.settings, trace.get_tracer("flowbridge", tracer_provider=provider)
        self._provider = provider
        # An error's text may hold data, so a span gets only its class.
        self._span: Callable[..., AbstractContextManager[Span]] = partial(
            tracer.start_as_current_span, record_exception=False, set_status_on_exception=False
        )
        self._outgoing = {
            name: _attributes(each, "send") for name, each in settings.outgoing_channels().items()
        }
        self._incoming = {
            name: _attributes(each, "process") | {"messaging.consumer.group.name": str(each.group)}
            for name, each in settings.incoming_channels().items()
        }
        self._duration = meter.create_histogram(
            "flowbridge.handler.duration",
            "s",
            "How long a handler ran",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )

    def _is_tracing(self) -> bool:
        """Even spans that go nowhere would cost more than the rest of the bridge."""
        return not isinstance(self._provider or trace.get_tracer_provider(), trace.ProxyTracerProvider)

    def publishing(self) -> AbstractContextManager[Callable[[Collection[str], Event | None], None]]:
        return self._send_span() if self._is_tracing() else nullcontext(lambda *_: None)

    @contextmanager
    def _send_span(self) -> Iterator[Callable[[Collection[str], Event | None], None]]:
        with self._span("send", kind=SpanKind.PRODUCER) as span:
            try:
                yield partial(self._routed, span)
            except Exception as error:
                _fail(span, error)
                raise

    def _routed(self, span: Span, channels: Collection[str], event: Event | None) -> None:
        if span.is_recording() and channels:
            attributes = self._outgoing[next(iter(channels))] | (_attributes_of(event) if event else {})
            if len(channels) == 1:
                span.update_name(f"send {attributes['messaging.destination.name']}")
            else:
                del attributes["messaging.destination.name"]
            span.set_attributes(attributes)

    @contextmanager
    def handling(self, channel: str, event: Event, message: Message) -> Iterator[None]:
        outcome, began = "failure", perf_counter()
        with self._process_span(channel, event, message) if self._is_tracing() else _NO_SPAN as span:
            try:
                yield
                outcome = "success"
            except BaseException as error:
                _fail(span, error)
                raise
            finally:
                self._duration.record(perf_counter() - began, {"channel": channel, "outcome": outcome})

    def _process_span(self, channel: str, event: Event, message: Message) -> AbstractContextManager[Span]:
        attributes = self._incoming[channel] | _attributes_of(event)
        parent = _PROPAGATOR.extract(_carrier(event, message))
        return self._span(
            f"process {attributes['messaging.destination.name']}", parent, SpanKind.CONSUMER, attributes
        )


def _carrier(event: Event, message: Message) -> dict[str, str]:
    """The event's trace context, or else the one that an instrumented client puts in plain headers."""
    found: dict[str, Any] = event.get_attributes()
    if "traceparent" not in found:
        found = dict(message.headers)
    values = {name: found[name] for name in _CONTEXT if found.get(name)}
    return {
        name: value.decode("latin-1") if isinstance(value, bytes) else str(value)
        for name, value in values.items()
    }


def _attributes(channel: Channel, operation: str) -> dict[str, str]:
    return {
        "messaging.system": _SYSTEMS.get(channel.url.scheme, channel.url.scheme),
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": channel.address,
    }


def _attributes_of(event: Event) -> dict[str, str]:
    return {
        "messaging.message.id": event.id,
        "cloudevents.event_id": event.id,
        "cloudevents.event_source": event.source,
        "cloudevents.event_type": event.type,
    }


def _fail(span: Span, error: BaseException) -> None:
    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", type(error).__qualname__)
