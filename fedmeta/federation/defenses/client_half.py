"""Calling a defence on a client, ours or a user's, and checking what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.lazy import Tensor, torch
from fedmeta.core.plugins import Plugin, blaming
from fedmeta.federation.defenses.base import ClientRound, Defense, has_client_half, overrides
from fedmeta.learning.algorithms.base import Penalty
from fedmeta.learning.engine import Engine

if TYPE_CHECKING:
    from fedmeta.learning.network import Network


@dataclass(frozen=True)
class ClientHalf:
    """A round's defence, as the server has asked a client to apply it."""

    defense: Defense = field(default_factory=Defense)
    plugin: Plugin | None = None
    round_number: int = 0
    received: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    seeded: bool = False  # whether its generator follows the task's seed, which a real server knows

    def update(
        self,
        train: Callable[[Penalty | None], Floats],
        engine: Engine,
        weights: Floats,
        rng: Callable[[], Rng],
    ) -> Floats:
        """Return the change that `train` makes to `weights`. `rng` makes the seeded generator."""
        if not has_client_half(kind := type(self.defense)):
            return train(None)
        tensors = engine.model.contiguous(weights)
        current = ClientRound(
            weights=np.broadcast_to(weights, weights.shape),  # a read-only view
            round_number=self.round_number,
            rng=rng() if self.seeded else np.random.default_rng(),
            parameters={n: torch.tensor(each, device=engine.device) for n, each in tensors.items()},
            received=self.received,
            _tensors=engine.model.tensors,
        )

        def penalty(network: "Network") -> Tensor:
            with blaming(self.plugin):
                term = self.defense.client_penalty(network, current)
                if not isinstance(term, torch.Tensor) or term.ndim:
                    raise TypeError("`client_penalty` must return a tensor with no axes")
            return term

        change = train(penalty if overrides(kind, "client_penalty") else None)
        with blaming(self.plugin):
            sent = np.asarray(self.defense.client_postprocess(change, current), np.float32)
            if sent.shape != weights.shape:
                raise TypeError(
                    f"`client_postprocess` must return shape {weights.shape}, not {sent.shape}"
                )
        return sent
