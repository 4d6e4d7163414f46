"""Components that fedmeta no longer has, and that stored runs may name.

Each is described here so that such a run's reports can still be drawn. None can be chosen or run.
A removed setting needs no entry here: `storage/migrations.py` moves it to `Config.removed`.
"""

from typing import Any, NamedTuple

from fedmeta.adapters.base import ADAPTERS
from fedmeta.adapters.local_only import LocalOnly
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.attacks.base import ATTACKS
from fedmeta.attacks.boosted import Boosted
from fedmeta.config.schema import Config
from fedmeta.core.components import Registry
from fedmeta.federation.defenses.base import DEFENSES
from fedmeta.federation.defenses.mean import SanitizeLocally


@ADAPTERS.keep_removed
class _AttentionDistil(Sanitizer):
    name = "attention_distil"
    about = "trained a fresh network on the client's labels and the shared model's attention"


@ADAPTERS.keep_removed
class _AttentionAlone(LocalOnly):
    name = "attention_alone"
    about = "was `attention_distil` with no teacher and the same compute"


@DEFENSES.keep_removed
class _DistilLocally(SanitizeLocally):
    name = adapter = _AttentionDistil.name


@ATTACKS.keep_removed
class _Adaptive(Boosted):
    name = "adaptive"
    about = "boosted a backdoor that it had also trained through `attention_distil`"


class Choice(NamedTuple):
    key: str
    name: str
    registry: Registry[Any]


def removed_choices(config: Config) -> list[Choice]:
    chosen = [
        Choice("attack", config.attack.name, ATTACKS),
        Choice("defense", config.defense.name, DEFENSES),
        Choice("algorithm.adapter", config.algorithm.adapter, ADAPTERS),
        *(Choice("eval.adapters", name, ADAPTERS) for name in config.eval.adapters),
    ]
    return [each for each in chosen if each.name in each.registry.removed]
