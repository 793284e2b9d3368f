"""A bridge and a peer that read each other's output."""

from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from uuid import uuid4

from flowbridge import Bridge
from interop.peers import Peer
from interop.programs import COMMANDS

MODES = ("binary", "structured")
PEERS_GROUP = "java"


@dataclass(frozen=True)
class Pair:
    name: str
    """The peer and the broker, as in `quarkus/kafka`."""
    url: str
    from_peer: str
    """The address that the peer writes and the bridge reads."""
    bridge: Bridge
    """It has an outgoing channel for each mode, named after it."""
    peer: Peer
    received: SimpleQueue

    def next_event(self):
        return self.peer.wait_on(self.received)


@contextmanager
def paired(name, url, log):
    program, broker = name.split("/")
    command = COMMANDS[program](broker)
    to_peer, from_peer = (f"interop-{uuid4().hex[:12]}" for _ in range(2))
    bridge = Bridge(
        url,
        service=from_peer,
        lifecycle=False,
        incoming={"flow-in": {"address": from_peer}},
        outgoing={"flow-out": {"address": to_peer}}
        | {mode: {"address": to_peer, "mode": mode} for mode in MODES},
    )
    received = SimpleQueue()
    bridge.subscribe(received.put)
    if broker != "kafka":
        _declare_peers_queue(url, to_peer)
    with bridge.blocking, Peer(command, url, to_peer, from_peer, log) as peer:
        yield Pair(name, url, from_peer, bridge, peer, received)


def _declare_peers_queue(url, address):
    """SmallRye attaches to a queue that exists, so a bridge joins its group once to create it."""
    bridge = Bridge(url, service=PEERS_GROUP, lifecycle=False, address=address)
    bridge.subscribe(lambda event: None)
    with bridge.blocking:
        pass
