"""What the server and its clients say to each other, as Flower records.

Each `read_*` function takes content from a party that is not trusted, and raises `ValueError`.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedmeta.core.arrays import Floats
from fedmeta.core.errors import ConfigError, PluginError, Refusal, printable
from fedmeta.core.plugins import CUSTOM, Plugin
from fedmeta.core.settings import SEEDS, limits_in
from fedmeta.data.settings import DataSettings
from fedmeta.federation.flower_internals.records import DECODING, deferred, unopened
from fedmeta.learning.algorithms.base import ALGORITHMS
from fedmeta.learning.settings import AlgorithmConfig, TaskConfig
from fedmeta.learning.state import ReptileConfig
from fedmeta.models.base import Model, create_model
from fedmeta.models.conv4 import Conv4, PooledConv4
from fedmeta.version import __version__

PROTOCOL = 3  # raise it with any change that an older peer could not ignore

IDENTIFY = "identify"  # the query that asks a node which client it is
PARTITION_ID = "partition-id"
EXAMPLES = "num-examples"
ROUND = "server-round"
FROZEN = "frozen"  # in a user's own app, the record and key by which a reply names frozen tensors
SHARED_METRICS = ("accuracy", "sanitized_accuracy")

# All that a server may set on a client: these numbers, each within its limits, and the
# algorithm's name. It can ask for the code that a client's own kit names, and for no other.
_REPTILE: dict[str, Any] = {each.name: each.type for each in fields(ReptileConfig)}
_SIZES = ("image_size", "channels", "classes")
_MODEL = {"ways": int, "pooled": bool, "own_model": bool, **dict.fromkeys(_SIZES, int)}
_ALGORITHM: dict[str, Any] = {
    e.name: e.type for e in fields(AlgorithmConfig) if e.type in (int, float)
}
_TRAINING = {**_REPTILE, **_MODEL, "shots": int, "seed": int, ROUND: int, "algorithm": str}
_TRAINING |= {f"algorithm_{name}": kind for name, kind in _ALGORITHM.items()}
# The flags `pooled` and `own_model` name these models. Any other is named by the key `model`.
_FLAGGED = {(False, False): Conv4.name, (True, False): PooledConv4.name, (False, True): CUSTOM}
Limits = Mapping[str, tuple[float, float]]
WIDEST_LIMITS: Limits = {
    **limits_in(ReptileConfig),
    **limits_in(TaskConfig),
    "seed": SEEDS,
    **{name: limits_in(DataSettings)[name] for name in ("image_size", "channels")},
    **{f"algorithm_{name}": limits for name, limits in limits_in(AlgorithmConfig).items()},
    "classes": (0, 10**6),
    "pooled": (0, 1),
    "own_model": (0, 1),
    ROUND: (1, 2**31),
}


@dataclass(frozen=True)
class Task:
    """What stays the same through a run's rounds."""

    model: Model
    shots: int
    seed: int
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)


@dataclass(frozen=True)
class TrainRequest:
    task: Task
    weights: Floats
    settings: ReptileConfig
    round_number: int


class Update(NamedTuple):
    change: Floats
    examples: int


@dataclass(frozen=True, eq=False)
class _Packed:
    model: Model
    weights: Floats

    def __call__(self) -> dict[str, Array]:
        return {name: _encoded(each) for name, each in self.model.contiguous(self.weights).items()}

    def suits(self, model: Model) -> bool:
        """Return whether decoding for `model` would give these very weights."""
        ours, theirs = ((type(each), list(each.shapes.items())) for each in (self.model, model))
        is_whole = self.weights.shape == (model.parameters,) and self.weights.dtype == np.float32
        return is_whole and ours == theirs


def pack(model: Model, weights: Floats) -> ArrayRecord:
    return deferred(_Packed(model, weights.copy()))


def unpack(model: Model, arrays: ArrayRecord) -> Floats:
    """Raises `ValueError` unless `arrays` are exactly the model's tensors, and finite."""
    if isinstance(packed := unopened(arrays), _Packed) and packed.suits(model):
        weights = packed.weights.copy()
    else:
        weights = model.flatten(_tensors(model, arrays))
    if not np.isfinite(weights).all():
        raise ValueError("the values are not all finite")
    return weights


def _tensors(model: Model, arrays: ArrayRecord) -> dict[str, Floats]:
    try:
        return {name: _decoded(array, model.shapes.get(name)) for name, array in arrays.items()}
    except Exception as error:  # NumPy has many ways to fail on a false header
        raise ValueError(f"an array cannot be decoded ({error})") from error


@lru_cache(1024)
def _form(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[str, str, bytes]:
    """Return the dtype, the format and the header that Flower gives such an array.

    To write and parse each header anew took a fifth of the time of a short round.
    """
    zeros = np.zeros(shape, dtype)
    array = Array(zeros)
    return array.dtype, array.stype, array.data[: len(array.data) - zeros.nbytes]


def _encoded(tensor: Floats) -> Array:
    dtype, stype, header = _form(tensor.shape, tensor.dtype)
    return Array(dtype, tensor.shape, stype, header + tensor.tobytes())


def _decoded(array: Array, shape: tuple[int, ...] | None) -> Floats:
    """Read an array that ought to have `shape`. Any other is read too, to say what is wrong."""
    if shape:
        _, stype, header = _form(shape, np.dtype(np.float32))
        if array.stype == stype and array.data.startswith(header):
            return np.frombuffer(array.data, np.float32, math.prod(shape), len(header)).reshape(
                shape
            )
    with DECODING:
        return np.asarray(array.numpy())


@cache
def software() -> str:
    return f"fedmeta {__version__} (protocol {PROTOCOL}, flwr {version('flwr')})"


@dataclass(frozen=True)
class Greeting:
    """What a server tells each client that joins its run. Older ones tell only their software."""

    software: str = field(default_factory=software)
    run: str | None = None  # its folder's name
    drawings: bool | None = None  # whether its images are ink on paper


def identify_request(greeting: Greeting) -> RecordDict:
    said = {name: value for name, value in asdict(greeting).items() if value is not None}
    return RecordDict({"config": ConfigRecord(said)})


def read_identify_request(content: RecordDict) -> Greeting:
    given = _record(content.config_records, "config")
    run, drawings = given.get("run"), given.get("drawings")
    return Greeting(
        read_software(content),
        run if isinstance(run, str) else None,
        drawings if isinstance(drawings, bool) else None,
    )


def identify_reply(client: int, examples: int) -> RecordDict:
    metrics = MetricRecord({PARTITION_ID: client, EXAMPLES: examples})
    return RecordDict({"config": ConfigRecord({"software": software()}), "metrics": metrics})


def read_software(content: RecordDict) -> str:
    return printable(_record(content.config_records, "config").get("software"), 80)


def read_identify_reply(content: RecordDict) -> tuple[int, int]:
    """Return which client a node says that it is, and its example count."""
    if problem := mismatch(server=software(), client=read_software(content)):
        raise ValueError(problem)
    client = _record(content.metric_records, "metrics").get(PARTITION_ID)
    if not isinstance(client, int):
        raise ValueError(f"its {PARTITION_ID} is not an integer")
    return client, _examples(content)


def mismatch(*, server: str, client: str) -> str | None:
    """Any two releases that speak one protocol work together."""
    ours, theirs = (re.findall(r"\(protocol ([0-9]+),", each) for each in (server, client))
    if ours == theirs:
        return None
    return f"version mismatch: the server runs {server} and the client {client}; upgrade the older"


def settings_record(task: Task, settings: ReptileConfig) -> ConfigRecord:
    values = asdict(settings)
    reptile = {name: kind(values[name]) for name, kind in _REPTILE.items()}
    algorithm = {
        f"algorithm_{n}": kind(getattr(task.algorithm, n)) for n, kind in _ALGORITHM.items()
    }
    lasting: dict[str, Any] = {
        "shots": task.shots,
        "seed": task.seed,
        "algorithm": task.algorithm.name,
    }
    return ConfigRecord({**reptile, **algorithm, **_model(task.model), **lasting})


def train_request(arrays: ArrayRecord, settings: ConfigRecord, round_number: int) -> RecordDict:
    return RecordDict({"arrays": arrays, "config": ConfigRecord({**settings, ROUND: round_number})})


def read_train_request(content: RecordDict, limits: Limits, plugin: Plugin | None) -> TrainRequest:
    """`plugin` is the model that this client's operator has named, if any."""
    given, model, weights = _read_request(content, _TRAINING, limits, plugin)
    if given["algorithm"] not in ALGORITHMS:
        raise Refusal(f"it knows no algorithm {printable(given['algorithm'], 40)}")
    numbers = {name: given[f"algorithm_{name}"] for name in _ALGORITHM}
    task = Task(
        model, given["shots"], given["seed"], AlgorithmConfig(name=given["algorithm"], **numbers)
    )
    settings = ReptileConfig(**{name: given[name] for name in _REPTILE})
    return TrainRequest(task, weights, settings, given[ROUND])


def train_reply(model: Model, update: Update) -> RecordDict:
    metrics = MetricRecord({EXAMPLES: update.examples})
    return RecordDict({"arrays": pack(model, update.change), "metrics": metrics})


def read_train_reply(model: Model, content: RecordDict) -> Update:
    return Update(unpack(model, _record(content.array_records, "arrays")), _examples(content))


def evaluate_request(model: Model, weights: Floats, round_number: int) -> RecordDict:
    """Hand over the final model. How to sanitize and evaluate it is the client's own choice."""
    return train_request(pack(model, weights), ConfigRecord(_model(model)), round_number)


def read_evaluate_request(
    content: RecordDict, limits: Limits, plugin: Plugin | None
) -> tuple[Model, Floats, int]:
    given, model, weights = _read_request(content, {**_MODEL, ROUND: int}, limits, plugin)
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


def _model(model: Model) -> dict[str, Any]:
    pooled, custom = next((f for f, name in _FLAGGED.items() if name == model.name), (False, False))
    kind: dict[str, Any] = {"pooled": pooled, "own_model": custom}
    kind |= {} if model.name in _FLAGGED.values() else {"model": model.name}
    return kind | {name: getattr(model, name) for name in ("ways", *_SIZES)}


def _read_request(
    content: RecordDict, kinds: Mapping[str, type], limits: Limits, plugin: Plugin | None
) -> tuple[dict[str, Any], Model, Floats]:
    try:
        given: dict[str, Any] = dict(_record(content.config_records, "config"))
        named = given.pop("model", None)
        if strangers := sorted(set(given) - set(kinds)):
            raise ValueError(f"a server may not set {', '.join(strangers)}")
        for name, kind in kinds.items():
            if type(given.get(name)) is not kind:
                raise ValueError(f"{name} must be one {kind.__name__}")
            if kind is str:
                continue
            low, high = limits[name]
            if not _within(given[name], low, high):
                raise ValueError(f"{name}={given[name]} is outside its limits, {low} to {high}")
        name = _FLAGGED.get((given["pooled"], given["own_model"]), CUSTOM)
        if named in _FLAGGED.values():  # or a server could get round a kit's limits on the flags
            raise ValueError("a server may not set model")
        if name == CUSTOM and not plugin:
            raise ValueError(
                "the run needs a model of its own, and its kit names none under [model]"
            )
        sizes = {size: given[size] for size in _SIZES}
        model = create_model(str(named or name), given["ways"], plugin, **sizes)
        return given, model, unpack(model, _record(content.array_records, "arrays"))
    except (ConfigError, PluginError):
        raise  # its own code is at fault, and the server has no need of the details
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
