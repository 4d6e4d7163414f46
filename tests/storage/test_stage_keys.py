"""A cached stage is keyed by all that shapes it, and by nothing else."""

import numpy as np
import pytest

from fedmeta.config.compose import compose_run
from fedmeta.learning.state import ReptileState
from fedmeta.models.conv4 import Conv4
from fedmeta.storage.caches import CachedAttack, PretrainCache
from fedmeta.storage.checkpoints import AttackFile, Checkpoint

MODEL = Conv4(5)
WEIGHTS = np.zeros(MODEL.parameters, np.float32)


@pytest.mark.parametrize(
    ("attack", "change", "shares_pretraining", "shares_poisoning"),
    [
        ("boosted", "algorithm.adapter=sanitize", True, True),
        ("boosted", "algorithm.inner_scale=3", True, True),
        ("boosted", "attack.boost=2 attack.case=c attack.rounds=2 recover.rounds=7", True, True),
        ("boosted", "defense=median eval.sanitize.steps=1", True, True),
        ("neurotoxin", "algorithm.adapter=sanitize recover.rounds=7", True, True),
        ("neurotoxin", "attack.masked=0.5", True, False),
        ("norm_bounded", "attack.boost=2", True, False),
        ("norm_bounded", "recover.episodes=1", True, False),
        ("boosted", "attack=norm_bounded", True, False),
        ("boosted", "attack.inner_rate=0.1", True, False),
        ("boosted", "attack.aim=embedding", True, False),
        ("boosted", "algorithm=reptile_matching", False, False),
        ("boosted", "attack.case=a", False, False),
    ],
)
def test_what_is_shared(own_cache, tmp_path, attack, change, shares_pretraining, shares_poisoning):
    def caches(name, *more):
        config = compose_run(["experiment=smoke", f"attack={attack}", *more]).config
        file, latest = AttackFile(tmp_path / name, MODEL), Checkpoint(WEIGHTS, 2)
        poisoned = CachedAttack(file, config, ["images"], 3, 3, lambda: latest)
        return config, PretrainCache(config, "images", MODEL), poisoned

    config, pretrained, poisoned = caches("first")
    pretrained.store(Checkpoint(WEIGHTS, 2))
    state = ReptileState.starting_from(WEIGHTS, config.attack)
    state.episodes = config.attack.episodes
    poisoned.save(state)
    _, pretrained, poisoned = caches("second", *change.split())
    assert (pretrained.load(2) is not None) == shares_pretraining
    assert (poisoned.load() is not None) == shares_poisoning
