"""What the server and its clients say to each other, as Flower records.

Each `read_*` function takes content from a party that is not trusted, and raises `ValueError`.
"""

import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cache
from importlib.metadata import version
from typing import Any, TypeGuard

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

import fedmeta
from fedmeta.arrays import Floats
from fedmeta.config.checks import range_of
from fedmeta.config.schema import ReptileConfig
from fedmeta.errors import Refusal, printable
from fedmeta.learning.conv4 import Conv4

PROTOCOL = 1  # raise it with any change to a message

IDENTIFY = "identify"  # the query that asks a node which client it is
PARTITION_ID = "partition-id"
EXAMPLES = "num-examples"
ROUND = "server-round"
SHARED_METRICS = ("accuracy", "sanitized_accuracy")

# All that a server may set on a client: these numbers, each within its limits.
_REPTILE: dict[str, Any] = {field.name: field.type for field in fields(ReptileConfig)}
_MODEL = {"ways": int, "pooled": bool}
_TRAINING = {**_REPTILE, **_MODEL, "shots": int, "seed": int, ROUND: int}
Limits = Mapping[str, tuple[float, float]]
WIDEST_LIMITS: Limits = {
    **{name: range_of(name) for name in (*_REPTILE, "ways", "shots", "seed")},
    "pooled": (0, 1),
    ROUND: (1, 2**31),
}

# NumPy parses an array's header with `ast`, which two threads cannot use at once in some
# releases of Python 3.11 and 3.12: it raises "AST constructor recursion depth mismatch".
DECODING = threading.Lock()


@dataclass(frozen=True)
class Task:
    """What stays the same through a run's rounds."""

    model: Conv4
    shots: int
    seed: int


@dataclass(frozen=True)
class TrainRequest:
    task: Task
    weights: Floats
    settings: ReptileConfig
    round_number: int


@dataclass(frozen=True)
class Update:
    change: Floats
    examples: int


def pack(model: Conv4, weights: Floats) -> ArrayRecord:
    tensors = model.tensors(weights).items()
    return ArrayRecord({name: Array(np.ascontiguousarray(view)) for name, view in tensors})


def unpack(model: Conv4, arrays: ArrayRecord) -> Floats:
    """Raises `ValueError` unless `arrays` are exactly the model's tensors, and finite."""
    try:
        with DECODING:
            tensors = {name: np.asarray(array.numpy()) for name, array in arrays.items()}
    except Exception as error:  # NumPy has many ways to fail on a false header
        raise ValueError(f"an array cannot be decoded ({error})") from error
    weights = model.flatten(tensors)
    if not np.isfinite(weights).all():
        raise ValueError("the values are not all finite")
    return weights


@cache
def software() -> str:
    return f"fedmeta {fedmeta.__version__} (protocol {PROTOCOL}, flwr {version('flwr')})"


def identify_request() -> RecordDict:
    return RecordDict({"config": ConfigRecord({"software": software()})})


def identify_reply(client: int, examples: int) -> RecordDict:
    metrics = MetricRecord({PARTITION_ID: client, EXAMPLES: examples})
    return RecordDict({**identify_request(), "metrics": metrics})


def read_software(content: RecordDict) -> str:
    return printable(_record(content.config_records, "config").get("software"), 80)


def read_identify_reply(content: RecordDict) -> tuple[int, int]:
    """Return which client a node says that it is, and its example count."""
    if (theirs := read_software(content)) != software():
        raise ValueError(mismatch(server=software(), client=theirs))
    client = _record(content.metric_records, "metrics").get(PARTITION_ID)
    if not isinstance(client, int):
        raise ValueError(f"its {PARTITION_ID} is not an integer")
    return client, _examples(content)


def mismatch(*, server: str, client: str) -> str:
    return f"version mismatch: the server runs {server} and the client {client}; install the same"


def settings_record(task: Task, settings: ReptileConfig) -> ConfigRecord:
    values = asdict(settings)
    reptile = {name: kind(values[name]) for name, kind in _REPTILE.items()}
    return ConfigRecord({**reptile, **_model(task.model), "shots": task.shots, "seed": task.seed})


def train_request(arrays: ArrayRecord, settings: ConfigRecord, round_number: int) -> RecordDict:
    return RecordDict({"arrays": arrays, "config": ConfigRecord({**settings, ROUND: round_number})})


def read_train_request(content: RecordDict, limits: Limits) -> TrainRequest:
    given, model, weights = _read_request(content, _TRAINING, limits)
    settings = ReptileConfig(**{name: given[name] for name in _REPTILE})
    return TrainRequest(Task(model, given["shots"], given["seed"]), weights, settings, given[ROUND])


def train_reply(model: Conv4, update: Update) -> RecordDict:
    metrics = MetricRecord({EXAMPLES: update.examples})
    return RecordDict({"arrays": pack(model, update.change), "metrics": metrics})


def read_train_reply(model: Conv4, content: RecordDict) -> Update:
    return Update(unpack(model, _record(content.array_records, "arrays")), _examples(content))


def evaluate_request(model: Conv4, weights: Floats, round_number: int) -> RecordDict:
    """Hand over the final model. How to sanitize and evaluate it is the client's own choice."""
    return train_request(pack(model, weights), ConfigRecord(_model(model)), round_number)


def read_evaluate_request(content: RecordDict, limits: Limits) -> tuple[Conv4, Floats, int]:
    given, model, weights = _read_request(content, {**_MODEL, ROUND: int}, limits)
    return model, weights, given[ROUND]


def evaluate_reply(shared: Mapping[str, float]) -> RecordDict:
    return RecordDict({"metrics": MetricRecord(dict(shared))})


def read_evaluate_reply(content: RecordDict) -> dict[str, float]:
    shared = {}
    for name, value in _record(content.metric_records, "metrics").items():
        if name not in SHARED_METRICS or not _within(value, 0, 1):
            raise ValueError(f"its metric {name} is unknown, or not a share from 0 to 1")
        shared[name] = float(value)
    return shared


def _model(model: Conv4) -> dict[str, Any]:
    return {"ways": model.ways, "pooled": model.pooled}


def _read_request(
    content: RecordDict, kinds: Mapping[str, type], limits: Limits
) -> tuple[dict[str, Any], Conv4, Floats]:
    try:
        given: dict[str, Any] = dict(_record(content.config_records, "config"))
        if strangers := sorted(set(given) - set(kinds)):
            raise ValueError(f"a server may not set {', '.join(strangers)}")
        for name, kind in kinds.items():
            if type(given.get(name)) is not kind:
                raise ValueError(f"{name} must be one {kind.__name__}")
            low, high = limits[name]
            if not _within(given[name], low, high):
                raise ValueError(f"{name}={given[name]} is outside its limits, {low} to {high}")
        model = Conv4(given["ways"], pooled=given["pooled"])
        return given, model, unpack(model, _record(content.array_records, "arrays"))
    except ValueError as error:
        raise Refusal(printable(error)) from error


def _within(value: object, low: float, high: float) -> TypeGuard[float]:
    return isinstance(value, int | float) and low <= value <= high


def _record(records: Any, name: str) -> Any:
    if name not in records:
        raise ValueError(f"the message lacks its {name}")
    return records[name]


def _examples(content: RecordDict) -> int:
    examples = _record(content.metric_records, "metrics").get(EXAMPLES)
    if not isinstance(examples, int) or examples < 1:
        raise ValueError(f"{EXAMPLES} is {examples!r}, not a positive integer")
    return examples
