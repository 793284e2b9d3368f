"""Creates and checks addresses and queues. AMQP 1.0 has no words for that, so this part is Artemis's."""

import json
import re
from typing import Any, NamedTuple

import proton

from flowbridge.connectors.amqp1.connection import Connection, explain
from flowbridge.connectors.amqp1.options import Amqp1Options
from flowbridge.errors import BrokerError, SettingsError

_NO_LIMIT = {"maxDeliveryAttempts": -1}  # by default, ten crashes move a whole window to the broker's DLQ
_ADDRESS_EXISTS, _NO_RESOURCE = "AMQ229204", "AMQ229067"
_ADVICE = "options.management = false does without, and leaves the set-up to you"


class Queue(NamedTuple):
    address: str | None
    name: str
    held: bool = False
    """Whether it holds what no group was there for."""

    kind: str = ""

    @property
    def path(self) -> str:
        return f"{self.address}::{self.name}" if self.address else self.name


def unclaimed_of(address: str) -> Queue:
    return Queue(f"{address}:unclaimed", f"{address}:unclaimed", held=True)


class Topology:
    def __init__(self, connection: Connection, options: Amqp1Options) -> None:
        self._connection = connection
        self._options = options
        self._links: tuple[Any, Any] | None = None

    async def for_sending(self, address: str) -> None:
        """Artemis confirms and drops a message that reaches no queue, unless it is told where to put it."""
        if not self._options.management:
            return
        if re.search(r"::|[#*?]", address):
            raise SettingsError(f"Artemis gives :: # * and ? a meaning, so {address!r} cannot be an address")
        unclaimed = unclaimed_of(address)
        await self._ensure_settings(unclaimed.name, _NO_LIMIT)
        await self._ensure_address(unclaimed.name)
        # What another program's consumer rejects goes to the same address, and is no new event.
        await self._ensure_queue(
            Queue(unclaimed.address, f"{address}:rejected"), "_AMQ_ORIG_QUEUE IS NOT NULL"
        )
        await self._ensure_queue(unclaimed, "_AMQ_ORIG_QUEUE IS NULL")
        holding = {"sendToDLAOnNoRoute": True, "deadLetterAddress": unclaimed.address}
        await self._ensure_settings(address, holding | _NO_LIMIT)
        await self._ensure_address(address)

    def queue_of(self, address: str, group: str) -> Queue:
        if self._options.queue:  # with no kind, Artemis makes a temporary queue for a name that it lacks
            return Queue(None, self._options.queue, kind="queue")
        return Queue(address, f"{address}.{group}")

    async def for_group(self, address: str, group: str) -> list[Queue]:
        """The queues to read, in order."""
        queue = self.queue_of(address, group)
        if not self._options.management:
            return [queue]
        if self._options.queue:
            if await self.length_of(queue) is None:
                raise BrokerError(f"the queue {queue.name!r} does not exist")
            return [queue]
        await self.for_sending(address)
        await self._ensure_queue(queue)
        ids = {name: await self.ask(f"queue.{name}", "getID") for name in await self.groups_queues(address)}
        if queue.name not in ids:
            raise SettingsError(f"the queue {queue.name!r} belongs to another address: rename the group")
        return [unclaimed_of(address), queue] if min(ids, key=ids.__getitem__) == queue.name else [queue]

    async def groups_queues(self, address: str) -> list[str]:
        names = await self.ask(f"address.{address}", "getQueueNames")
        return [name for name in names if name.startswith(f"{address}.")]

    async def length_of(self, queue: Queue) -> int | None:
        """With what is delivered and not acknowledged. None if there is no such queue, or no way to ask."""
        if not self._options.management:
            return None
        length: int | None = await self.ask_queue(queue, "getMessageCount")
        return length

    async def ask_queue(self, queue: Queue, operation: str) -> Any:
        return await self.ask(f"queue.{queue.name.rpartition('::')[2]}", operation)

    async def has_address(self, address: str) -> bool:
        return await self.ask(f"address.{address}", "getAddress") is not None

    async def _ensure_address(self, address: str) -> None:
        if not await self.has_address(address):
            await self._create(f"the address {address!r}", "createAddress", address, "MULTICAST")

    async def _ensure_queue(self, queue: Queue, selector: str | None = None) -> None:
        if await self.length_of(queue) is not None:
            return
        shape = {"name": queue.name, "address": queue.address, "routing-type": "MULTICAST"}
        wanted = {"durable": True, "exclusive": True, "max-consumers": -1, "ring-size": -1}
        unwanted = dict.fromkeys(["auto-delete", "purge-on-no-consumers", "auto-create-address"], False)
        config = shape | wanted | unwanted | ({"filter-string": selector} if selector else {})
        await self._create(f"the queue {queue.name!r}", "createQueue", json.dumps(config), True)

    async def _ensure_settings(self, address: str, wanted: dict[str, Any]) -> None:
        settings = json.loads(await self.ask("broker", "getAddressSettingsAsJSON", address))
        if "DROP" in (settings.get("addressFullMessagePolicy"), settings.get("pageFullMessagePolicy")):
            raise BrokerError(
                f"the broker would drop events when {address!r} is full: use PAGE, BLOCK or FAIL"
            )
        if settings | wanted != settings:  # they replace those of the same address, so the rest go with them
            what = f"the setting {json.dumps(wanted)} of {address!r}"
            await self._create(what, "addAddressSettings", address, json.dumps(settings | wanted))

    async def _create(self, what: str, operation: str, *arguments: Any) -> None:
        if not self._options.declare:
            raise BrokerError(f"{what} is missing, and options.declare is false")
        try:
            await self.ask("broker", operation, *arguments)
        except BrokerError as error:
            if _ADDRESS_EXISTS not in str(error):
                raise BrokerError(f"cannot create {what}: {error}") from None

    async def _open(self) -> tuple[Any, Any]:
        connection = self._connection
        if "artemis" not in str((connection.amqp.remote_properties or {}).get("product")).lower():
            raise BrokerError(f"only ActiveMQ Artemis can be set up to lose nothing; {_ADVICE}")
        session = await connection.begin()
        requests = await connection.attach(session, "activemq.management", sending=True)
        return requests, await connection.attach(session, None, sending=False)

    async def ask(self, resource: str, operation: str, *arguments: Any) -> Any:
        """One call at a time to the broker's management. None if there is no such resource."""
        requests, replies = self._links = self._links or await self._open()
        message: Any = proton.Message(json.dumps(arguments), reply_to=replies.remote_source.address)
        message.properties = {"_AMQ_ResourceName": resource, "_AMQ_OperationName": operation}
        replies.flow(1)
        request = message.send(requests)
        await self._connection.until(lambda: request.settled)
        if request.remote_state != request.ACCEPTED:
            raise BrokerError(f"{explain(request.remote.condition)}; {_ADVICE}")
        request.settle()
        await self._connection.until(lambda: replies.current and not replies.current.partial)
        reply = message.recv(replies)
        reply.update(reply.ACCEPTED)
        reply.settle()
        (result,) = json.loads(message.body or "[null]")
        if message.properties["_AMQ_OperationSucceeded"]:
            return result
        if _NO_RESOURCE in str(result):
            return None
        raise BrokerError(result)

    async def close(self) -> None:
        if self._links:
            await self._connection.end(self._links[0].session)
