"""The sanitizer for a caller's own module, with no run around it."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from fedmeta.adapters.prepared import Preparation, secret_seed
from fedmeta.api.classifier import sanitizer_with
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.randomness import stream
from fedmeta.learning.choice import create_engine
from fedmeta.learning.handed import as_classes, give_back, model_for
from fedmeta.learning.network import Network
from fedmeta.models.embeddings import refuse_hooked_weights
from fedmeta.models.norms import batch_norms, has_learnt_statistics

Module = TypeVar("Module", bound=nn.Module)


def sanitized(
    module: Module,
    given: Iterable[Any] | Mapping[Any, Any],
    steps: int | None,
    drawings: bool | None,
) -> Module:
    """See `fedmeta.sanitize`."""
    if not isinstance(module, nn.Module) or next(module.parameters(), None) is None:
        raise ConfigError("The model must be a torch.nn.Module that has parameters.")
    sanitizer, classes = sanitizer_with(steps), as_classes(given)
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise ConfigError("A TorchScript module's layers cannot be drawn anew. Pass the original.")
    refuse_hooked_weights(module, type(module).__name__)
    try:
        result = copy.deepcopy(module).eval()
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"The module cannot be copied: {error}") from error
    embedding = result.embedding if isinstance(result, Network) else result
    model = model_for(_as_teacher(embedding), classes, drawings)
    seed, device = secret_seed(classes), str(next(module.parameters()).device)
    # Nothing runs beside it, so it may have all of the caller's threads.
    engine = create_engine("reference", model, device, threads=torch.get_num_threads())
    rng = stream(seed)
    prepared = Preparation(sanitizer, model.start(rng), classes, seed, ["prepare"]).run(engine, {})
    student = sanitizer.start(model, prepared).weights
    if not np.isfinite(student).all():
        raise RunError("The module cannot be sanitized: its features overflow.")
    give_back(embedding, model.blank, student, classes, rng)
    if isinstance(result, Network):
        for parameter in result.head.parameters():  # it was trained with the backdoor too
            nn.init.zeros_(parameter)
    return result


def _as_teacher(embedding: nn.Module) -> nn.Module:
    """Return a copy that answers as in use: by its running statistics, where it has learnt any."""
    teacher = copy.deepcopy(embedding).train()
    if not any(each.requires_grad for each in teacher.parameters()):
        teacher.requires_grad_()
    for norm in batch_norms(teacher).values():
        norm.train(not has_learnt_statistics(norm))
    return teacher
