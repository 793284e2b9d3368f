"""The C++ client, made safe to await, cancel and leave behind.

`pulsar.asyncio` is not used: it wakes the loop for each message, and raises in C++ if the loop has closed.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import _pulsar
import pulsar

from flowbridge.connectors.pulsar.options import PulsarOptions
from flowbridge.errors import BrokerError
from flowbridge.settings import BrokerUrl

_ANSWERS = (pulsar.Result.Ok, pulsar.Result.TopicNotFound, pulsar.Result.AuthorizationError)
_SILENCES = {
    pulsar.Result.Timeout: "the broker is away, or hangs up, as it does on a wrong login",
    pulsar.Result.ConnectError: "no connection, as when the host is unknown or its certificate is refused",
}
_unclosed: set[Any] = set()
_exiting = threading.Event()


def _close(native: Any) -> None:
    with suppress(pulsar.PulsarException):  # it is closed all the same
        native.close()
    _unclosed.discard(native)


@atexit.register
def _close_all() -> None:
    """A client's thread that calls Python while the interpreter ends would abort the process."""
    _exiting.set()
    for native in list(_unclosed):
        _close(native)


def resolve(future: asyncio.Future[Any], value: object) -> None:
    """From any thread, even if nobody waits any more."""
    with suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(lambda: None if future.done() else future.set_result(value))


async def answer(start: Callable[..., None], *arguments: Any) -> Any:
    """Calls one of the client's asynchronous methods, and returns what its callback is given."""
    future = asyncio.get_running_loop().create_future()
    start(*arguments, lambda *values: resolve(future, values[0]))
    value = await future
    if isinstance(value, _pulsar.Error):
        raise BrokerError(f"{value.error.name}: {value.message}".removesuffix(": "))
    return value


class Client:
    def __init__(self, url: BrokerUrl, options: PulsarOptions, timeout: int = 30) -> None:
        if _exiting.is_set():
            raise BrokerError("the program is ending")
        self.options = options
        # A Python logger would be called for every debug line, from threads that outlive the interpreter.
        silent = pulsar.FileLogger(pulsar.LoggerLevel.Error, os.devnull)
        arguments = options.client_arguments(url)
        self._native = pulsar.Client(**arguments, logger=silent, operation_timeout_seconds=timeout)._client
        self._thread = ThreadPoolExecutor(1, "flowbridge pulsar")
        _unclosed.add(self._native)

    async def ping(self) -> None:
        # Asking about a partition creates nothing, even where the broker makes partitioned topics on demand.
        topic = self.options.topic("flowbridge-ping-partition-0")
        result = await answer(self._native.get_topic_partitions_async, topic)
        if result not in _ANSWERS:
            raise BrokerError(_SILENCES.get(result, result.name))

    async def producer(self, address: str) -> Any:
        settings = _pulsar.ProducerConfiguration()
        settings.batching_enabled(False)  # a batch is dispatched by one key, and refused as a whole
        settings.send_timeout_millis(0)  # the bridge keeps the deadlines, and bounds what is unconfirmed
        settings.max_pending_messages(0)
        settings.max_pending_messages_across_partitions(0)
        settings.partitions_routing_mode(pulsar.PartitionsRoutingMode.RoundRobinDistribution)
        return await answer(self._native.create_producer_async_v2, self.options.topic(address), settings)

    async def consumer(self, address: str, subscription: str, kind: str = "shared", prefetch: int = 1) -> Any:
        settings = _pulsar.ConsumerConfiguration()
        settings.consumer_type(getattr(pulsar.ConsumerType, kind.title().replace("-", "")))
        settings.subscription_initial_position(pulsar.InitialPosition.Earliest)
        settings.receiver_queue_size(prefetch)
        settings.batch_index_ack_enabled(True)  # other producers may batch
        return await answer(
            self._native.subscribe_async_v2, self.options.topic(address), subscription, settings
        )

    async def in_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            call = asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
        except RuntimeError:  # the program is ending, and its executors take no more
            await asyncio.sleep(0)
            return function(*arguments)
        return await call

    @asynccontextmanager
    async def closed_on_error(self) -> AsyncIterator[Self]:
        try:
            yield self
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Sends the acknowledgements that wait, and closes its producers and consumers."""
        try:
            if not _exiting.is_set():
                await self.in_thread(_close, self._native)
        except asyncio.CancelledError:
            self._native.shutdown()  # the broker does not answer
            raise
        finally:
            self._thread.shutdown(wait=False)


os.register_at_fork(after_in_child=_unclosed.clear)  # their threads stay with the parent
