"""Keeps the order by key on a broker that may store a later message before, or without, an earlier one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from time import monotonic

from flowbridge.connectors.protocol import Sender
from flowbridge.errors import BrokerError, MessageRefused
from flowbridge.wire import Message

_MAX_SECONDS = 5.0  # much longer, and the bridge would take the call for stalled and repeat all of it


class InWaves:
    """Sends the first message of each key, then the second of each once those are confirmed, and so on."""

    max_sends = 1

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    async def send(self, messages: Sequence[Message]) -> Mapping[int, Exception]:
        errors: dict[int, Exception] = {}
        deadline, held_back = monotonic() + _MAX_SECONDS, None
        for wave in _waves(messages):
            if held_back:
                errors |= dict.fromkeys(wave, held_back)
                continue
            for at, error in (await self._sender.send([messages[index] for index in wave])).items():
                errors[wave[at]] = error
                held_back = held_back if isinstance(error, MessageRefused) else error
            if held_back is None and monotonic() > deadline:
                held_back = BrokerError("one key has more events than the broker confirms in time")
        return errors

    async def close(self) -> None:
        await self._sender.close()


def _waves(messages: Sequence[Message]) -> list[list[int]]:
    waves: list[list[int]] = [[]]
    earlier = Counter[bytes | None]()
    for index, message in enumerate(messages):
        number = earlier[message.key]
        if number == len(waves):
            waves.append([])
        waves[number].append(index)
        earlier[message.key] += message.key is not None
    return waves
