"""The agent and its tools. Each request to the model and each call of a tool is a step."""

from pydantic_ai import Agent, DeferredToolRequests, RunContext

from dbos_django.contrib.pydantic_ai import DjangoDurability
from project import gateway
from project.models.orders import Order
from project.support import script
from project.support.workflows import CHAT

# The order comes from the view as `deps`, never from the model, so no prompt can reach another's.
agent: Agent[int, str | DeferredToolRequests] = Agent(
    script.model,  # To use a real model, put its name here.
    name="support",
    deps_type=int,
    instructions="You help a customer of a coffee shop with one order. Look it up first.",
    # A run that needs an approval ends with a request for it. See `workflows.answer`.
    output_type=[str, DeferredToolRequests],
    capabilities=[DjangoDurability(stream=CHAT, root=True)],
)


@agent.tool
def look_up_order(ctx: RunContext[int]) -> dict[str, str | bool]:
    """Returns what the customer has ordered, and how far the order has got."""
    order = Order.objects.select_related("product").get(pk=ctx.deps)
    refunds = gateway.Charge.objects.filter(reference=order.payment_reference, refunded=True)
    return {
        "goods": f"{order.quantity} x {order.product}",
        "status": order.status,
        "tracking_code": order.tracking_code,
        "is_refunded": refunds.exists(),
    }


@agent.tool(requires_approval=True)
def refund_order(ctx: RunContext[int]) -> str:
    """Gives the customer's money back. Only a shipped order can be refunded."""
    order = Order.objects.get(pk=ctx.deps)
    if order.status != Order.Status.SHIPPED:
        return f"Nothing was refunded, because the order is {order.status}."
    gateway.refund(order.payment_reference)  # A second call changes nothing.
    return f"${order.total} is on its way back to your card."
