"""Keeps the order by key on a broker that may store a later message before, or without, an earlier one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from time import monotonic

from flowbridge.connectors.protocol import NotSentYet, Sender
from flowbridge.errors import is_final_refusal
from flowbridge.wire import Message


class InWaves:
    """Sends the first message of each key, then the second of each once those are confirmed, and so on."""

    max_sends = 1

    def __init__(self, sender: Sender, *, turn: float = 0.1) -> None:
        """After `turn` seconds it gives the rest back, so that a burst on one key holds up no other."""
        self._sender = sender
        self._turn = turn

    async def send(self, messages: Sequence[Message]) -> Mapping[int, Exception]:
        errors: dict[int, Exception] = {}
        waves, deadline = iter(_waves(messages)), monotonic() + self._turn
        held_back: dict[bytes | None, Exception] = {}
        for wave in waves:
            for at, error in (await self._sender.send([messages[index] for index in wave])).items():
                errors[wave[at]] = error
                if not is_final_refusal(error):
                    held_back[messages[wave[at]].key] = error
            if held_back or monotonic() > deadline:
                break
        not_yet = NotSentYet()
        for index in chain.from_iterable(waves):
            errors[index] = held_back.get(messages[index].key, not_yet)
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
