"""What the server and its clients say to each other, as Flower records."""

import threading
from dataclasses import asdict, fields
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedmeta.arrays import Floats
from fedmeta.config.schema import ReptileConfig
from fedmeta.learning.conv4 import Conv4

IDENTIFY = "identify"  # the query that asks a node which client it is
PARTITION_ID = "partition-id"
EXAMPLES = "num-examples"
ROUND = "server-round"

# NumPy parses an array's header with `ast`, which two threads cannot use at once in some
# releases of Python 3.11 and 3.12: it raises "AST constructor recursion depth mismatch".
_DECODING = threading.Lock()


def pack(model: Conv4, weights: Floats) -> ArrayRecord:
    tensors = model.tensors(weights).items()
    return ArrayRecord({name: Array(np.ascontiguousarray(view)) for name, view in tensors})


def unpack(model: Conv4, arrays: ArrayRecord) -> Floats:
    """Raises `ValueError` unless `arrays` are exactly the model's tensors, and finite."""
    try:
        with _DECODING:
            weights = model.flatten({name: array.numpy() for name, array in arrays.items()})
    except (TypeError, EOFError) as error:
        raise ValueError(f"an array cannot be decoded ({error})") from error
    if not np.isfinite(weights).all():
        raise ValueError("the values are not all finite")
    return weights


def settings_record(settings: ReptileConfig) -> ConfigRecord:
    values = asdict(settings)
    return ConfigRecord({field.name: values[field.name] for field in fields(ReptileConfig)})


def train_request(arrays: ArrayRecord, settings: ConfigRecord, round_number: int) -> RecordDict:
    return RecordDict({"arrays": arrays, "config": ConfigRecord({**settings, ROUND: round_number})})


def read_train_request(model: Conv4, content: RecordDict) -> tuple[Floats, ReptileConfig, int]:
    config: dict[str, Any] = dict(content.config_records["config"])
    round_number = config.pop(ROUND)
    return unpack(model, content.array_records["arrays"]), ReptileConfig(**config), round_number


def train_reply(model: Conv4, update: Floats, examples: int) -> RecordDict:
    return RecordDict(
        {"arrays": pack(model, update), "metrics": MetricRecord({EXAMPLES: examples})}
    )


def read_train_reply(model: Conv4, content: RecordDict) -> tuple[Floats, int]:
    """Return a client's update and example count. Raises `ValueError` for a malformed reply."""
    if "arrays" not in content.array_records or "metrics" not in content.metric_records:
        raise ValueError("the reply lacks its arrays or its metrics")
    examples = content.metric_records["metrics"].get(EXAMPLES)
    if not isinstance(examples, int) or examples < 1:
        raise ValueError(f"{EXAMPLES} is {examples!r}, not a positive integer")
    return unpack(model, content.array_records["arrays"]), examples
