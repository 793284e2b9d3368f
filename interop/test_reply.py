import pytest

from flowbridge import Event

ORDERS = range(20)


@pytest.mark.pairs("quarkus")
def test_a_handlers_reply_resumes_the_java_workflow_that_asked(pair):
    async def decide(request):
        order = request.data["order"]
        answer = {"order": order, "approved": order % 2 == 0}
        await pair.bridge.publish(Event(type="com.acme.approval.decided", source="/python", data=answer))

    subscription = pair.bridge.subscribe(decide, "com.acme.approval.requested")
    for order in ORDERS:
        pair.peer.order(approve=order)
    requests = [pair.next_event() for _ in ORDERS]
    reports = [pair.peer.report() for _ in range(2 * len(ORDERS))]  # each reply, and what it resumed
    subscription.cancel()

    assert len({request.get_extension("flowinstanceid") for request in requests}) == len(ORDERS)
    resumed = {each["resumed"]: (each["task"], each["answer"]) for each in reports if "resumed" in each}
    assert resumed == {order: ("do/0/ask", {"order": order, "approved": order % 2 == 0}) for order in ORDERS}
