import pytest

from interop.cases import CASES, described, event_of, meaning_of, meaning_of_event
from interop.limits import READING, WRITING, limit_in
from interop.pairs import MODES
from tests.process import wait_until

# SmallRye and the Go SDK add these to say which record an event came in.
ABOUT_THE_RECORD = {"kafkatopic", "kafkapartition", "kafkaoffset", "partitionkey"}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", MODES)
def test_the_peer_reads_our_event(pair, mode, case):
    sent, limit = described(case), limit_in(READING, pair, mode, case)
    pair.bridge.blocking.publish(event_of(sent), channel=mode)
    report = pair.peer.report()
    if limit.refusal:
        assert limit.refusal in report["refused"]
    else:
        read = {name: value for name, value in meaning_of(report).items() if name not in ABOUT_THE_RECORD}
        assert read == limit.applied_to(meaning_of(sent))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", MODES)
def test_we_read_the_peers_event(pair, mode, case):
    sent, limit = described(case), limit_in(WRITING, pair, mode, case)
    earlier = len(pair.peer.logged())
    pair.peer.order(mode=mode, **sent)
    if limit.refusal:
        assert wait_until(lambda: limit.refusal in pair.peer.logged()[earlier:])
    else:
        assert meaning_of_event(pair.next_event()) == limit.applied_to(meaning_of(sent))


@pytest.mark.pairs("sdk")
def test_structured_extensions_keep_their_types(pair):
    pair.bridge.blocking.publish(event_of(described("extensions")), channel="structured")
    attributes = pair.peer.report()["attributes"]
    assert attributes["urgent"] is True
    assert attributes["attempt"] == -3
