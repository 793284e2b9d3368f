"""Reaches a Kafka cluster, and creates the topics that it lacks."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaConnectionError, KafkaError, NoError, TopicAlreadyExistsError, for_code

from flowbridge.connectors.kafka.options import KafkaOptions
from flowbridge.errors import BrokerError, SettingsError
from flowbridge.settings import MIB, BrokerUrl

_SERVER = re.compile(r"([^:\[\]]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?")
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_DEFAULT_MAX_MESSAGE_BYTES = MIB
_STOPPING: set[asyncio.Future[None]] = set()


def replay_topic(address: str, group: str) -> str:
    """Where a group gets its dead letters back."""
    return f"{address}.{group}.replay"


class Cluster:
    def __init__(self, url: BrokerUrl, options: KafkaOptions) -> None:
        if not all(map(_SERVER.fullmatch, url.hosts.split(","))):
            raise SettingsError(
                "a Kafka URL needs a host and a numeric port, as in kafka://one:9092,two:9092"
            )
        if not url.rstrip("/").endswith(url.hosts):
            raise SettingsError("a Kafka URL has no path or query: set `address` and `options` instead")
        self.options = options
        self._url = url
        self._admin: AIOKafkaAdminClient | None = None
        self._connecting = asyncio.Lock()

    def client_arguments(self) -> dict[str, Any]:
        return {
            "bootstrap_servers": self._url.hosts.split(","),
            "client_id": "flowbridge",
            "metadata_max_age_ms": 30_000,  # how soon new partitions are noticed
            **self.options.security_arguments(self._url),
        }

    async def admin(self) -> AIOKafkaAdminClient:
        async with self._connecting:
            if self._admin is None:
                admin = AIOKafkaAdminClient(**self.client_arguments())
                try:
                    await admin.start()
                except KafkaConnectionError:
                    await self._raise_the_cause()
                    raise
                self._admin = admin
            return self._admin

    async def _raise_the_cause(self) -> None:
        """aiokafka only logs why it could not bootstrap, be it a password, a certificate or a port."""
        host, port, _ = collect_hosts(self._url.hosts)[0]
        connection = await create_conn(host, port, **self.options.security_arguments(self._url))
        connection.close()

    async def ping(self) -> None:
        admin = await self.admin()
        try:
            await admin.describe_topics([])
        except BaseException:
            await self.close()  # start over from the URL: the brokers may come back at other addresses
            raise

    async def close(self) -> None:
        admin, self._admin = self._admin, None
        if admin is not None:
            await admin.close()

    async def ensure_topic(self, topic: str, *, dead_letters_of: str | None = None) -> None:
        if not _TOPIC.fullmatch(topic):
            raise SettingsError(f"{topic!r} cannot name a Kafka topic: use letters, digits and . _ -")
        admin = await self.admin()
        if topic in await admin.list_topics():  # asking for it by name could create it
            return
        if not self.options.declare:
            raise BrokerError(f"the topic {topic!r} does not exist, and options.declare is false: create it")
        if dead_letters_of is not None:
            # Dead letters must not expire, and are larger than their originals, which may be compressed.
            largest = max(await self.max_message_bytes(dead_letters_of), 16 * MIB) + MIB
            with suppress(BrokerError):  # a managed cluster may not allow that much
                return await self._create(topic, {"retention.ms": "-1", "max.message.bytes": str(largest)})
            with suppress(BrokerError):
                return await self._create(topic, {"retention.ms": "-1"})
        await self._create(topic, {})

    async def topics_for(self, address: str, group: str) -> list[str]:
        """What a group reads. It can do without a replay topic, if it may not have one."""
        await self.ensure_topic(address)
        try:
            await self.ensure_topic(replay_topic(address, group), dead_letters_of=address)
        except (BrokerError, SettingsError):
            return [address]
        return [address, replay_topic(address, group)]

    async def _create(self, topic: str, configs: dict[str, str]) -> None:
        admin = await self.admin()
        replicas = self.options.replication_factor or min(3, len((await admin.describe_cluster())["brokers"]))
        if replicas >= 3:  # by default `acks=all` is content with the leader, once the others lag
            configs = {"min.insync.replicas": "2", **configs}
        response = await admin.create_topics(
            [NewTopic(topic, self.options.partitions, replicas, None, configs)]
        )
        _, code, reason = response.topic_errors[0]
        if for_code(code) not in (NoError, TopicAlreadyExistsError):
            reason = reason or for_code(code).__name__
            raise BrokerError(
                f"the topic {topic!r} does not exist, and the broker will not create it: {reason}"
            )
        while topic not in await admin.list_topics():
            await asyncio.sleep(0.02)

    async def max_message_bytes(self, topic: str) -> int:
        admin = await self.admin()
        resource = ConfigResource(ConfigResourceType.TOPIC, topic, {"max.message.bytes": None})
        with suppress(KafkaError, LookupError):  # not every login may read a topic's configuration
            (response,) = await admin.describe_configs([resource])
            return int(response.to_object()["resources"][0]["config_entries"][0]["config_value"])
        return _DEFAULT_MAX_MESSAGE_BYTES


async def stop(client: Any) -> None:
    """While its broker is away a client cannot stop, and cannot be interrupted: it finishes on its own."""
    stopping = asyncio.ensure_future(client.stop())
    _STOPPING.add(stopping)
    stopping.add_done_callback(_STOPPING.discard)
    await asyncio.shield(stopping)


@asynccontextmanager
async def starting(client: Any) -> AsyncIterator[None]:
    """Starts a client, and stops it again if that or the block fails."""
    try:
        await client.start()
        yield
    except BaseException:
        with suppress(Exception):
            await asyncio.wait_for(stop(client), 1)
        raise
