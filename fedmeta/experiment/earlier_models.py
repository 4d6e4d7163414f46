"""Which rounds' models a simulation keeps, for the adapters that ask for earlier ones."""

import math
from collections.abc import Iterable

from fedmeta.experiment.setup import Experiment
from fedmeta.storage.checkpoints import Checkpoint
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.round_models import rounds_before


class EarlierModels:
    """Those of the table stay. One that only the curves need goes when they have passed it."""

    def __init__(self, experiment: Experiment, folder: RunFolder) -> None:
        config, self.files = experiment.config, folder.round_models(experiment.model)
        stages, every = experiment.stages, config.eval.every
        of_curves = _rounds_back(experiment, [config.algorithm.adapter, config.plain_adapter])
        of_table = _rounds_back(experiment, config.eval.adapters)
        points = [p.number for s in stages for p in s.rounds if s.is_measured(p.number, every)]
        ends = [stage.end for stage in stages if stage.model in config.eval_models]

        self._last_use: dict[int, float] = {}  # by round: the last measured round that needs it
        for point in [0, *points]:
            self._last_use |= dict.fromkeys(rounds_before(point, of_curves).values(), point)
        for end in ends:
            self._last_use |= dict.fromkeys(rounds_before(end, of_table).values(), math.inf)

    def is_wanted(self, round_number: int) -> bool:
        return round_number in self._last_use

    def offer(self, checkpoint: Checkpoint) -> None:
        if self.is_wanted(checkpoint.round_number):
            self.files.save(checkpoint)

    def needed_after(self, reached: int) -> list[int]:
        """Return the rounds whose models are still to be used, once this round is recorded."""
        return sorted(number for number, last in self._last_use.items() if last > reached)


def _rounds_back(experiment: Experiment, adapters: Iterable[str]) -> set[int]:
    return {back for name in set(adapters) for back in experiment.adapter(name).earlier_rounds}
