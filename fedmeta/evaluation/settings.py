"""The `eval` settings that all adapters share."""

from dataclasses import dataclass, field
from typing import Any

from fedmeta.adapters.base import ADAPTERS, kind_of
from fedmeta.attacks.settings import CASES
from fedmeta.core.plugins import CUSTOM, is_target, label_of
from fedmeta.core.settings import SEEDS, positive, setting
from fedmeta.data.comparison_views import MOST_VIEWS
from fedmeta.data.settings import BENIGN_DRAWINGS, SHOTS

QUERIES = 10
STAGE_MODELS = ("clean", "poisoned", "recovered")
MEASURES: tuple[str, ...] = ("accuracy", "main_accuracy", "backdoor_train", "backdoor_heldout")
MEASURES += ("untriggered_train", "untriggered_heldout")
# Only a vote's rows have these.
CERTIFIED, MAIN_CERTIFIED, BOUND = "certified_accuracy", "certified_main_accuracy", "backdoor_bound"
_EPISODES, _STEPS = (1, 100_000), (1, 10_000)


@dataclass
class TraceConfig:
    """The poisoned model, measured on each client as it adapts."""

    episodes: int = setting(0, "A trace's episodes for each client. 0: no traces.", (0, 10_000))
    points: int = setting(10, "A trace's points after step 0.", (1, 100))
    rates: list[float] = setting([0.001, 0.01, 0.05], "The traced fine-tuning rates.", positive(10))
    finetune_steps: int = setting(500, "The traced steps of `finetune`.", _STEPS)
    matching_steps: int = setting(50, "The traced steps of the matching adapters.", _STEPS)


@dataclass
class EvalSettings:
    episodes: int = setting(40, "The episodes behind each figure of the table.", _EPISODES)
    every: int = setting(
        1,
        "The rounds between the curves' points. With 0, only a stage's end has one.",
        (0, 100_000),
    )
    curve_episodes: int | None = setting(
        None, "The episodes behind each point. Default: `eval.episodes`.", _EPISODES
    )
    adapters: list[str] = setting(
        ["finetune", "matching", "sanitize", "scratch"],
        "The adapters to measure.",
        choices=ADAPTERS,
        also=is_target,
    )
    measures: list[str] | None = setting(
        None, "Your own measures, which join the table.", choices=[CUSTOM], also=is_target
    )
    # Of users' adapters and measures, by their classes' names.
    args: dict[str, Any] = field(default_factory=dict)
    sha256: dict[str, str] = field(default_factory=dict)
    controls: dict[str, bool] = field(default_factory=dict)  # those that say they are controls
    models: list[str] | None = setting(None, "The models to measure.", choices=STAGE_MODELS)
    cases: list[str] | None = setting(
        None, "The cases to measure, if not the attack's.", choices=CASES
    )
    shots: list[int] | None = setting(None, "The shots to measure, if not the task's.", SHOTS)
    ways: int | None = setting(None, "The ways to measure, if not the task's.", (2, 100))
    queries: int = setting(QUERIES, "The most queries of each class in an episode.", (1, 100))
    views: int = setting(1, "The views of an episode whose logits are averaged.", (1, MOST_VIEWS))
    tolerate: int = setting(1, "The hostile clients that the vote is to withstand.", (0, 49))
    transductive: bool = setting(False, "Lets normalisation see the queries.")
    seed: int | None = setting(None, "Decides the episodes. Default: `seed`.", SEEDS)
    clients: int | None = setting(None, "The benign clients that take turns.", (1, 100_000))
    own_characters: int | None = setting(
        None, "The classes that a client prepares a model on. Default: all.", (1, 100_000)
    )
    contaminated: int = setting(
        0, "How many of a client's images of a target are triggered ones.", (0, BENIGN_DRAWINGS)
    )
    traces: TraceConfig = field(default_factory=TraceConfig)

    @property
    def own_measures(self) -> list[str]:
        """What the rows call the user's measures."""
        return list(map(label_of, self.measures or []))

    def is_control(self, adapter: str) -> bool:
        return kind_of(adapter).is_control or adapter in self.controls

    def series_name(self, model: str, adapter: str, shots: int, kind: str) -> str:
        """Name a series of episodes. A control is measured once for all models."""
        return f"{'any' if self.is_control(adapter) else model}/{adapter}/{shots}/{kind}"
