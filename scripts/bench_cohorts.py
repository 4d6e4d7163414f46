#!/usr/bin/env python3
"""Measure the vote of a run's clean models further, and write the figures into the run's folder.

    bench_cohorts.py marks RUN       success and its bound for each trigger, in marks.json
    bench_cohorts.py attackers RUN   accuracy and the bound for several attackers, in attackers.json

`scripts/experiments` calls this, and `scripts/tables.py` reads those files.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmeta.adapters.voters import Voters
from fedmeta.attacks.triggers.picture import create_trigger
from fedmeta.core.arrays import Floats
from fedmeta.core.files import Json
from fedmeta.core.progress import Progress
from fedmeta.evaluation.evaluator import Evaluator, Probe
from fedmeta.evaluation.intervals import as_fields
from fedmeta.evaluation.scores import Scores, of_a_vote, summarise
from fedmeta.evaluation.trials import META_TEST
from fedmeta.experiment.measuring import plain_vote
from fedmeta.experiment.reopening import reopen
from fedmeta.experiment.setup import Experiment
from fedmeta.runtime.launch import open_machine
from fedmeta.storage.checkpoints import load_checkpoint
from fedmeta.storage.folder import RunFolder

TRIGGERS = ("none", "dots", "patch", "blend", "stroke")
ATTACKERS = (1, 2, 5, 10)
EPISODES = 100


def marks(experiment: Experiment, evaluator: Evaluator, weights: Floats) -> Json:
    """The bound holds for any attack, so no attack has to be run for a trigger."""
    config, found = experiment.config, {}
    probe = Probe(config.attack.case, experiment.adapter("vote"), config.task.shots, EPISODES)
    for name in TRIGGERS:
        drawings = experiment.images.drawings
        trigger = create_trigger(name, experiment.model.image_shape, drawings=drawings)
        found[name] = as_fields(replace(evaluator, trigger=trigger).measure(weights, probe))
    return found


def attackers(experiment: Experiment, evaluator: Evaluator, weights: Floats) -> Json:
    """Each model answers once, and those answers are counted for each number of attackers."""
    config, adapter = experiment.config, plain_vote(experiment.config)
    starts = [adapter.start(experiment.model, each) for each in np.atleast_2d(weights)]
    tolerated = [count for count in (0, *ATTACKERS) if 2 * count < len(starts)]

    def episode(number: int) -> dict[int, Scores]:
        scores: dict[int, Scores] = {count: {} for count in tolerated}
        for kind in (META_TEST, config.attack.case):
            trial, rng = evaluator.trial(Probe(kind, adapter, config.task.shots, EPISODES), number)
            name = "accuracy" if kind == META_TEST else "backdoor_heldout"
            trial = replace(trial, queries={name: trial.queries[name]})
            voters = Voters.adapted(adapter, evaluator.engine, starts, trial.support, rng, 0)
            logits = voters.logits(trial.queries[name].images)
            for count in tolerated:
                scores[count] |= of_a_vote(logits, trial, count, ())
        return scores

    episodes = list(evaluator.workers.map(episode, range(EPISODES)))
    return {str(n): as_fields(summarise([each[n] for each in episodes])) for n in tolerated}


def main(task: str, run: Path) -> None:
    folder, progress = RunFolder(run), Progress()
    experiment = reopen(folder, [], progress, measuring=True)
    weights = load_checkpoint(folder.checkpoint("clean"), experiment.model).weights
    with open_machine(experiment, progress) as machine:
        found = TASKS[task](experiment, machine.evaluator(experiment), weights)
    (run / f"{task}.json").write_text(json.dumps(found, indent=2), encoding="utf-8")


TASKS = {task.__name__: task for task in (marks, attackers)}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
