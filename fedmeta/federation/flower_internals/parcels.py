"""A message's content as one array.

Flower moves each tensor by two requests of its own, on each of four hops, and those requests were
most of a short round. So a server sends a parcel, and the client answers in kind.
"""

from collections.abc import Callable

from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict

_KEY = "fedmeta.parcel"


def wrapped(content: RecordDict) -> RecordDict:
    data = recorddict_to_proto(content).SerializeToString()
    return RecordDict({_KEY: ArrayRecord({_KEY: Array("uint8", (len(data),), _KEY, data)})})


def unwrap(message: Message) -> bool:
    """Open a parcel in place, and tell whether it was one. A false one raises."""
    if not (message.has_content() and _KEY in message.content.array_records):
        return False
    data = message.content.array_records[_KEY][_KEY].data
    message.content = recorddict_from_proto(ProtoRecordDict.FromString(data))
    return True


def parcels_mod(
    message: Message, context: Context, handle: Callable[[Message, Context], Message]
) -> Message:
    """The client's side."""
    is_parcel = unwrap(message)
    reply = handle(message, context)
    if reply.has_content() and is_parcel:
        reply.content = wrapped(reply.content)
    return reply
