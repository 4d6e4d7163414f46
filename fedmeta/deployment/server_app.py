"""The ServerApp of a deployment: the rounds, the hand-over of the model, and the record."""

import shlex
import time
from pathlib import Path
from typing import cast

import httpx
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmeta.config.schema import Config
from fedmeta.deployment.guarded_grid import GuardedGrid
from fedmeta.deployment.log import Log
from fedmeta.deployment.runs import compose_run, config_of, create_run, reopen_run, server_parts
from fedmeta.errors import ConfigError, FedmetaError, RunError
from fedmeta.experiment.privacy import RunPrivacy
from fedmeta.experiment.schedule import make_schedule
from fedmeta.experiment.training import rewind
from fedmeta.files import write_atomically
from fedmeta.learning.engines.base import fastest_engine
from fedmeta.messages import Task
from fedmeta.progress import duration
from fedmeta.reports.deployment_report import write_deployment_report
from fedmeta.server.app import Job, Server, describe
from fedmeta.server.roster import Patience
from fedmeta.server.strategy import Outcome
from fedmeta.storage.checkpoints import Checkpoint, DefenseMemory, save_checkpoint
from fedmeta.storage.folder import RunFolder

_LOCK_SECONDS = 60  # a killed server's app takes a moment to notice

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    arguments = shlex.split(str(context.run_config["overrides"]))
    if path := context.run_config["resume"]:
        folder = RunFolder(Path(str(path)))
        if arguments or folder.failure.exists():
            reopen_run(folder, arguments)
    else:
        config = compose_run(arguments, None)
        if config.charged and not config.ledger.path:  # no kit is known here
            raise ConfigError("Name the federation's ledger with ledger.path=FILE.")
        folder = create_run(config, arguments, Path("outputs"))
    config, log = config_of(folder), Log(folder.log)
    with folder.writing(patience=_LOCK_SECONDS):
        try:
            if not folder.finished:
                _run(cast(Grid, GuardedGrid(grid)), config, folder, log)
        except httpx.HTTPError:
            raise  # the SuperLink went away. No failure is on record, so its restart resumes.
        except Exception as error:
            why = str(error) if isinstance(error, FedmetaError) else f"{error!r}."
            write_atomically(folder.failure, why.encode(errors="replace"))
            raise


def _run(grid: Grid, config: Config, folder: RunFolder, log: Log) -> None:
    config, model, guard = server_parts(config, log)
    (stage,) = make_schedule(config)
    privacy = RunPrivacy(config, folder, log)
    latest, total = rewind(folder, config, model, log), len(stage.rounds)
    log.note(f"Run folder: {folder.path}")
    if latest.round_number:
        log.note(f"Resuming after round {latest.round_number}.")
    began, memory = time.monotonic(), DefenseMemory(folder.checkpoint("latest").parent)
    if guard:
        guard.memory.update(memory.load(latest.round_number))

    def after_round(outcome: Outcome) -> None:
        nonlocal began
        number, clients = outcome.round_number, outcome.aggregate.accepted
        folder.append_metrics(stage.line(number, outcome.aggregate))
        memory.save(number, guard.memory if guard else {})
        save_checkpoint(folder.checkpoint("latest"), model, Checkpoint(outcome.weights, number))
        memory.discard(number - 1)
        took, began = duration(time.monotonic() - began), time.monotonic()
        log.note(
            f"Round {number} of {total}: {len(clients)} of {config.per_round} clients, {took}."
        )

    job = Job(
        Task(model, config.task.shots, config.seed, config.algorithm),
        latest.weights,
        stage.rounds[latest.round_number :],
        after_round,
        config.aggregation,
        config.timeout.connect,
        log,
        privacy.average(),
        privacy.released(model),
        guard=guard,
    )
    server = Server(grid, job)
    server.train()
    save_checkpoint(folder.checkpoint("global"), model, Checkpoint(server.weights, total))

    log.note("Handing over the model. Each client sanitizes and evaluates it.")
    patience = Patience(config.timeout.evaluate, config.timeout.stragglers)
    replies = server.deliver(stage.rounds[-1], patience)
    if len(replies.sound) < config.min_replies:
        raise RunError(
            f"Training is done, but {len(replies.sound)} clients confirmed the model, and the run "
            f"needs {config.min_replies} (federation.min_replies). {describe(replies.failed)}"
        )
    if replies.failed:
        log.warn(f"Not every client confirmed the model. {describe(replies.failed)}")
    if config.reported:
        privacy.report(*server.disclosed(replies))
    summary = {
        "dataset": "clients",
        "engine": fastest_engine(model, config.algorithm.name),
        "parameters": model.parameters,
        "weights_sha256": model.sha256(server.weights),
        "results": [],
        "clients": [
            {
                "client": each,
                "shared": replies.sound.get(each, {}),
                "fault": replies.failed.get(each),
            }
            for each in range(config.federation.clients)
        ],
        **privacy.summary,
    }
    write_deployment_report(folder, folder.manifest(), config, summary)
    folder.finish(summary)
