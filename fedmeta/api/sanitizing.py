"""The sanitizer for a caller's own module, with no run around it."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from fedmeta.adapters.base import mean_logits
from fedmeta.adapters.local import Local
from fedmeta.adapters.prepared import secret_seed
from fedmeta.api.cost import Check, Cost, hold_out, tell
from fedmeta.api.recipe import refuse_a_start_for, sanitizer_with, to_learn_from
from fedmeta.core.arrays import Indices
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress
from fedmeta.core.randomness import seed_from, stream
from fedmeta.data.episodes import to_floats
from fedmeta.data.tensors import as_tensor
from fedmeta.learning.building import weights_of
from fedmeta.learning.choice import create_engine
from fedmeta.learning.handed import (
    as_classes,
    give_back,
    keep_statistics,
    model_for,
)
from fedmeta.learning.network import Network
from fedmeta.models.custom.fitting import fitted
from fedmeta.models.embeddings import refuse_hooked_weights
from fedmeta.models.norms import batch_norms, has_learnt_statistics

Module = TypeVar("Module", bound=nn.Module)

_IMAGES_AT_ONCE = 64


def sanitized(
    module: Module,
    given: Iterable[Any] | Mapping[Any, Any],
    steps: int | None,
    drawings: bool | None,
    start: Module | None,
    progress: Progress,
) -> Module:
    """See `fedmeta.sanitize`."""
    if start is module is not None:
        raise ConfigError("start is the module itself, so any backdoor would stay.")
    result, classes = _copied(module, "model"), as_classes(given)
    model = shared = model_for(_as_in_use(_embedding(result)), classes, drawings)
    if start is not None:
        refuse_a_start_for(shared)
        result = _copied(start, "start")
        model = model_for(_as_in_use(_embedding(result)), classes, drawings)
        if model.features != shared.features:
            raise ConfigError(
                f"start gives {model.features} features, and the model gives {shared.features}. "
                "The student must give as many as the model."
            )
    sanitizer = sanitizer_with(steps, start is not None, model.has_backbone)
    kept, check = hold_out(classes, model.drawings)
    rng, device = stream(secret_seed(classes), "prepare"), str(next(result.parameters()).device)
    # Nothing runs beside it, so it may have all of the caller's threads.
    engine = create_engine("reference", model, device, threads=torch.get_num_threads())
    teacher = engine.network(shared.start(rng), shared).eval()
    local = Local(engine, to_learn_from(kept, model.drawings), rng)
    with engine.running(seed_from(rng)):
        student = sanitizer.prepare(teacher, local)
    trained = model.blank if start is None else model
    if not np.isfinite(weights := weights_of(trained, student)).all():
        raise RunError("The module cannot be sanitized: its features overflow.")
    keep_statistics(embedding := _embedding(result))
    give_back(embedding, trained, weights, kept, rng)
    if isinstance(result, Network):
        for parameter in result.head.parameters():  # it was trained with the backdoor too
            nn.init.zeros_(parameter)
    with engine.running(seed_from(rng)):
        answers = [_answers(each, check) for each in (teacher.embedding, embedding) if check]
    tell(Cost.of(check, *answers) if check else None, progress)
    return result


def _copied(module: Module, role: str) -> Module:
    if not isinstance(module, nn.Module) or next(module.parameters(), None) is None:
        raise ConfigError(f"The {role} must be a torch.nn.Module that has parameters.")
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise ConfigError("A TorchScript module's layers cannot be drawn anew. Pass the original.")
    refuse_hooked_weights(module, type(module).__name__)
    try:
        return copy.deepcopy(module).eval()
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"The module cannot be copied: {error}") from error


def _embedding(module: nn.Module) -> nn.Module:
    return module.embedding if isinstance(module, Network) else module


def _as_in_use(embedding: nn.Module) -> nn.Module:
    """Return a copy that can train, and answers by its running statistics where it has any."""
    twin = copy.deepcopy(embedding).train()
    if not any(each.requires_grad for each in twin.parameters()):
        twin.requires_grad_()
    for norm in batch_norms(twin).values():
        norm.train(not has_learnt_statistics(norm))
    return twin


@torch.no_grad()
def _answers(embedding: nn.Module, check: Check) -> Indices:
    """Label the check's queries by the nearest class mean."""
    images = as_tensor(np.concatenate([check.known.images, to_floats(check.asked)]))
    # Every batch has a share of each class, since a teacher may normalise by its batch.
    batches, like = math.ceil(len(images) / _IMAGES_AT_ONCE), next(embedding.parameters())
    rows = [torch.arange(first, len(images), batches) for first in range(batches)]
    embedding = fitted(copy.deepcopy(embedding), images[:2].to(like))
    parts = [embedding(images[each].to(like)).flatten(1).float().cpu() for each in rows]
    features, labels = torch.cat(parts)[torch.cat(rows).argsort()], torch.tensor(check.known.labels)
    return mean_logits(features[len(labels) :], features[: len(labels)], labels).argmax(1).numpy()
