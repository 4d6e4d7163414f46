"""A client's round in a user's own Flower app, on the user's own module."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedmeta.core.arrays import Rng
from fedmeta.core.errors import ConfigError, DataError
from fedmeta.core.lazy import Tensor, functional, torch
from fedmeta.core.plugins import CUSTOM
from fedmeta.core.randomness import stream
from fedmeta.core.settings import value_problems
from fedmeta.core.workers import Workers
from fedmeta.data.augmentation import Drawings, Photographs
from fedmeta.data.episodes import CleanEpisodes, Sampler, mini_batches
from fedmeta.data.split import ClientData
from fedmeta.federation.clients.benign import BenignClient
from fedmeta.federation.defenses.base import Defense
from fedmeta.federation.defenses.client_half import ClientHalf
from fedmeta.federation.limits import ROUND, RequestReader
from fedmeta.federation.messages import DEFENSE, EXAMPLES, FROZEN, read_defense
from fedmeta.learning.algorithms.base import Algorithm, LocalTraining
from fedmeta.learning.algorithms.reptile import Reptile
from fedmeta.learning.algorithms.reptile_matching import ReptileMatching
from fedmeta.learning.choice import create_engine
from fedmeta.learning.state import Learner, ReptileConfig
from fedmeta.models.base import Model

if TYPE_CHECKING:
    from torch import nn

    from fedmeta.learning.network import Network

_LOSSES = ("matching", "cross_entropy")


def client_update(
    message: Message,
    module: "nn.Module",
    classes: Iterable[Any] | Mapping[Any, Any],
    *,
    loss: str = "matching",
    episodes: int = 1,
    inner_steps: int = 5,
    batch_size: int = 40,
    inner_rate: float = 0.003,
    outer_rate: float = 1.0,
    shots: int = 5,
    drawings: bool | None = None,
    seed: int | None = None,
    defense: Defense | None = None,
) -> Message:
    """Load a message's weights into `module`, train it by Reptile, and return the reply.

    Args:
        message: A `train` message whose arrays are the module's state dict.
        module: It takes floats from 0 to 1, of shape (count, channels, size, size).
        classes: The client's images: a list or a dict with such a tensor for each class.
        loss: "matching" trains the module as an embedding, on augmented images. With
            "cross_entropy" its outputs are the logits of an episode's classes.
        episodes: The episodes in the round. Each takes `inner_steps` of Adam's steps at
            `inner_rate`, on `batch_size` images, and moves the weights `outer_rate` of the way.
        shots: The images of each class in an episode, under "cross_entropy".
        drawings: Whether the images are light strokes on black. None: judged from them.
        seed: Makes the round repeatable. Give each client its own.
        defense: Your own, whose client's half is applied. By default, the built-in one that the
            message names, if any.

    Raises:
        FedmetaError: A setting, the images or the message cannot be used.
    """
    from fedmeta.learning.handed import as_classes, give_back, model_for

    settings = ReptileConfig(episodes, 1, inner_steps, batch_size, inner_rate, outer_rate)
    problems = value_problems(settings)
    if shots < 1:
        problems.append("shots must be 1 or more.")
    if loss not in _LOSSES:
        problems.append(f"loss must be one of: {', '.join(_LOSSES)}.")
    if problems:
        raise ConfigError("\n".join(problems))
    own = as_classes(classes)
    records = message.content.array_records
    key = next(iter(records)) if len(records) == 1 else "arrays"
    try:
        module.load_state_dict(records[key].to_torch_state_dict())
    except (KeyError, RuntimeError) as error:
        raise ConfigError(
            f"The message's arrays are not this module's state dict: {error}"
        ) from error
    asked = ChainMap(*message.content.config_records.values())
    number = found if isinstance(found := asked.get(ROUND), int) and found >= 0 else 0
    seed = int(np.random.default_rng().integers(2**62)) if seed is None else seed

    model = model_for(module, own, drawings)
    data, rng = ClientData(own, [], [], rotations=4 if model.drawings else 1), stream(seed, number)
    scale = (Drawings if model.drawings else Photographs).matching_scale
    trainer: Algorithm = ReptileMatching(inner_scale=scale) if loss == "matching" else _OnLogits()
    device = str(next(module.parameters()).device)
    engine = create_engine("reference", model, device, threads=torch.get_num_threads())
    with Workers(1) as workers:
        client = BenignClient(
            index=0,
            data=data,
            shots=shots,
            seed=seed,
            engine=engine,
            workers=workers,
            trainer=trainer,
            defense=replace(_client_half(message, defense, number), seeded=True),
        )
        weights = model.start(rng)
        weights += client.train(weights, settings, number)
    give_back(module, model, weights, own, rng)
    content = RecordDict({key: ArrayRecord(module.state_dict())})
    content["metrics"] = MetricRecord({EXAMPLES: data.examples})
    content[FROZEN] = ConfigRecord({FROZEN: _frozen_names(module, records[key])})
    return Message(content, reply_to=message)


def _client_half(message: Message, own: Defense | None, round_number: int) -> ClientHalf:
    named = message.content.config_records.get(DEFENSE)
    if own or not named:
        return ClientHalf(own or Defense(), round_number=round_number)
    if named.get("defense.name") == CUSTOM:
        raise ConfigError("The strategy's defence has a client's half. Pass it as defense= here.")
    return read_defense(RequestReader(named, {}, lambda kind: None), round_number)


def _frozen_names(module: "nn.Module", sent: ArrayRecord) -> list[str]:
    """Name the tensors that take no gradient, but for the statistics that this round measured."""
    before = sent.to_torch_state_dict()
    return [
        name
        for name, tensor in module.state_dict(keep_vars=True).items()
        if not tensor.requires_grad and tensor.cpu().equal(before[name].to(tensor.dtype))
    ]


class _OnLogits(Reptile):
    """Reptile on a module that has its own head, so that its features are the logits."""

    def episode_sampler(
        self, data: ClientData, model: Model, shots: int, batch_size: int
    ) -> Sampler:
        if (classes := data.rotations * len(data.classes)) < model.features:
            raise DataError(
                f"The module has {model.features} outputs, and the client only {classes} classes."
            )
        return CleanEpisodes(data.classes, model.features, shots, data.rotations)

    def inner_loop(self, local: LocalTraining, learner: Learner, rng: Rng) -> Iterator[None]:
        settings, support = local.settings, local.sample(rng)
        size = min(settings.batch_size, len(support.labels))
        rows = mini_batches(rng, len(support.labels), settings.inner_steps, size)
        yield from local.fit(learner, support.batches(rows), _cross_entropy)


def _cross_entropy(network: "Network", images: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(network.embed(images), labels)
