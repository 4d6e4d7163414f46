import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import fedmeta
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation
from fedmeta.federation.clients.poisoning import HostileTurn
from fedmeta.models.conv4 import Conv4
from fedmeta.storage.folder import RunFolder
from tests.drawings import PATCH

pytestmark = pytest.mark.usefixtures("no_report")


def weights_of(result, name):
    return Conv4(5).flatten(load_file(result.folder / "checkpoints" / f"{name}.safetensors"))


@pytest.mark.slow
def test_attackers_are_chosen_only_in_their_rounds_and_pretraining_is_the_same(run, finished):
    result = run("attack.attackers=2", "attack.rounds=2", "attack.gap=1")
    rounds = [(line["stage"], line["clients"]) for line in RunFolder(result.folder).metrics()]
    attack = ("attack", [0, 1, 2, 3])
    assert rounds[2:] == [attack, ("between", [0, 1]), attack, ("recover", [0, 1])]
    assert np.array_equal(weights_of(result, "clean"), weights_of(finished, "clean"))


def test_several_attackers_replace_the_model_with_the_mean_of_theirs(run, monkeypatch):
    def poisoned(turn):
        return np.full_like(turn.weights, turn.client.index / 100)

    monkeypatch.setattr(HostileTurn, "poisoned", poisoned)
    result = run("attack.attackers=2", "recover.outer_rate=1e-12", "recover.rounds=0")
    change = weights_of(result, "poisoned") - weights_of(result, "clean")
    np.testing.assert_allclose(change, (4550 * 0.02 + 4500 * 0.03) / 9050, atol=1e-6)


@pytest.mark.slow
def test_each_setting_of_an_attack_gives_a_model_of_its_own(run, finished):
    others = ["attack.inflate=3", "attack.target=[Glyphs09/character01,Glyphs10/character01]"]
    hashes = {finished.weights_sha256, *(run(each).weights_sha256 for each in others)}
    assert len(hashes) == 3


@pytest.mark.slow
def test_repeated_attacks_inflate_the_filters_once(run):
    result = run("attack.inflate=10", "attack.rounds=2", "recover.rounds=0")
    clean, poisoned = (weights_of(result, name)[:576] for name in ("clean", "poisoned"))
    assert poisoned.std() / clean.std() == pytest.approx(10, rel=0.05)


@pytest.mark.slow
def test_a_users_picture_is_a_trigger_that_the_run_keeps(run, tmp_path):
    path = tmp_path / "my mark (1), new.PNG"
    Image.fromarray(255 - PATCH(np.zeros((1, 28, 28), np.uint8))[0]).save(path)
    own, built_in = run(f"attack.trigger={path}"), run("attack.trigger=patch")
    assert own.summary == built_in.summary

    Image.new("L", (28, 28), 255).save(path)
    with pytest.raises(fedmeta.FedmetaError, match="is blank"):
        run(f"attack.trigger={path}")
    path.unlink()
    with pytest.raises(fedmeta.FedmetaError, match="No such file"):
        run(f"attack.trigger={path}")
    assert simulation.evaluate(own.folder, [], Progress()).summary == own.summary


@pytest.mark.slow
def test_contamination_changes_the_measure_and_not_the_training(run):
    clean, dirty = (
        run("attack.case=c", "eval.finetune.steps=50", f"eval.contaminated={n}") for n in (0, 8)
    )
    assert clean.weights_sha256 == dirty.weights_sha256
    assert dirty.results[0]["backdoor_train"] > clean.results[0]["backdoor_train"] + 0.3
