"""The order approval in BPMN, on SpiffWorkflow: how to attach an engine of your own.

python examples/bpmn_approval.py [channels/kafka.toml]

SpiffWorkflow has no store. So for each event, one transaction accepts it into the inbox, loads the process,
runs it, saves it, and writes what it emitted to the outbox. A crash leaves all of that, or none.

In the model a message's name is an event type. The variable `received` holds the data of the latest event,
and `emit` that of the next one to be thrown. Timers would need a scheduler, which this example lacks.
"""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from shop import APPROVED, PLACED, place_and_approve_an_order, profile
from SpiffWorkflow.bpmn import BpmnEvent, BpmnWorkflow
from SpiffWorkflow.bpmn.parser import BpmnParser
from SpiffWorkflow.bpmn.serializer import BpmnWorkflowSerializer
from SpiffWorkflow.bpmn.specs.event_definitions import MessageEventDefinition
from sqlalchemy import Column, Connection, MetaData, Table, Text, insert, select, update

from flowbridge import Bridge, Event
from flowbridge.engines import Engine, Outcome, Workflow, lifecycle
from flowbridge.sql import Store

processes = Table(
    "processes",
    MetaData(),
    Column("id", Text, primary_key=True),
    Column("workflow", Text),
    Column("state", Text),
)


class BpmnEngine(Engine):
    def __init__(self, bridge: Bridge, store: Store, model: Path) -> None:
        super().__init__(bridge)
        self._store = store
        self._inbox = store.inbox("bpmn")
        self._parser = BpmnParser()
        self._parser.add_bpmn_file(str(model))
        self._serializer = BpmnWorkflowSerializer()
        processes.create(store.engine, checkfirst=True)

    async def start(self, workflow: Workflow, instance: str, event: Event) -> Outcome:
        return await asyncio.to_thread(self._apply, instance, event, workflow)

    async def signal(self, instance: str, event: Event) -> Outcome:
        return await asyncio.to_thread(self._apply, instance, event, None)

    def _apply(self, instance: str, event: Event, starts: Workflow | None) -> Outcome:
        with self._store.begin() as transaction:
            if not self._inbox.accept(transaction, event, instance):
                return Outcome.DUPLICATE
            self._inbox.keep(transaction, instance, event)  # which locks the instance
            saved = transaction.execute(select(processes).filter_by(id=instance)).first()
            if saved is None and starts:
                process = BpmnWorkflow(self._parser.get_spec(starts.name))
                process.get_next_task().set_data(received=event.data)
                self._inbox.take(transaction, instance)
                transaction.execute(insert(processes), {"id": instance, "workflow": starts.name})
                self._run(transaction, starts.name, instance, process, event, is_new=True)
                return Outcome.STARTED
            if saved is None or saved.state is None:
                transaction.rollback()  # it must not count as accepted when it is retried
                return Outcome.UNKNOWN if saved is None else Outcome.FINISHED
            process = self._serializer.deserialize_json(saved.state)
            was_read = self._run(transaction, saved.workflow, instance, process, event, is_new=False)
            return Outcome.DELIVERED if was_read else Outcome.KEPT

    def _run(
        self,
        transaction: Connection,
        name: str,
        instance: str,
        process: BpmnWorkflow,
        cause: Event,
        is_new: bool,
    ) -> bool:
        """Runs the process until it waits for an event that has not come. Says whether it read any."""
        emitter, events, has_read = self.emitter(name, instance), [], False
        emitter.caused_by(cause)
        if is_new:
            events.append(emitter.lifecycle("start", lifecycle.WorkflowStarted, input=cause.data))
        while True:
            process.do_engine_steps()
            for (
                thrown
            ) in process.get_events():  # its payload is every variable, and only one is meant to leave
                position = [cause.source, cause.id, len(events)]
                type_ = thrown.event_definition.name
                events.append(emitter.event(position, type_, type_, thrown.payload["emit"]))
            waits = [wait.name for wait in process.waiting_events()]
            if not (event := waits and self._inbox.take(transaction, instance, *waits)):
                break
            process.send_event(BpmnEvent(MessageEventDefinition(event.type), {"received": event.data}))
            has_read = True
        if process.is_completed():
            events.append(emitter.lifecycle("end", lifecycle.WorkflowCompleted))
            while unread := self._inbox.take(transaction, instance):
                asyncio.run(self.reject(instance, unread))
        state = None if process.is_completed() else self._serializer.serialize_json(process)
        transaction.execute(update(processes).filter_by(id=instance), {"state": state})
        self._store.publish(transaction, *events)
        return has_read


async def main(directory: str) -> None:
    bridge = Bridge.from_file(profile())
    store = Store(bridge, f"sqlite:///{directory}/orders.db")
    engine = BpmnEngine(bridge, store, Path(__file__).with_name("approval.bpmn"))
    engine.attach("approval", start=PLACED, signals=APPROVED, key="subject")
    async with bridge:
        await place_and_approve_an_order()


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        asyncio.run(main(directory))
