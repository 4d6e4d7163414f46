import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedmeta
from fedmeta.core.errors import FedmetaError
from fedmeta.storage.checkpoints import Checkpoint, save_checkpoint

KEYS = ["model", "adapter", "case", "shots"]


@pytest.fixture(scope="module")
def loaded(finished):
    return fedmeta.load(str(finished.folder))


@pytest.mark.parametrize("stage", ["clean", "poisoned", "recovered"])
def test_a_model_is_its_checkpoint(loaded, stage):
    stored = load_file(loaded.folder / "checkpoints" / f"{stage}.safetensors")
    torch.testing.assert_close(dict(loaded.model(stage).state_dict()), stored)


def test_a_model_takes_a_clients_images_and_can_keep_queries_apart(loaded, split):
    classes, network = loaded.client(1).classes, loaded.model("poisoned")
    assert len(classes) == len(split.clients[1].training)
    np.testing.assert_allclose(classes[2][:, 0], split.clients[1].training[2] / 255, atol=1e-6)
    support, queries = classes[0], classes[1]
    together, alone = (network.embed(each, support) for each in (queries, queries[:1]))
    torch.testing.assert_close(together[:1], alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        network.embed(support, support), network.embed(support), atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_a_sanitized_model_is_a_clients_own(loaded):
    def student(stage, client):
        return loaded.model(stage, adapter="sanitize", client=client).embedding[0].conv.weight

    assert torch.equal(student("poisoned", 0), student("poisoned", 0))
    assert not torch.equal(student("poisoned", 0), student("poisoned", 1))
    shared = loaded.model("poisoned").embedding[0].conv.weight
    assert torch.corrcoef(torch.stack([shared, student("poisoned", 0)]).flatten(1))[0, 1] < 0.3


@pytest.mark.parametrize("name", ["finished", "study"])
@pytest.mark.slow
def test_the_table_follows_from_the_predictions(request, name):
    run = fedmeta.load(request.getfixturevalue(name).folder)
    predictions = run.predictions()
    by_episode = predictions.groupby([*KEYS, "measure", "episode"])["correct"].mean()
    derived = by_episode.groupby([*KEYS, "measure"]).mean().unstack()
    table = run.table().set_index(KEYS).sort_index()
    assert derived.shape == (len(run.results), 6)
    np.testing.assert_allclose(derived, table[derived.columns])
    assert (predictions["client"] == predictions["episode"] % 3).all()
    assert (table["accuracy_low"] <= table["accuracy"]).all()


@pytest.mark.slow
def test_curves_have_a_row_for_each_round_and_case(study):
    curves, table = study.curves(), study.table()
    assert curves["case"].tolist() == sorted("abc" * 4)
    assert curves["round"].tolist() == [1, 2, 3, 4] * 3
    attacked = curves[curves["stage"] == "attack"]["backdoor_heldout"].tolist()
    assert attacked == table[table["model"] == "poisoned"]["backdoor_heldout"].tolist()


def test_an_evaluation_takes_a_dict_and_finds_its_runs_models(loaded, tmp_path, no_report):
    settings = {"eval": {"adapters": ["class_means"], "shots": 2}, "out": tmp_path / "a, b"}
    result = fedmeta.evaluate(loaded.folder, settings, quiet=True)
    assert set(result.predictions()[["adapter", "shots"]].itertuples(False)) == {("class_means", 2)}
    torch.testing.assert_close(
        result.model("clean").state_dict(), loaded.model("clean").state_dict()
    )


@pytest.mark.parametrize("name", ["format1", "format2", "format3"])
def test_an_older_run_is_taken_apart_too(name, tmp_path, no_report):
    old = fedmeta.load(
        shutil.copytree(Path(__file__).parents[1] / "storage" / name, tmp_path / "old")
    )
    assert old.table()["accuracy"].tolist() == [row["accuracy"] for row in old.results]
    assert old.model("clean").embed(old.client(0).classes[0]).shape == (15, 256)
    assert old.curves()["stage"].eq("pretrain").all()
    with pytest.raises(FedmetaError, match=r"fedmeta\.evaluate"):
        old.predictions()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: run.model("sanitized"), "It has: clean, poisoned, recovered"),
        (lambda run: run.model("clean", adapter="sanitise"), "sanitise is unknown"),
        (lambda run: run.model("clean", adapter="finetune"), "in each episode"),
        (lambda run: run.client(-1), "They are 0 to 3"),
        (lambda run: fedmeta.load(run.folder / "checkpoints"), "not a run folder"),
    ],
)
def test_a_bad_request_is_named(loaded, call, cause):
    with pytest.raises(FedmetaError, match=cause):
        call(loaded)


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5])
def test_a_bare_checkpoint_of_any_format_opens_as_its_runs_model(number, tmp_path):
    folder = Path(__file__).parents[1] / "storage" / f"format{number}"
    bare = shutil.copy(folder / "checkpoints" / "clean.safetensors", tmp_path)
    network = fedmeta.load_model(bare)
    torch.testing.assert_close(
        network.state_dict(), fedmeta.load(folder).model("clean").state_dict()
    )
    assert not network.training


def test_a_bare_checkpoint_gives_the_cohort_that_is_asked_for(engine, tmp_path):
    rows = np.stack([engine.model.initialize(np.random.default_rng(n)) for n in range(3)])
    save_checkpoint(file := tmp_path / "cohorts.safetensors", engine.model, Checkpoint(rows, 1))
    expected = {name: each[2] for name, each in load_file(file).items()}
    torch.testing.assert_close(dict(fedmeta.load_model(file, cohort=2).state_dict()), expected)
    for wrong in (3, -1, "0"):
        with pytest.raises(FedmetaError, match="They are 0 to 2"):
            fedmeta.load_model(file, cohort=wrong)


@pytest.mark.slow
def test_a_bare_checkpoint_of_a_users_model_needs_its_code(run):
    code = f"{Path(__file__).parents[2] / 'examples' / 'my_model.py'}:SmallResNet"
    trained = run(f"model={code}", "model.args.width=4", "engine=auto", "attack=none")
    file, images = trained.folder / "checkpoints" / "clean.safetensors", torch.rand(4, 1, 28, 28)
    network = fedmeta.load_model(file, model=code, model_args={"width": 4})
    assert torch.equal(network(images), fedmeta.load(trained.folder).model("clean")(images))
    with pytest.raises(FedmetaError, match=r"FILE\.py:Name"):
        fedmeta.load_model(file)
