"""Asking simulated clients for their local accuracy, as a deployment's server does."""

from fedmeta.arrays import Floats
from fedmeta.config.schema import Config
from fedmeta.experiment.population import local_probe, simulated_clients
from fedmeta.experiment.setup import Experiment
from fedmeta.progress import Progress
from fedmeta.runtime.machine import Machine
from fedmeta.server.handover import disclosed, hand_over
from fedmeta.server.roster import Roster
from fedmeta.server.rounds import Patience, describe


def survey_steps(config: Config) -> float:
    return config.federation.clients * local_probe(config).cost(config.task.ways)


def survey(
    experiment: Experiment, machine: Machine, weights: Floats, progress: Progress
) -> tuple[dict[int, float], dict[int, int]]:
    """Return the accuracy and the example count of each client that answers."""
    config = experiment.config
    last = experiment.stages[0].rounds[-1]  # in which every client is available
    with (
        progress.task("Local accuracy", survey_steps(config)) as advance,
        machine.grid(experiment, simulated_clients, {}, advance) as grid,
    ):
        roster = Roster(grid, directory=experiment.locate)
        patience = Patience(config.timeout.evaluate)
        replies = hand_over(roster, experiment.model, weights, last, patience)
    if replies.failed:
        progress.warn(f"Not every client gave its accuracy. {describe(replies.failed)}")
    return disclosed(roster, replies)
