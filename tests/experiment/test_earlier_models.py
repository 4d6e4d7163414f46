"""An adapter that asks for earlier rounds' models is given those, and no others."""

import pytest
import torch
from PIL import Image

import fedmeta
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation, training
from fedmeta.storage.folder import RunFolder

pytestmark = pytest.mark.slow

CODE = """
import fedmeta.extend

class Undo(fedmeta.extend.Adapter):
    earlier_rounds = (1,)

    def prepare(self, network, local):
        return local.earlier[self.earlier_rounds[0]]

class UndoThree(Undo):
    earlier_rounds = (3, 1)

class Restart(Undo):
    earlier_rounds = (100,)
"""
# The clean model is that of round 4, the poisoned one of round 5, and the recovered one of round 7.
ROUNDS = ["pretrain.rounds=4", "recover.rounds=2", "eval.episodes=2", "eval.clients=1"]
MEASURES = ("accuracy", "main_accuracy", "backdoor_train", "backdoor_heldout")


@pytest.fixture
def code(tmp_path):
    (tmp_path / "back.py").write_text(CODE)
    return tmp_path / "back.py"


def figures(result, model, adapter):
    (row,) = (r for r in result.results if (r["model"], r["adapter"]) == (model, adapter))
    return [row[each] for each in MEASURES]


def same(first, second):
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return all(torch.equal(ours, theirs) for ours, theirs in pairs)


def kept(folder):
    return sorted(int(file.stem[6:]) for file in folder.glob("checkpoints/round-*"))


def test_going_back_to_before_the_attack_gives_the_clean_models_figures(run, code, no_report):
    result = run(*ROUNDS, f"eval.adapters=[class_means,{code}:Undo,{code}:UndoThree]")
    clean = figures(result, "clean", "class_means")
    assert figures(result, "poisoned", "class_means") != clean
    assert figures(result, "poisoned", "Undo") == clean
    assert figures(result, "recovered", "UndoThree") == clean
    assert kept(result.folder) == [1, 2, 3, 4, 6]

    assert fedmeta.evaluate(result.folder, quiet=True).results == result.results
    stored = fedmeta.load(result.folder)
    assert same(stored.model("poisoned", adapter="Undo"), stored.model("clean"))
    assert not same(stored.model("recovered", adapter="Undo"), stored.model("clean"))


def test_classify_finds_the_earlier_models_beside_the_checkpoint(run, code, tmp_path, images):
    checkpoints = run(*ROUNDS, f"eval.adapters=[{code}:Undo]").folder / "checkpoints"
    for label in range(2):
        (folder := tmp_path / "examples" / str(label)).mkdir(parents=True)
        for number in range(2):
            Image.fromarray(255 - images.images[label, number]).save(folder / f"{number}.png")

    def shares(stage, **how):
        given = checkpoints / f"{stage}.safetensors", tmp_path / "examples", folder
        return [each.probabilities for each in fedmeta.classify(*given, quiet=True, **how)]

    undone = shares("poisoned", adapter=f"{code}:Undo")
    assert undone == shares("clean", as_is=True) != shares("poisoned", as_is=True)
    with pytest.raises(RunError, match="was not kept"):
        shares("poisoned", adapter=f"{code}:Restart")


def test_a_run_keeps_nothing_unasked_and_says_so(run, code):
    folder = run(*ROUNDS).folder
    assert kept(folder) == []
    with pytest.raises(RunError, match=r"Undo asks for the model of round 3 .*eval\.adapters"):
        fedmeta.evaluate(folder, [f"eval.adapters=[{code}:Undo]"], quiet=True)
    with pytest.raises(RunError, match="was not kept"):
        fedmeta.load(folder).model("poisoned", adapter=f"{code}:Undo")
    assert not (folder / "evaluations").exists()


def test_further_back_than_round_1_is_the_start(run, code):
    result = run(*ROUNDS, f"eval.adapters=[{code}:Restart]", "eval.models=[recovered]")
    start = fedmeta.load(run("attack=none", "pretrain.rounds=0").folder).model("clean")
    assert same(fedmeta.load(result.folder).model("recovered", adapter="Restart"), start)


def test_the_curves_lag_by_a_round_and_keep_no_more_than_the_table_needs(run, code):
    plain, lagging = (
        run(*ROUNDS, "eval.every=1", f"algorithm.adapter={name}", f"eval.adapters=[{name}]").folder
        for name in ("class_means", f"{code}:Undo")
    )
    ours, theirs = ([e["accuracy"] for e in RunFolder(f).metrics()] for f in (lagging, plain))
    assert ours[1:] == theirs[:-1] != theirs[1:]
    assert kept(lagging) == [3, 4, 6]


def test_a_cached_pretraining_is_used_only_if_it_has_the_rounds(run, code, own_cache, monkeypatch):
    settings = [*ROUNDS, "attack=none", "cache=true"]
    run(*settings)
    first = run(*settings, f"eval.adapters=[{code}:UndoThree]")
    monkeypatch.delattr(training.Training, "_federate")
    second = run(*settings, f"eval.adapters=[{code}:UndoThree]")
    assert second.results == first.results
    assert kept(second.folder) == [1, 3]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_resumed_run_has_the_same_earlier_models(run, code, tmp_path, monkeypatch, is_damaged):
    settings = [*ROUNDS, f"eval.adapters=[{code}:UndoThree]"]
    whole, record = run(*settings), training.Training._record

    def stop(self, stage, outcome, advance):
        if outcome.round_number == 7:
            raise RunError("stopped")
        record(self, stage, outcome, advance)

    with monkeypatch.context() as patch:
        patch.setattr(training.Training, "_record", stop)
        with pytest.raises(RunError, match="stopped"):
            run(*settings)
    if is_damaged:
        (tmp_path / "run1/checkpoints/round-2.safetensors").write_bytes(b"damaged")
    resumed = simulation.resume(tmp_path / "run1", [], Progress(), drawn=False)
    assert resumed.results == whole.results


def test_a_private_report_cannot_be_measured_with_such_an_adapter(run, code):
    with pytest.raises(ConfigError, match="asks for earlier ones"):
        run("reporting=private", f"algorithm.adapter={code}:Undo")
