"""Topics: the names by which a workflow picks the messages to receive."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ... import arguments
from ...serialization.classes import stored_in
from ...status import NO_TOPIC
from ..request_rows import Question

if TYPE_CHECKING:
    import typing_extensions

    # M is the type of a message, which is Any for a plain string topic.
    M = typing_extensions.TypeVar("M", default=Any)
else:
    M = TypeVar("M")


@stored_in("dbos_django.calls.messages")
@dataclass(frozen=True)
class Topic(Generic[M]):
    """A topic names a channel and its message type, as in ``Topic[Address]("address")``."""

    name: str

    def __post_init__(self) -> None:
        arguments.name(self.name, "topic")

    def unpack(self, message: Any, workflow_id: str) -> Any:
        """Returns what ``recv`` gives a workflow for a stored message on this topic."""
        return message.value if isinstance(message, Question) else message


def as_topic(topic: Topic[M] | str | None) -> Topic[M]:
    return topic if isinstance(topic, Topic) else Topic(topic_name(topic))


def topic_name(topic: Topic[Any] | str | None) -> str:
    """Returns the text that is stored for a topic."""
    if topic is None:
        return NO_TOPIC
    return topic.name if isinstance(topic, Topic) else arguments.name(topic, "topic")
