"""Asking simulated clients for their local accuracy, as a deployment's server does."""

from fedmeta.arrays import Floats
from fedmeta.config.schema import Config
from fedmeta.experiment.population import local_probe
from fedmeta.experiment.schedule import make_schedule
from fedmeta.experiment.setup import Experiment
from fedmeta.messages import Task
from fedmeta.progress import Progress
from fedmeta.runtime.machines import Machine
from fedmeta.server.app import Job, Server, describe
from fedmeta.server.roster import Patience


def survey_steps(config: Config) -> float:
    return config.federation.clients * local_probe(config).cost(config.eval, config.task.ways)


def survey(
    experiment: Experiment, machine: Machine, weights: Floats, progress: Progress
) -> tuple[dict[int, float], dict[int, int]]:
    """Return the accuracy and the example count of each client that answers."""
    config = experiment.config
    stage = make_schedule(config)[0]  # in which every client is available, and none is hostile
    task = Task(experiment.model, config.task.shots, config.seed)
    job = Job(task, weights, [], lambda _: None, directory=experiment.locate)
    with (
        progress.task("Local accuracy", survey_steps(config)) as advance,
        machine.grid(experiment, stage, {}, advance) as grid,
    ):
        server = Server(grid, job)
        replies = server.deliver(stage.rounds[-1], Patience(config.timeout.evaluate))
    if replies.failed:
        progress.warn(f"Not every client gave its accuracy. {describe(replies.failed)}")
    return server.disclosed(replies)
