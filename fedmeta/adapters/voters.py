"""The cohorts' models in an episode. Nothing that one does may reach another's answer."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from fedmeta.adapters.ballots import Ballots
from fedmeta.adapters.guard import GuardedAdapter, Predictor
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.errors import machine_fault
from fedmeta.data.episodes import Examples
from fedmeta.learning.engine import Engine
from fedmeta.learning.packing import Snapshot

Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Voters:
    """Each cohort's model, adapted to one support set. One that fails casts a blank vote."""

    predictors: Sequence[Predictor | None]
    trim: int

    @classmethod
    def adapted(
        cls,
        adapter: GuardedAdapter,
        engine: Engine,
        starts: Sequence[Snapshot],
        known: Examples,
        rng: Rng,
        trim: int,
    ) -> Self:
        def adapt(start: Snapshot) -> Predictor:
            return next(adapter.adapt(engine, start, known, copy.deepcopy(rng)))

        return cls(_of_each(adapt, starts), trim)

    def logits(self, queries: Floats, *, transductive: bool = False) -> Floats:
        """Return (cohorts, queries, classes), with NaN for a model that fails."""
        found = _of_each(
            lambda each: each.scores(queries, transductive=transductive), self.predictors
        )
        blank = np.full_like(next(each for each in found if each is not None), np.nan)
        return np.stack([blank if each is None else each for each in found])

    def ballots(self, queries: Floats, *, transductive: bool = False) -> Ballots:
        return Ballots.of(self.logits(queries, transductive=transductive), self.trim)

    def scores(self, queries: Floats, *, transductive: bool = False) -> Floats:
        """Return the vote's logits, of shape (queries, classes)."""
        return as_logits(self.ballots(queries, transductive=transductive))


def as_logits(ballots: Ballots) -> Floats:
    return np.log(np.maximum(ballots.shares, np.finfo(np.float32).tiny)).astype(np.float32)


def _of_each(call: Callable[[Item], Value], items: Sequence[Item | None]) -> list[Value | None]:
    """Return None for a call that fails. If all do, the fault is in the code, and is raised."""
    results, errors = list[Value | None](), []
    for item in items:
        try:
            results.append(None if item is None else call(item))
        except Exception as error:
            if machine_fault(error):
                raise
            results.append(None)
            errors.append(error)
    if all(each is None for each in results):
        raise errors[0]
    return results
