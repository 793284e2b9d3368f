"""What attaches a workflow engine to a bridge. The adapters are `dbos`, `langgraph` and `temporal`."""

from flowbridge.engines.emitter import Emitter
from flowbridge.engines.engine import Engine, InstanceFinished, Key, Outcome, UnknownInstance, Workflow
from flowbridge.engines.mailbox import Mailbox

__all__ = [
    "Emitter",
    "Engine",
    "InstanceFinished",
    "Key",
    "Mailbox",
    "Outcome",
    "UnknownInstance",
    "Workflow",
]
