"""Passes an incoming channel's events on to outgoing ones, as its `forward` setting says."""

from collections.abc import Awaitable, Callable

from flowbridge.errors import PublishError, RetryLater, SettingsError, is_outage, unknown_channel
from flowbridge.event import Event
from flowbridge.inbound.handlers import Handlers
from flowbridge.settings import Incoming, Outgoing

Send = Callable[[Event, bytes | None, str], Awaitable[None]]


def add_forwards(
    incoming: dict[str, Incoming], outgoing: dict[str, Outgoing], handlers: dict[str, Handlers], send: Send
) -> None:
    for name, channel in incoming.items():
        for target in dict.fromkeys(channel.forward or ()):
            if target not in outgoing:
                raise unknown_channel("outgoing", target, outgoing)
            # One handler each, so that a retry does not repeat what another target has confirmed.
            handlers[name].add(_forwarder(send, target), None, is_forward=True)
    _refuse_loops(incoming, outgoing)


def _forwarder(send: Send, target: str) -> Callable[..., Awaitable[None]]:
    async def forward(event: Event, key: bytes | None) -> None:
        try:
            await send(event, key, target)
        except PublishError as error:
            if is_outage(error):
                raise RetryLater(f"cannot forward to {target!r}: {error.failures[0].error}") from error
            raise

    return forward


def _refuse_loops(incoming: dict[str, Incoming], outgoing: dict[str, Outgoing]) -> None:
    def fed_by(name: str) -> set[str]:
        places = {(outgoing[each].url, outgoing[each].address) for each in incoming[name].forward or ()}
        return {other for other, channel in incoming.items() if (channel.url, channel.address) in places}

    for name in incoming:
        reached, latest = set[str](), {name}
        while latest := {fed for each in latest for fed in fed_by(each)} - reached:
            reached |= latest
        if name in reached:
            raise SettingsError(
                f"the channel {name!r} would read what it forwards: change an `address` or `url`"
            )
