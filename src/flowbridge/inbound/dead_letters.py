"""Sends what could not be handled to the dead-letter address, as it came, with the reason."""

from datetime import UTC, datetime

from flowbridge.connectors import Delivery
from flowbridge.connectors.link import Link
from flowbridge.errors import MessageRefused
from flowbridge.inbound.message_ids import message_id
from flowbridge.outbound.outlet import Outlet
from flowbridge.settings import Incoming
from flowbridge.wire import Message

PREFIX = "dead-letter-"
_MAX_TEXT = 1000


class DeadLetters:
    def __init__(self, channel: str, settings: Incoming, link: Link) -> None:
        assert settings.dead_letter
        self.outlet = Outlet(
            link, settings.dead_letter, settings.publish_timeout, dead_letters_of=settings.address
        )
        self._binding = link.connector.binding
        self._place = {"topic": settings.address, "channel": channel, "group": str(settings.group)}

    async def send(self, delivery: Delivery, error: BaseException, attempts: int) -> None:
        """Returns once the broker has it, or raises."""
        facts = {
            "reason": _text(error),
            "exception-class-name": _class_name(error),
            "attempts": str(attempts),
            "time": datetime.now(UTC).isoformat(timespec="microseconds"),
            "id": message_id(delivery, self._place["topic"], delivery.origin()),
        }
        if error.__cause__ is not None:
            facts |= {"cause": _text(error.__cause__), "cause-class-name": _class_name(error.__cause__)}
        facts |= {**self._place, **delivery.origin()}
        original = [header for header in delivery.headers if not header[0].startswith(PREFIX)]
        # Near the broker's size limit the explanation gives way, never the message.
        for added in (facts, {"reason": facts["reason"][:40]}, {}):
            headers = original + [self._binding.header(PREFIX + name, text) for name, text in added.items()]
            message = Message(headers, delivery.body, delivery.content_type, delivery.key)
            failures = await self.outlet.send([message], message.weigh())
            if not failures:
                return
            if not isinstance(failures[0], MessageRefused):
                break
        raise failures[0]


def _text(error: BaseException) -> str:
    try:
        text = str(error) or type(error).__name__
    except Exception:  # a broken __str__ must not keep the event from its dead-letter address
        text = type(error).__name__
    return text[:_MAX_TEXT].encode(errors="backslashreplace").decode()


def _class_name(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
