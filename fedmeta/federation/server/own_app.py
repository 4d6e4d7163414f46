"""The strategy for a user's own Flower app, whose model is any state dict.

A state dict has three kinds of floating-point tensor. Trained weights go through the defence, the
rate and the momentum. Running statistics are aggregated apart from them. Frozen tensors stay as
they are, and so do integer ones.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from statistics import median_low
from typing import Any, NoReturn

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from numpy.typing import NDArray

from fedmeta.core.arrays import Floats
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.plugins import CUSTOM
from fedmeta.core.progress import counted
from fedmeta.core.settings import specs_of, value_problems
from fedmeta.federation.defenses.base import AGGREGATORS, Aggregator, Memory, Updates
from fedmeta.federation.defenses.custom import Defense, checked
from fedmeta.federation.defenses.mean import WeightedMean
from fedmeta.federation.server.own_replies import (
    Reply,
    State,
    sound_replies,
    state_of,
    with_usual_metrics,
)
from fedmeta.federation.server.own_statistics import robust_statistic, statistics_in
from fedmeta.federation.server.settings import AggregationConfig

_LOG = logging.getLogger("fedmeta")
_MOST_MEDIANS = 10  # under a defence, the cap on a client's count


class ReptileStrategy(FedAvg):
    """Moves the trained weights toward the clients': theta += rate * change + momentum * last step.

    A reply that is damaged, of other shapes or not finite is left out with a warning.

    Args:
        rate: The server's step size. With 1 and no momentum, this is federated averaging.
        momentum: The share of the last step that is added to the next.
        defense: What takes the place of the weighted mean: an option of `defense=`, such as
            "median", or an instance of `fedmeta.extend.Defense`.
        defense_args: The settings of a named defence, such as {"attackers": 2}.
        trained: The names of the tensors that clients train. By default each round's replies
            show which those are.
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
        trained: Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**{"fraction_evaluate": 0.0, **options})
        if defense_args and isinstance(defense, Defense):
            raise ConfigError("defense_args are for a defence that is named, and not an instance.")
        self._settings = AggregationConfig(rate=rate, momentum=momentum)
        if problems := value_problems(self._settings):
            raise ConfigError("\n".join(problems))
        self._rule = (
            defense if isinstance(defense, Defense) else _named(defense, defense_args or {})
        )
        self._is_defended = not isinstance(self._rule, WeightedMean)
        self._trained = None if trained is None else set(trained)
        self._memory: Memory = {}
        self._last_steps: State = {}  # of the tensors that were trained in the last round
        self._sent: State = {}
        self._statistics, self._variances = set[str](), set[str]()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = state_of(arrays)
        self._statistics, self._variances = statistics_in(self._sent)
        floats = {name for name, each in self._sent.items() if each.dtype.kind == "f"}
        if unknown := sorted((self._trained or set()) - floats):
            raise ConfigError(f"`trained` names {unknown[0]}, which is no weight of the model.")
        if server_round == 1:
            self._memory, self._last_steps = {}, {}
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the new arrays, and the clients' metrics with `accepted` and `rejected`."""
        everyone = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        sound = sound_replies(everyone, self._sent, self.arrayrecord_key, self.weighted_by_key)
        weighted = [reply for reply in sound if reply.count > 0]
        if not weighted:
            return None, None
        try:
            self._rule.check(len(weighted))
        except ValueError:
            _LOG.warning(
                "Round %s is skipped: the defence needs more than %s updates.",
                server_round,
                len(weighted),
            )
            return None, None
        if isinstance(self._rule, Aggregator) and self._rule.is_idle(len(weighted)):
            _LOG.warning(
                "Round %s is undefended: with %s, %s is the plain mean.",
                server_round,
                counted(len(weighted), "update"),
                self._rule.label(),
            )
        trained, statistics = self._kinds(weighted)
        changes, accepted = self._aggregate_weights(server_round, trained, weighted)
        new = self._sent | self._stepped(changes)
        if accepted:
            new |= {name: self._statistic(name, weighted, accepted) for name in statistics}
        arrays = {name: Array(np.array(new[name], old.dtype)) for name, old in self._sent.items()}

        metrics = MetricRecord()
        metrics.update(self.train_metrics_aggr_fn(with_usual_metrics(sound), self.weighted_by_key))
        metrics.update({"accepted": len(accepted), "rejected": len(everyone) - len(accepted)})
        return ArrayRecord(arrays), metrics

    def _kinds(self, replies: Sequence[Reply]) -> tuple[list[str], list[str]]:
        """Return the names of the trained weights and of the statistics. The rest are frozen."""
        trained, statistics, ignored = [], [], []
        for name in (name for name in self._sent if name in replies[0].tensors):
            unchanged = sum(np.array_equal(r.tensors[name], self._sent[name]) for r in replies)
            if name in (self._trained or ()):
                trained.append(name)
            elif unchanged == len(replies):
                continue
            elif self._is_outvoted(name, unchanged, replies):
                ignored.append(name)
            elif self._trained is None and name not in self._statistics:
                trained.append(name)
            else:
                statistics.append(name)
        if ignored:
            _LOG.warning(
                "Changes to %s, such as %s, are ignored, since half of the clients or more keep "
                "them frozen. To train them, name them in the strategy's argument `trained`.",
                counted(len(ignored), "tensor"),
                ignored[0],
            )
        return trained, statistics

    def _is_outvoted(self, name: str, unchanged: int, replies: Sequence[Reply]) -> bool:
        """Tell whether a tensor that some clients changed is frozen. No minority can decide."""
        if self._is_defended or self._trained is not None:
            return 2 * unchanged >= len(replies)
        # Like FedAvg, the plain mean follows even one client, unless the others name it as frozen.
        return 2 * sum(name in reply.frozen for reply in replies) >= len(replies)

    def _aggregate_weights(
        self, server_round: int, names: Sequence[str], replies: Sequence[Reply]
    ) -> tuple[State, list[int]]:
        """Return the rule's change to the named tensors, and the places of the accepted replies."""
        rows = list(range(len(replies)))
        if not names:
            return {}, rows
        if list(names) != list(self._last_steps):
            self._memory = {}  # its vectors are of other tensors
        sent = {name: self._sent[name] for name in names}
        weights, counts = _flat(sent, names), [reply.count for reply in replies]
        if self._is_defended:
            cap = _MOST_MEDIANS * median_low(counts)
            counts = [min(count, cap) for count in counts]
        updates = Updates(
            changes=np.stack([_flat(reply.tensors, names) - weights for reply in replies]),
            clients=[reply.node for reply in replies],
            examples=counts,
            weights=weights,
            round_number=server_round,
            rng=np.random.default_rng(),
            memory=self._memory,
            server_update=_no_images,
            _tensors=partial(_views, sent),
        )
        decision = checked(self._rule.aggregate(updates), updates)
        if not np.isfinite(decision.change).all():
            raise RunError(f"In round {server_round}, the defence's change is not finite.")
        return _views(sent, decision.change), [row for row in rows if row not in decision.rejected]

    def _stepped(self, changes: State) -> State:
        """Return the trained tensors after the server's step, and remember that step."""
        rate, momentum = self._settings.rate, self._settings.momentum
        self._last_steps = {
            name: rate * change + momentum * self._last_steps.get(name, 0)
            for name, change in changes.items()
        }
        return {name: self._sent[name] + step for name, step in self._last_steps.items()}

    def _statistic(self, name: str, replies: Sequence[Reply], accepted: list[int]) -> NDArray[Any]:
        values = np.array([reply.tensors[name] for reply in replies], np.float64)
        if self._is_defended:
            is_variance = name in self._variances
            return robust_statistic(self._sent[name], values, accepted, is_variance=is_variance)
        return np.asarray(np.average(values, 0, [reply.count for reply in replies]))


def _flat(state: State, names: Sequence[str]) -> Floats:
    return np.concatenate([state[name].ravel() for name in names], dtype=np.float32)


def _views(like: State, vectors: NDArray[Any]) -> State:
    """Invert `_flat`, along the last axis."""
    ends = np.cumsum([each.size for each in like.values()])
    parts = zip(like.items(), np.split(vectors, ends[:-1], -1), strict=True)
    return {name: part.reshape(part.shape[:-1] + each.shape) for (name, each), part in parts}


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
