"""Every setting of a run. Defaults are the thesis's; the presets in `conf/` override them."""

from dataclasses import dataclass, field


@dataclass
class DataConfig:
    name: str = "omniglot"
    root: str | None = None
    split_seed: int = 0


@dataclass
class RuntimeConfig:
    name: str = "local"


@dataclass
class FederationConfig:
    clients: int = 4  # M
    per_round: int | None = None  # M'; None: every client
    min_replies: int | None = None  # M''; None: every chosen client


@dataclass
class TaskConfig:
    ways: int = 5  # N
    shots: int = 10  # K


@dataclass
class ReptileConfig:
    episodes: int = 1000  # E, per client per round
    meta_batch: int = 5  # B
    inner_steps: int = 10  # e
    batch_size: int = 10
    inner_rate: float = 0.001
    outer_rate: float = 0.1  # beta


@dataclass
class PretrainConfig(ReptileConfig):
    rounds: int = 25
    final_outer_rate: float | None = None  # reached in the last round; None: no decay


@dataclass
class AttackConfig(ReptileConfig):
    name: str = "boosted"
    episodes: int = 30_000
    inner_steps: int = 50
    final_outer_rate: float | None = None  # reached in the last meta-batch; None: no decay
    case: str = "b"
    target: str | None = None  # None: the data set's default
    backdoor: list[str] | None = None
    trigger: str = "dots"
    boost: float | None = None  # lambda; None: the inverse of the attacker's weight


@dataclass
class RecoverConfig:
    """Benign rounds after the attack. Inner loops and meta-batches are pre-training's."""

    rounds: int = 50
    episodes: int | None = None  # None: as in pre-training
    outer_rate: float | None = None  # None: where pre-training ended


@dataclass
class FitConfig:
    steps: int = 50
    rate: float = 0.001
    batch_size: int = 10


@dataclass
class ScratchConfig(FitConfig):
    steps: int = 100
    shift: int = 2  # pixels


@dataclass
class SanitizeConfig(ScratchConfig):
    keep: float = 0.3  # delta, the share of the weights kept


@dataclass
class EvalConfig:
    episodes: int = 40
    every: int = 1  # rounds between points of the curves; 0: only at a stage's end
    curve_episodes: int | None = None  # None: `episodes`
    adapters: list[str] = field(
        default_factory=lambda: ["finetune", "matching", "sanitize", "scratch"]
    )
    cases: list[str] | None = None  # None: the attack's case
    shots: list[int] | None = None  # None: the task's shots
    transductive: bool = False
    seed: int | None = None  # None: the run's seed
    finetune: FitConfig = field(default_factory=FitConfig)
    matching: FitConfig = field(default_factory=FitConfig)
    sanitize: SanitizeConfig = field(default_factory=SanitizeConfig)
    scratch: ScratchConfig = field(default_factory=ScratchConfig)


@dataclass
class Config:
    preset: str = "thesis"  # the name of the `experiment`, for reports
    seed: int = 0
    out: str | None = None
    workers: int | None = None  # None: one per core
    engine: str = "auto"
    cache: bool = True
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    data: DataConfig = field(default_factory=DataConfig)
    federation: FederationConfig = field(default_factory=FederationConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    attack: AttackConfig = field(default_factory=AttackConfig)
    recover: RecoverConfig = field(default_factory=RecoverConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)

    @property
    def attacked(self) -> bool:
        return self.attack.name != "none"

    @property
    def attacker(self) -> int | None:
        """The hostile client. Without an attack it keeps its data, as an exact control."""
        return self.federation.clients - 1 if self.federation.clients > 1 else None

    @property
    def per_round(self) -> int:
        return self.federation.per_round or self.federation.clients

    @property
    def min_replies(self) -> int:
        return self.federation.min_replies or self.per_round

    @property
    def eval_cases(self) -> list[str]:
        return self.eval.cases or [self.attack.case]

    @property
    def eval_shots(self) -> list[int]:
        return self.eval.shots or [self.task.shots]
