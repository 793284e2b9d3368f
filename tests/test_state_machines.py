"""Lanes, offsets and acknowledgements, each against a simple model of what it promises."""

from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from flowbridge.backoff import backoff
from flowbridge.connectors.amqp.deliveries import Acknowledgements
from flowbridge.connectors.offsets import MAX_METADATA, Offsets
from flowbridge.inbound.lanes import Lanes

choices = st.integers(0, 1000)


def pick(items, choice):
    return sorted(items)[choice % len(items)]


class LanesMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.lanes, self.count = Lanes(), 0
        self.unfinished, self.taken = {}, set()

    @rule(key=st.sampled_from([None, "a", "b", "c"]))
    def add(self, key):
        self.count += 1
        self.unfinished[self.count] = key
        self.lanes.add(key, self.count)

    @precondition(lambda self: self.lanes.ready)
    @rule()
    def take(self):
        self.taken.add(self.lanes.ready.popleft())

    @precondition(lambda self: self.taken)
    @rule(choice=choices, again=st.booleans())
    def finish_or_retry(self, choice, again):
        item = pick(self.taken, choice)
        self.taken.remove(item)
        if again:
            self.lanes.ready.append(item)
        else:
            self.lanes.release(self.unfinished.pop(item))

    @rule()
    def recall(self):
        self.unfinished = {item: key for item, key in self.unfinished.items() if item in self.taken}
        self.lanes.clear(still_taken=self.unfinished.values())

    @invariant()
    def exactly_the_first_of_each_key_and_all_keyless_may_run(self):
        by_key = defaultdict(list)
        for item, key in self.unfinished.items():
            by_key[key or item].append(item)
        assert sorted([*self.lanes.ready, *self.taken]) == sorted(items[0] for items in by_key.values())
        assert self.lanes.behind == len(self.unfinished) - len(by_key)


class OffsetsMachine(RuleBasedStateMachine):
    """A log with gaps, read by one owner after another."""

    def __init__(self):
        super().__init__()
        self.log = [offset for offset in range(400) if offset % 7 != 3]
        self.finished, self.commit, self.safe_from_repeats = set(), (-1, ""), set()
        self.new_owner()

    @rule()
    def new_owner(self):
        self.offsets = Offsets(self.finished.add, *self.commit)
        self.unread = [offset for offset in self.log if offset >= self.commit[0]]

    @precondition(lambda self: self.unread)
    @rule(count=st.integers(1, 12))
    def read(self, count):
        batch, self.unread = self.unread[:count], self.unread[count:]
        finished_before = self.offsets.advance(batch[0], batch[-1])
        for offset in batch:
            if finished_before and finished_before(offset):
                assert offset in self.finished
            else:
                assert offset not in self.safe_from_repeats
                self.offsets.admit(offset, 1)

    @precondition(lambda self: self.offsets.unfinished)
    @rule(choices=st.lists(choices, min_size=1, max_size=6))
    def finish(self, choices):
        for offset in {pick(self.offsets.unfinished, choice) for choice in choices}:
            self.offsets.finish(offset)
        assert self.offsets.bytes == len(self.offsets.unfinished)

    @rule(room=st.sampled_from([MAX_METADATA, MAX_METADATA, 40, 0]))
    def checkpoint(self, room):
        if checkpoint := self.offsets.checkpoint(room):
            self.commit = offset, metadata = checkpoint
            assert len(metadata) <= room
            assert {each for each in self.log if each < offset} <= self.finished
            kept = self.safe_from_repeats | set(self.log) - set(self.unread) - set(self.offsets.unfinished)
            self.safe_from_repeats = kept if room == MAX_METADATA else set()


class AcknowledgementsMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.window, self.tag, self.on_broker = Acknowledgements(lambda: None), 0, set()

    @rule()
    def deliver(self):
        self.tag += 1
        self.on_broker.add(self.tag)
        self.window.admit(self.tag, 1)

    @precondition(lambda self: self.window.unfinished)
    @rule(choice=choices)
    def finish(self, choice):
        self.window.finish(pick(self.window.unfinished, choice))

    @rule()
    def settle(self):
        for tag, multiple in self.window.take():
            self.on_broker.remove(tag)  # the broker closes the channel on a tag that it does not hold
            self.on_broker -= set(range(tag) if multiple else ())
        assert self.on_broker == set(self.window.unfinished)


TestLanes = LanesMachine.TestCase
TestOffsets = OffsetsMachine.TestCase
TestAcknowledgements = AcknowledgementsMachine.TestCase
TestLanes.settings = TestOffsets.settings = TestAcknowledgements.settings = settings(max_examples=60)


def test_the_first_format_of_commit_metadata_stays_readable():
    finished_before = Offsets(print, 3, "flowbridge/1:eJyLNtYx1DHWMY4FAAodAgc=").advance(3, 12)
    assert [offset for offset in range(3, 13) if not finished_before(offset)] == [3, 4, 7, 10, 11, 12]


def test_metadata_that_is_foreign_or_out_of_date_skips_nothing():
    for committed, metadata in [
        (2, "flowbridge/1:eJyLNtYx1DHWMY4FAAodAgc="),
        (3, "another client's"),
        (3, "flowbridge/1:!"),
    ]:
        assert Offsets(print, committed, metadata).advance(committed, 12) is None


@given(st.integers(1, 10_000))
def test_backoff_doubles_up_to_its_limit_with_jitter(failures):
    ceiling = min(0.2 * 2 ** min(failures - 1, 20), 30)
    delays = {backoff(failures, 0.2, 30) for _ in range(5)}
    assert len(delays) > 1
    assert all(ceiling / 2 <= delay <= ceiling for delay in delays)
