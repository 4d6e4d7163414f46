"""Setting up a run's server defence: its rule, its memory, and the server's own data."""

from collections.abc import Callable
from functools import cache

from fedmeta.arrays import Floats
from fedmeta.clients.benign import BenignClient
from fedmeta.config.schema import Config, ReptileConfig
from fedmeta.data.split import ClientData, Split
from fedmeta.experiment.parts import OwnParts
from fedmeta.learning.engines.base import create_engine, fastest_engine
from fedmeta.learning.models.base import Model
from fedmeta.learning.trainers import create_trainer
from fedmeta.plugins import label
from fedmeta.randomness import stream
from fedmeta.server.aggregators import create_defense
from fedmeta.server.aggregators.base import Defense
from fedmeta.server.guard import Guard
from fedmeta.workers import Workers, available_cores


def create_guard(
    config: Config, own: OwnParts, model: Model, root: Callable[[], ClientData], seed: int | None
) -> Guard | None:
    """Raises `ConfigError` if the rule is undefined for any round that the run may have."""
    if not config.defense.on_server:
        return None
    name = (
        "reference"
        if config.engine == "reference"
        else fastest_engine(model, config.algorithm.name)
    )
    engine, data = cache(lambda: create_engine(name, model)), cache(root)

    def server_update(weights: Floats, settings: ReptileConfig, round_number: int) -> Floats:
        with Workers(min(available_cores(), settings.meta_batch)) as workers:
            return BenignClient(
                index=config.federation.clients,  # no client's
                data=data(),
                shots=config.task.shots,
                seed=config.seed,
                engine=engine(),
                workers=workers,
                trainer=create_trainer(config.algorithm, own.algorithm),
            ).train(weights, settings, round_number)

    guard = Guard(
        rule=own.defense.build(Defense) if own.defense else create_defense(config.defense),
        name=label(config.defense.name, config.defense),
        own=own.defense,
        seed=seed,
        server_update=server_update,
    )
    for size in sorted({min(config.min_replies, config.smallest_round), config.per_round}):
        guard.check(size)
    return guard


def sampled_root(config: Config, split: Split) -> ClientData:
    """A simulated server's data: some of the classes that honest clients train on."""
    rng = stream(config.data.split_seed, "root")
    wanted = max(config.defense.root_classes, config.task.ways)
    donors = [split.clients[each] for each in rng.permutation(split.benign)[:wanted]]
    # Clients may share a class, and an episode must not hold it twice.
    distinct = {
        data.labels[each] if len(data.labels) else (donor, each): (data, each)
        for donor, data in enumerate(donors)
        for each in range(len(data.own))
    }
    places = list(distinct.values())
    chosen = [places[each] for each in rng.permutation(len(places))[:wanted]]
    labels = [data.labels[each] for data, each in chosen if len(data.labels)]
    return ClientData([data.own[each] for data, each in chosen], [], [], labels, split.rotations)
