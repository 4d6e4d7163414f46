"""The strategy for a user's own Flower app, whose model is any state dict."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from numpy.typing import NDArray

from fedmeta.arrays import Floats
from fedmeta.errors import ConfigError, RunError, printable
from fedmeta.flower_internals.records import DECODING
from fedmeta.plugins import CUSTOM
from fedmeta.server.aggregators.base import AGGREGATORS, Aggregator, Memory, Updates
from fedmeta.server.aggregators.custom import Defense, checked
from fedmeta.server.aggregators.mean import WeightedMean
from fedmeta.server.rounds import example_cap
from fedmeta.server.settings import AggregationConfig
from fedmeta.settings import specs_of, value_problems

_LOG = logging.getLogger("fedmeta")
_STATISTICS = ("running_mean", "running_var")


class ReptileStrategy(FedAvg):
    """Moves the shared weights toward the clients': theta += rate * change + momentum * last step.

    A reply that is damaged, of other shapes or not finite is left out with a warning.

    Args:
        rate: The server's step size. With 1 and no momentum, this is federated averaging.
        momentum: The share of the last step that is added to the next.
        defense: What takes the place of the weighted mean: an option of `defense=`, such as
            "median", or an instance of `fedmeta.extend.Defense`.
        defense_args: The settings of a named defence, such as {"attackers": 2}.
        **options: Those of Flower's `FedAvg`, such as `fraction_train`. Here `fraction_evaluate`
            is 0 by default.
    """

    def __init__(
        self,
        *,
        rate: float = 1.0,
        momentum: float = 0.0,
        defense: str | Defense = WeightedMean.name,
        defense_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**{"fraction_evaluate": 0.0, **options})
        self._summarise = options.get("train_metrics_aggr_fn")
        if defense_args and isinstance(defense, Defense):
            raise ConfigError("defense_args are for a defence that is named, and not an instance.")
        self._settings = AggregationConfig(rate=rate, momentum=momentum)
        if problems := value_problems(self._settings):
            raise ConfigError("\n".join(problems))
        self._rule = (
            defense if isinstance(defense, Defense) else _named(defense, defense_args or {})
        )
        self._memory: Memory = {}
        self._last_step: NDArray[np.float64] | float = 0.0
        self._sent = _State({})

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = _State.of(arrays)
        if server_round == 1:
            self._memory, self._last_step = {}, 0.0
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the new arrays, and how many updates were `accepted` and `rejected`."""
        everyone = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        sound = {r.metadata.src_node_id: read for r in everyone if (read := self._read(r))}
        if not sound:
            return None, None
        weights, counts = self._sent.flat(), [count for _, count in sound.values()]
        cap = example_cap(counts, self._settings)
        try:
            self._rule.check(len(sound))
        except ValueError:
            _LOG.warning(
                "Round %s is skipped: the defence needs more than %s updates.",
                server_round,
                len(sound),
            )
            return None, None
        updates = Updates(
            changes=np.stack([theirs - weights for theirs, _ in sound.values()]),
            clients=list(sound),
            examples=[min(count, cap) for count in counts],
            weights=weights,
            round_number=server_round,
            rng=np.random.default_rng(),
            memory=self._memory,
            server_update=_no_images,
            _tensors=self._sent.views,
        )
        decision = checked(self._rule.aggregate(updates), updates)
        if not np.isfinite(change := np.asarray(decision.change, np.float64)).all():
            raise RunError(f"In round {server_round}, the defence's change is not finite.")
        step = self._settings.rate * change + self._settings.momentum * self._last_step
        views, plain = self._sent.views(step), self._sent.views(change)
        for name in (name for name in views if name.endswith(_STATISTICS)):
            views[name][...] = plain[name]  # they are measured, and a longer step would overshoot
        self._last_step = step
        accepted = len(sound) - len(decision.rejected)
        tally = MetricRecord({"accepted": accepted, "rejected": len(everyone) - accepted})
        if self._summarise:
            contents = [each.content for each in everyone if each.metadata.src_node_id in sound]
            tally.update(self._summarise(contents, self.weighted_by_key))
        return self._sent.record(weights + step), tally

    def _read(self, reply: Message) -> tuple[Floats, int] | None:
        try:
            if reply.has_error():
                raise ValueError(reply.error.reason)
            (metrics,) = reply.content.metric_records.values()
            if not isinstance(count := metrics[self.weighted_by_key], int) or count < 1:
                raise ValueError(f"{self.weighted_by_key} is not a positive integer")
            state = _State.of(reply.content.array_records[self.arrayrecord_key])
            if state.shapes != self._sent.shapes:
                raise ValueError("its arrays are not the model's")
            weights = _State({name: state.arrays[name] for name in self._sent.shapes}).flat()
            if not np.isfinite(weights).all():
                raise ValueError("its values are not all finite")
            return weights, count
        except Exception as error:  # NumPy has many ways to fail on a false header
            node, why = reply.metadata.src_node_id, printable(repr(error))
            _LOG.warning("The reply of node %s is left out: %s", node, why)
            return None


@dataclass(frozen=True)
class _State:
    """A state dict. Its floats are federated; the rest, such as counters, stay the server's."""

    arrays: dict[str, NDArray[Any]]

    @classmethod
    def of(cls, record: ArrayRecord) -> "_State":
        with DECODING:
            return cls({name: array.numpy() for name, array in record.items()})

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: each.shape for name, each in self.arrays.items() if each.dtype.kind == "f"}

    def flat(self) -> Floats:
        return np.concatenate([self.arrays[name].ravel() for name in self.shapes], dtype=np.float32)

    def views(self, vectors: NDArray[Any]) -> dict[str, NDArray[Any]]:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), np.split(vectors, ends[:-1], -1), strict=True)
        return {name: part.reshape(part.shape[:-1] + shape) for (name, shape), part in parts}

    def record(self, weights: NDArray[Any]) -> ArrayRecord:
        new = self.arrays | self.views(weights)
        return ArrayRecord({n: Array(np.array(new[n], e.dtype)) for n, e in self.arrays.items()})


def _named(name: str, arguments: Mapping[str, Any]) -> Aggregator:
    able = {
        key: kind
        for key, kind in AGGREGATORS.items()
        if key != CUSTOM and not kind.needs_root and not kind.adapter
    }
    if name not in able:
        raise ConfigError(f"defense={name} is unknown. Choose from: {', '.join(able)}.")
    specs = specs_of(able[name])
    if strangers := sorted(set(arguments) - set(specs)):
        raise ConfigError(f"defense={name} has no setting {strangers[0]}. It has: {list(specs)}.")
    if problems := [p for key, value in arguments.items() for p in specs[key].problems(key, value)]:
        raise ConfigError("\n".join(problems))
    return able[name](**arguments)


def _no_images() -> NoReturn:
    raise ConfigError("The server of your own app has no images to train on.")
