"""The ServerApp of a deployment: the rounds, the hand-over of the model, and the record."""

import os
import shlex
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import httpx
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmeta.config.schema import Config
from fedmeta.core.errors import ConfigError, FedmetaError, RunError
from fedmeta.core.files import Json, write_atomically
from fedmeta.core.plugins import CUSTOM
from fedmeta.core.progress import duration
from fedmeta.deployment import runs
from fedmeta.deployment.guarded_grid import GuardedGrid
from fedmeta.deployment.kits import SERVER_KIT, revoked_in
from fedmeta.deployment.log import Log
from fedmeta.deployment.private import owner_only
from fedmeta.experiment.privacy import RunPrivacy
from fedmeta.experiment.recorder import Recorder, with_events
from fedmeta.experiment.reopening import initial_of, warn_of_other_versions
from fedmeta.experiment.schedule import make_schedule
from fedmeta.experiment.strategy import create_federation
from fedmeta.federation.defenses.bound import Bound
from fedmeta.federation.messages import Greeting
from fedmeta.federation.server.app import Server
from fedmeta.federation.server.handover import disclosed, hand_over
from fedmeta.federation.server.planned import PlannedExchange
from fedmeta.federation.server.roster import REVOKED, Door, Roster
from fedmeta.federation.server.rounds import Outcome, Patience, describe
from fedmeta.learning.choice import fastest_engine
from fedmeta.models.base import Model
from fedmeta.reports.report import write_deployment_report
from fedmeta.reports.rounds import skipped_rounds
from fedmeta.storage.folder import RunFolder

_LOCK_SECONDS = 60  # a killed server's app takes a moment to notice

app = ServerApp()


@app.main()
@owner_only()
def main(grid: Grid, context: Context) -> None:
    arguments, kit = shlex.split(str(context.run_config["overrides"])), os.environ.get(SERVER_KIT)
    if path := context.run_config["resume"]:
        folder = RunFolder(Path(str(path)))
        # With a kit, `submit` or `resume` has checked that this user invited the folder's code.
        if arguments or folder.failure.exists() or not kit:
            runs.reopen_run(folder, arguments)
    else:
        config = runs.compose_submission(arguments, None)
        if config.charged and not config.ledger.path:  # no kit is known here
            raise ConfigError("Name the federation's ledger with ledger.path=FILE.")
        folder = runs.create_run(config, arguments, Path("outputs"))
    config, log = runs.config_of(folder), Log(folder.log)
    with folder.writing(patience=_LOCK_SECONDS):
        try:
            if not folder.finished:
                _run(grid, config, folder, log)
        except httpx.HTTPError:
            raise  # the SuperLink went away. No failure is on record, so its restart resumes.
        except Exception as error:
            why = str(error) if isinstance(error, FedmetaError) else f"{error!r}."
            write_atomically(folder.failure, why.encode(errors="replace"))
            raise


def _run(grid: Grid, config: Config, folder: RunFolder, log: Log) -> None:
    folder.require_whole_manifest()
    warn_of_other_versions(folder.manifest(), log)
    config, plugins, model, root = runs.server_parts(config, log, initial_of(folder, log))
    folder.write_initial(config, model)
    folder.mark_unfinished()
    try:
        folder = with_events(folder, config)
    except ConfigError as error:  # released servers took the setting without the package
        log.warn(f"The run goes on without events. {error}")
    stage = replace(make_schedule(config)[0], model="global")
    privacy = RunPrivacy(config, folder, log)
    released, began = privacy.released(model), time.monotonic()
    recorder = Recorder(folder, [stage], config, model, log, released, repeatable=False)
    log.note(f"Run folder: {folder.path}")
    if reached := recorder.latest.round_number:
        log.note(f"Resuming after round {reached}.")

    images, door = (lambda: root) if root else None, _door(config, model, folder)

    def connect(grid: Grid, **options: Any) -> Roster:
        guarded = cast(Grid, GuardedGrid(grid))
        return Roster(guarded, config.timeout.connect, log, door=door, **options)

    federation = create_federation(
        config, plugins, model, privacy, recorder.memory, images, log, connect, seeded=False
    )
    acts_on_clients = config.has_client_half or config.defense.name == CUSTOM
    has_own_limit = config.has_robust_rule or config.noised or config.aggregation.secure
    if acts_on_clients and not has_own_limit:
        for exchange in federation.exchanges:
            exchange.rule = Bound()  # a hostile client ignores such a defence
    revoked = _plan_without(door.revoked(), federation.exchanges, config)

    def after_round(outcome: Outcome) -> None:
        nonlocal began
        recorder.record(stage, outcome)
        took, began = duration(time.monotonic() - began), time.monotonic()
        asked = sum(exchange.rounds[-1].per_round for exchange in federation.exchanges)
        log.note(
            f"Round {outcome.round_number} of {len(stage.rounds)}: "
            f"{len(outcome.aggregate.accepted)} of {asked} clients, {took}."
        )
        if outcome.round_number < stage.end:
            heed_revocations()

    def heed_revocations() -> bool:
        """Tell whether there are any new ones."""
        nonlocal revoked
        if is_changed := door.revoked() != revoked:
            log.note("A client has been revoked. The run goes on without it.")
            revoked = _plan_without(door.revoked(), federation.exchanges, config)
        return is_changed

    server = Server(federation, after_round, log, released.release if released else None)
    while True:
        left = range(recorder.latest.round_number + 1, stage.end + 1)
        try:
            weights = server.train(grid, recorder.latest.weights, left)
            break
        except RunError:
            if not heed_revocations():
                raise

    if skipped := skipped_rounds(folder.metrics()):
        log.warn(skipped)
    log.note("Handing over the model. Each client sanitizes and evaluates it.")
    patience = Patience(config.timeout.evaluate, config.timeout.stragglers)
    revoked = _plan_without(door.revoked(), federation.exchanges, config)
    # With cohorts, as many must confirm as any one needs, so that no single client can refuse.
    last = max((each.rounds[-1] for each in federation.exchanges), key=attrgetter("min_replies"))
    everyone = [client for client in range(config.federation.clients) if client not in revoked]
    roster = federation.roster(grid)
    replies = hand_over(roster, model, weights, replace(last, available=everyone), patience)
    if len(replies.sound) < last.min_replies:
        raise RunError(
            f"Training is done, but {len(replies.sound)} clients confirmed the model, and the run "
            f"needs {last.min_replies} (federation.min_replies). {describe(replies.failed)}"
        )
    if replies.failed:
        log.warn(f"Not every client confirmed the model. {describe(replies.failed)}")
    if config.reported:
        privacy.report(*disclosed(roster, replies))
    summary = {
        "dataset": "clients",
        "engine": fastest_engine(model, config.algorithm.name),
        "parameters": model.parameters,
        "weights_sha256": model.sha256(weights),
        "results": [],
        "clients": [
            {
                "client": each,
                "shared": replies.sound.get(each, {}),
                "fault": REVOKED if each in revoked else replies.failed.get(each),
            }
            for each in range(config.federation.clients)
        ],
        **privacy.summary,
    }
    write_deployment_report(folder, folder.manifest(), config, summary)
    folder.finish(summary)


def _door(config: Config, model: Model, folder: RunFolder) -> Door:
    met, kit, lock = folder.met(), os.environ.get(SERVER_KIT), threading.Lock()

    def remember(client: int, about: Json) -> None:
        with lock:  # cohorts meet their clients at once
            met[str(client)] = about
            folder.write_met(met)

    def revoked() -> set[int]:
        return revoked_in(Path(kit), config.federation.clients) if kit else set()

    return Door(Greeting(run=folder.path.name, drawings=model.drawings), revoked, remember)


def _plan_without(
    revoked: Collection[int], exchanges: Sequence[PlannedExchange], config: Config
) -> Collection[int]:
    """Plan each cohort's rounds for the clients that it has left, and return `revoked`.

    A `min_replies` that the operator chose still holds.
    """
    for cohort, exchange in enumerate(exchanges):
        members = config.members(cohort)
        left = [client for client in members if client not in revoked]
        chosen = min(config.per_round, len(left))
        needed = min(config.federation.min_replies or chosen or 1, len(members))
        exchange.rounds = [
            replace(each, available=left, per_round=chosen, min_replies=needed)
            for each in exchange.rounds
        ]
    plans = [exchange.rounds[0] for exchange in exchanges]
    if all(plan.min_replies > plan.per_round for plan in plans):
        raise RunError(
            f"Only {sum(len(plan.available) for plan in plans)} clients are not revoked, and a "
            f"round needs {plans[0].min_replies} (federation.min_replies)."
        )
    return revoked
