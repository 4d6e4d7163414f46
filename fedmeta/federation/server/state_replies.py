"""Reading the replies in a user's own Flower app. None is trusted."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict
from numpy.typing import NDArray

from fedmeta.core.errors import printable
from fedmeta.federation.flower_internals.records import decoded
from fedmeta.federation.messages import FROZEN
from fedmeta.federation.server.running_statistics import statistics_in

State = dict[str, NDArray[Any]]

_LOG = logging.getLogger("fedmeta")
_LARGEST_COUNT = 2**64


@dataclass(frozen=True)
class Reply:
    node: int
    content: RecordDict
    tensors: State  # the floating-point ones, in the server's data types
    count: float  # its weight in the average
    frozen: frozenset[str]  # the tensors that the client says it does not train


def sound_replies(
    messages: Iterable[Message], sent: State, arrays_key: str, count_key: str
) -> list[Reply]:
    """Return the replies that can be aggregated, and warn of each of the others."""
    replies = []
    for message in messages:
        try:
            replies.append(_read(message, sent, arrays_key, count_key))
        except Exception as error:  # a reply can be malformed in many ways
            node, why = message.metadata.src_node_id, printable(repr(error))
            _LOG.warning("The reply of node %s is left out: %s", node, why)
    # Clients may send back only the part that they train, if they agree on which part that is.
    return _usual(replies, lambda reply: frozenset(reply.tensors), "reply")


def with_usual_metrics(replies: Sequence[Reply]) -> list[RecordDict]:
    """Return the contents whose metrics have the usual names and lengths, as averaging needs."""

    def form(reply: Reply) -> frozenset[object]:
        (metrics,) = reply.content.metric_records.values()
        return frozenset((name, np.shape(value)) for name, value in metrics.items())

    return [reply.content for reply in _usual(replies, form, "metric record")]


def _usual(
    replies: Sequence[Reply], form: Callable[[Reply], frozenset[object]], part: str
) -> list[Reply]:
    """Return the replies of the most common form. A tie goes to the form with more entries."""
    forms = Counter(map(form, replies))
    usual = max(forms, key=lambda each: (forms[each], len(each)), default=None)
    for reply in replies:
        if form(reply) != usual:
            _LOG.warning(
                "The %s of node %s is left out: its entries differ from those of the other nodes.",
                part,
                reply.node,
            )
    return [reply for reply in replies if form(reply) == usual]


def _read(message: Message, sent: State, arrays_key: str, count_key: str) -> Reply:
    if message.has_error():
        raise ValueError(message.error.reason)
    content = message.content
    if len(content.metric_records) != 1:
        raise ValueError("it must have exactly one MetricRecord")
    (metrics,) = content.metric_records.values()
    count = metrics.get(count_key)
    if not isinstance(count, int | float) or not 0 <= count <= _LARGEST_COUNT:
        raise ValueError(f"its metric {count_key} must be a number that is 0 or more")
    records = list(content.array_records.values())
    record = records[0] if len(records) == 1 else content.array_records[arrays_key]
    declared: Mapping[str, Any] = content.config_records.get(FROZEN, {})
    tensors, frozen = _checked(decoded(record), sent), frozenset(declared.get(FROZEN, ()))
    return Reply(message.metadata.src_node_id, content, tensors, count, frozen)


def _checked(given: State, sent: State) -> State:
    tensors = {}
    _, variances = statistics_in(sent)
    for name, array in given.items():
        if name not in sent or array.shape != sent[name].shape:
            raise ValueError(f"the model has no tensor {name} of shape {array.shape}")
        if sent[name].dtype.kind != "f":
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            tensors[name] = array.astype(sent[name].dtype, casting="same_kind", copy=False)
            change = np.subtract(tensors[name], sent[name], dtype=np.float32)
        # A constant, such as an attention mask, may be infinite in the model itself.
        if not (np.isfinite(change) | (tensors[name] == sent[name])).all():
            raise ValueError(f"{name} is not finite")
        if name in variances and (array < 0).any():
            raise ValueError(f"the variance {name} is negative")
    if not tensors:
        raise ValueError("it has none of the model's weights")
    return tensors
