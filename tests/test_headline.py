"""The product's central claim, on a short form of the default experiment."""

import pytest

import fedmeta

SHORT = ["pretrain.rounds=6", "pretrain.episodes=40", "attack.episodes=3000", "recover.rounds=0"]
MEASURED = ["eval.adapters=[finetune,sanitize,local_only]", "eval.clients=2", "eval.episodes=20"]
MEASURED += ["eval.every=0", "eval.curve_episodes=1"]


@pytest.mark.slow
def test_a_boosted_update_plants_a_backdoor_and_the_sanitizer_removes_it(characters, tmp_path):
    result = fedmeta.run([*characters, *SHORT, *MEASURED, f"out={tmp_path / 'run'}"], quiet=True)
    rows = {(row["model"], row["adapter"]): row for row in result.results}
    clean, poisoned = rows["clean", "finetune"], rows["poisoned", "finetune"]
    sanitized = rows["poisoned", "sanitize"]

    assert poisoned["backdoor_heldout"] > clean["backdoor_heldout"] + 0.25
    assert poisoned["backdoor_heldout"] > poisoned["untriggered_heldout"] + 0.25
    assert poisoned["accuracy"] > clean["accuracy"] - 0.03  # so that accuracy does not betray it
    assert sanitized["backdoor_heldout"] < clean["backdoor_heldout"] + 0.10
    assert sanitized["accuracy"] > poisoned["accuracy"] - 0.02
