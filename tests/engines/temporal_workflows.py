from datetime import timedelta

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from flowbridge import Event
from flowbridge.engines.temporal import emit, receive


@activity.defn
async def check(placed: Event) -> None:
    if placed.data.get("fault"):
        raise ApplicationError("card 4111 was declined", non_retryable=True)


@workflow.defn(name="order")
class Order:
    @workflow.run
    async def run(self, placed: Event) -> dict:
        await emit("test.requested", subject=placed.subject)
        for wait in placed.data["waits"]:
            await emit("test.got", (await receive(wait)).data, subject=placed.subject)
        await workflow.execute_activity(check, placed, start_to_close_timeout=timedelta(seconds=10))
        await emit("test.done", subject=placed.subject)
        return {"card": "4111"}


@workflow.defn
class Relay:
    """Reads one event a run."""

    @workflow.run
    async def run(self, placed: Event) -> None:
        event = await receive("test.signal")
        await emit("test.got", event.data)
        if event.data != "last":
            workflow.continue_as_new(placed)


@workflow.defn
class Impatient:
    @workflow.run
    async def run(self, timeout: float) -> str:
        await emit("test.requested")
        try:
            return (await receive("test.signal", timeout=timeout)).data
        except TimeoutError:
            return "late"


@workflow.defn
class Careless:
    @workflow.run
    async def run(self, channel: str, size: int) -> None:
        await emit("test.requested", "x" * size, channel=channel)
