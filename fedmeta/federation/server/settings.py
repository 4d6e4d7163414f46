"""The server's settings: `aggregation`, `defense`, `dp` and `reporting`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from fedmeta.core.plugins import ComponentConfig
from fedmeta.core.settings import positive, setting

MOST_EXAMPLES = 10**9
LEAST_NOISE = 0.1  # below it epsilon is in the hundreds for one round, and slow to compute

_MECHANISMS = ("laplace", "geometric", "staircase", "gaussian")
_MOST_BINS = 100


@dataclass
class AggregationConfig:
    name: str = setting("plain", "Whether SecAgg+ hides the updates.", choices=("plain", "secure"))
    max_examples: int | None = setting(None, "Caps a client's example count.", (1, MOST_EXAMPLES))
    max_norm: float | None = setting(None, "Longer updates are screened out.", positive(10**9))
    rate: float = setting(1.0, "η, what the server multiplies the aggregate by.", positive(100))
    momentum: float = setting(0.0, "The share of its last step that the server repeats.", (0, 0.99))
    range: float = setting(1000.0, "Under SecAgg+, bounds an update's values.", positive(10**9))
    shares: int = setting(15, "Under SecAgg+, the clients that share a secret. Odd.", (3, 99))

    @property
    def secure(self) -> bool:
        return self.name == "secure"


@dataclass
class DefenseSettings(ComponentConfig):
    name: str = "none"
    pretrain: bool = setting(False, "Whether the rule guards pre-training too.")
    root_classes: int = setting(20, "The classes that a simulated server holds.", (2, 10_000))
    root: str | None = setting(None, "A deployed server's images, in class folders.", path=True)
    # Of a user's class, once a run has built it. So reading a run folder needs none of its code.
    traits: dict[str, Any] = field(default_factory=dict)


@dataclass
class DPConfig:
    """Client-level differential privacy in training."""

    name: str = setting("none", "How training is noised.", choices=("none", "gaussian", "seeded"))
    epsilon: float = setting(8.0, "ε of all rounds together.", (0.01, 1000))
    delta: float = setting(1e-5, "δ of all rounds together.", (1e-10, 0.1))
    clip: float = setting(1.0, "C, the L2 norm that updates are clipped to.", (1e-9, 10**9))
    noise_multiplier: float | None = setting(None, "z, in the place of `dp.epsilon`.", (0, 10**6))

    @property
    def secret(self) -> bool:
        """Whether sampling and noise come from the operating system, and so protect people."""
        return self.name == "gaussian"

    @property
    def seeded(self) -> bool:
        return self.name == "seeded"

    def problems(self) -> Iterator[str]:
        noise = self.noise_multiplier
        if noise is not None and noise < LEAST_NOISE and (noise or self.secret):
            yield (
                f"dp.noise_multiplier={noise:g} must be {LEAST_NOISE} or more. To clip with no "
                "noise, set dp=seeded dp.noise_multiplier=0."
            )


@dataclass
class ReportingConfig:
    """The `public` folder. All of these are public, so none may be fitted to the clients."""

    name: str = setting("none", "Whether to write `public/`.", choices=("none", "private"))
    epsilon: float = setting(1.0, "ε of all statistics and models together.", (1e-6, 10**6))
    delta: float = setting(1e-6, "δ, which only the Gaussian mechanism spends.", (1e-12, 0.1))
    mechanism: str = setting("laplace", "What adds the noise.", choices=_MECHANISMS)
    accuracy_edges: list[float] = setting(
        [0.0, 0.6, 0.8, 0.9, 1.0], "The histogram's bins.", (0, 1)
    )
    norm_bound: float = setting(5.0, "A longer mean norm counts as this.", (1e-9, 10**9))
    # Stored runs that lack this key released no models.
    models: bool = setting(False, "Adds the private models. `reporting=private` sets it.")
    size_bound: float = setting(5000.0, "Caps a client's images, in the regression.", (1, 10**9))
    episodes: int = setting(4, "The episodes behind a simulated client's accuracy.", (1, 1000))
    fidelity: float = setting(0.9, "The transparency report's δ-fidelity.", (0, 1))
    sites: list[str] | None = setting(None, "Site names, dealt to clients in turn.", repeats=True)

    def problems(self) -> Iterator[str]:
        edges = self.accuracy_edges
        rising = all(low < high for low, high in pairwise(edges))
        if not (rising and edges[0] == 0 and edges[-1] == 1 and len(edges) <= _MOST_BINS + 1):
            yield f"reporting.accuracy_edges must rise from 0 to 1, in at most {_MOST_BINS} bins."
        if not all(site.strip() for site in self.sites or []):
            yield "reporting.sites has an empty name."
