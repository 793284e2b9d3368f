import asyncio
from contextlib import asynccontextmanager

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.partitioner import DefaultPartitioner
from cloudevents.core.bindings import kafka as binding
from cloudevents.core.v1.event import CloudEvent
from hypothesis import given
from hypothesis import strategies as st

from flowbridge import BrokerError, DoNotRetry, Event, MessageRefused, PublishError, SettingsError
from flowbridge.connectors.kafka.sender import partition_of
from flowbridge.testing.contract import collect, numbered, numbers, until


def servers(site):
    return {"bootstrap_servers": site.url.removeprefix("kafka://")}


@asynccontextmanager
async def admin_of(site):
    admin = AIOKafkaAdminClient(**servers(site))
    await admin.start()
    try:
        yield admin
    finally:
        await admin.close()


async def create(site, *topics, partitions=1, **configs):
    configs = {name.replace("_", "."): str(value) for name, value in configs.items()}
    async with admin_of(site) as admin:
        await admin.create_topics([NewTopic(topic, partitions, 1, None, configs) for topic in topics])
        while not set(topics) <= set(await admin.list_topics()):
            await asyncio.sleep(0.02)


async def first_record(site, topic):
    async with AIOKafkaConsumer(topic, auto_offset_reset="earliest", **servers(site)) as consumer:
        return await asyncio.wait_for(consumer.getone(), 30)


def refuse(_):
    raise DoNotRetry("refused")


@pytest.mark.parametrize("mode", ["binary", "structured"])
async def test_a_raw_client_with_the_sdk_reads_what_the_bridge_writes(kafka, mode):
    sent = Event(type="a.b", source="/é", partitionkey="k", flowinstanceid="i", data={"note": "☃"})
    async with kafka.bridge(mode=mode) as bridge:
        await bridge.publish(sent)
    record = await first_record(kafka, kafka.address)
    read = binding.from_kafka_event(binding.KafkaMessage(dict(record.headers), record.key, record.value))
    assert (read.get_attributes(), read.get_data()) == (sent.get_attributes(), sent.data)


@pytest.mark.parametrize(
    ("write", "compression"),
    [
        (binding.to_binary_event, None),
        *((binding.to_structured_event, name) for name in ("snappy", "lz4", "zstd")),
    ],
)
async def test_the_bridge_reads_what_a_raw_client_with_the_sdk_writes(kafka, write, compression):
    sent = CloudEvent({"type": "a.b", "source": "/é", "flowinstanceid": "i"}, {"note": "☃" * 100})
    message = write(sent)
    headers = [*message.headers.items(), ("null", None), ("bytes", b"\xff")]
    bridge = kafka.bridge()
    received = collect(bridge)
    async with bridge, AIOKafkaProducer(compression_type=compression, **servers(kafka)) as producer:
        await producer.send_and_wait(kafka.address, message.value, headers=headers)
        await until(lambda: received)
    assert (received[0].get_attributes(), received[0].data) == (sent.get_attributes(), sent.get_data())


@given(st.binary(), st.integers(1, 100))
def test_keys_land_where_other_clients_put_them(key, count):
    partitions = list(range(count))
    assert partition_of(key, count) == DefaultPartitioner()(key, partitions, partitions)


async def test_existing_topics_are_used_and_missing_ones_named(kafka):
    bridge = kafka.bridge(
        options={"declare": False}, outgoing={"other": {"address": f"{kafka.address}-other"}}
    )
    received = collect(bridge)
    with pytest.raises(
        BrokerError, match=f"(?s)'{kafka.address}' does not exist.*'{kafka.address}-other' does not"
    ):
        await bridge.start()
    async with admin_of(kafka) as admin:
        assert kafka.address not in await admin.list_topics()
    await create(kafka, kafka.address, f"{kafka.address}-other", f"{kafka.address}.first.dlq")
    async with bridge:
        await bridge.publish_many(numbered(1))
        await until(lambda: received)


async def test_a_topic_that_the_broker_will_not_create_is_named(kafka):
    with pytest.raises(
        BrokerError, match=f"'{kafka.address}' does not exist, and the broker will not create it"
    ):
        await kafka.bridge(options={"replication_factor": 9}).start()
    with pytest.raises(SettingsError, match="cannot name a Kafka topic"):
        await kafka.bridge(address="no spaces").start()


async def test_only_the_finished_prefix_is_committed(kafka):
    await create(kafka, kafka.address)
    bridge = kafka.bridge(stop_timeout=0.05)

    @bridge.on()
    async def hang_on_three(event):
        if event.data == 3:
            await asyncio.Event().wait()

    async with bridge:
        await bridge.publish_many(numbered(10, keys=10))
        await until(lambda: bridge.health().incoming["flow-in"].handled == 9)
    async with admin_of(kafka) as admin:
        commits = await admin.list_consumer_group_offsets("first")
    assert commits[TopicPartition(kafka.address, 0)].offset == 3


async def test_a_hot_key_beyond_the_window_leaves_other_partitions_moving(kafka):
    bridge, handled = kafka.bridge(max_in_flight=100, stop_timeout=0.05), []
    hot = numbered(1, keys=1)[0]
    others = [
        e for e in numbered(300, keys=300) if partition_of(e.subject.encode(), 6) != partition_of(b"key-0", 6)
    ]

    @bridge.on()
    async def handle(event):
        if event.subject == hot.subject:
            await asyncio.Event().wait()
        handled.append(event)

    async with bridge:
        await bridge.publish_many([hot] * 5000)
        await until(lambda: bridge.health().incoming["flow-in"].in_flight >= 50)
        await bridge.publish_many(others)
        await until(lambda: len(handled) == len(others))
        assert bridge.health().incoming["flow-in"].in_flight <= 100


async def test_an_oversized_event_fails_alone(kafka):
    await create(kafka, kafka.address, max_message_bytes=20_000)
    events = numbered(600, keys=1)
    events[300] = events[300].replace(data="x" * 30_000)
    bridge = kafka.bridge()
    received = collect(bridge)
    async with bridge:
        with pytest.raises(PublishError, match="MessageSizeTooLarge") as raised:
            await bridge.publish_many(events)
        await until(lambda: len(received) >= 599)
    assert [(each.position, type(each.error)) for each in raised.value.failures] == [(300, MessageRefused)]
    assert [event.data for event in received] == [n for n in range(600) if n != 300]


@pytest.mark.parametrize("dead_letter_topic", ["created", "as small as the source"])
async def test_a_record_at_the_size_limit_is_dead_lettered_whole(kafka, dead_letter_topic):
    dlq = f"{kafka.address}.first.dlq"
    await create(
        kafka, kafka.address, *([] if dead_letter_topic == "created" else [dlq]), max_message_bytes=100_000
    )
    body, headers = bytes(99_900), [("null", None), ("bytes", b"\xff")]
    bridge = kafka.bridge()
    bridge.subscribe(refuse)
    async with bridge, AIOKafkaProducer(**servers(kafka)) as producer:
        await producer.send_and_wait(kafka.address, body, key=b"\xfe", headers=headers)
        letter = await first_record(kafka, dlq)
    assert (letter.key, letter.value, list(letter.headers[:2])) == (b"\xfe", body, headers)
    if dead_letter_topic == "created":
        added = dict(letter.headers)
        assert b"specversion" in added["dead-letter-reason"]
        assert [added[f"dead-letter-{name}"] for name in ("topic", "partition", "offset")] == [
            kafka.address.encode(),
            b"0",
            b"0",
        ]


async def test_aborted_transactions_are_not_handled(kafka):
    bridge = kafka.bridge(options={"partitions": 1})
    received = collect(bridge)
    async with bridge, AIOKafkaProducer(transactional_id=kafka.address, **servers(kafka)) as producer:
        for event, end in zip(
            numbered(2), (producer.abort_transaction, producer.commit_transaction), strict=True
        ):
            await producer.begin_transaction()
            await producer.send_and_wait(kafka.address, binding.to_structured_event(event).value)
            await end()
        await until(lambda: received)
    assert numbers(received) == [1]


async def test_a_real_broker_needs_a_group_before_it_consumes(kafka):
    bridge = kafka.bridge(None)
    async with bridge:
        with pytest.raises(SettingsError, match="set `service`"):
            collect(bridge)
    collect(bridge)
    with pytest.raises(SettingsError, match="set `service`"):
        await bridge.start()


async def test_an_invalid_record_does_not_fail_its_batch(kafka):
    await create(kafka, kafka.address, cleanup_policy="compact")
    events = numbered(5, keys=5)
    events[2] = events[2].replace(subject=None)
    bridge = kafka.bridge()
    received = collect(bridge)
    async with bridge:
        with pytest.raises(PublishError, match="needs a key") as raised:
            await bridge.publish_many(events)
        await until(lambda: len(received) == 4)
    assert ([each.position for each in raised.value.failures], numbers(received)) == ([2], [0, 1, 3, 4])


async def test_records_that_expired_unread_are_reported(kafka, caplog):
    await create(kafka, kafka.address)
    bridge = kafka.bridge()
    received = collect(bridge)
    async with bridge:
        await bridge.publish_many(numbered(1))
        await until(lambda: received)
    await kafka.publish(numbered(9, start=1))
    async with admin_of(kafka) as admin:
        await admin.delete_records({TopicPartition(kafka.address, 0): RecordsToDelete(8)})
    async with bridge:
        await until(lambda: len(received) == 3)
    assert "dropped its records 1 to 7 before this group read them" in caplog.text
