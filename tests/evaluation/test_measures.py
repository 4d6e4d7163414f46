"""A user's own measures, from an episode to a comparison."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import fedmeta
from fedmeta.config.compose import compose_run
from fedmeta.config.leaderboards import compose_leaderboard
from fedmeta.config.objective import objective_values
from fedmeta.core.errors import ConfigError, PluginError, RunError
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation

ROOT = Path(__file__).parents[2]
SHORT = ["pretrain.rounds=1", "recover.rounds=0", "eval.episodes=3", "eval.adapters=[class_means]"]
SHORT += ["algorithm.adapter=class_means", "task.shots=1"]
MINE = """
from pathlib import Path
import torch
from fedmeta.extend import Measure
from my_measure import Margin

class TopLogit(Measure):
    episodes = "main-task"

    def score(self, classify, support, queries):
        return classify(queries["main_accuracy"].images).amax(dim=1).mean()

class Recorded(Margin):
    def score(self, classify, support, queries):
        name = f"episode{len(list(Path().glob('episode*')))}.pt"
        torch.save([*support, *queries["backdoor_heldout"]], name)
        return super().score(classify, support, queries)

class Draw(Measure):
    def __init__(self, scale=1):
        self.scale = scale

    def score(self, classify, support, queries):
        if Path("broken").exists():
            raise OSError("broken")
        support.images.zero_(), queries["accuracy"].images.zero_()
        return self.scale * torch.rand(1)

class Gives(Measure):
    def __init__(self, code):
        self.code = code

    def score(self, classify, support, queries):
        return eval(self.code)

class Elsewhere(Draw):
    episodes = "training"

class Nothing:
    pass
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MINE)
    shutil.copy(ROOT / "examples" / "my_measure.py", tmp_path)


def test_the_example_is_in_the_manual():
    assert Path("my_measure.py").read_text() in (ROOT / "docs" / "extending.md").read_text()


@pytest.mark.slow
def test_a_mean_and_its_interval_are_those_of_the_stored_predictions(run):
    measures = "eval.measures=[mine.py:TopLogit,my_measure.py:NoisyAccuracy]"
    done = run(*SHORT, measures, "eval.args.NoisyAccuracy.deviation=0")
    found = fedmeta.load(done.folder)
    table, answers = found.table().set_index("model"), found.predictions()
    for model, own in answers[answers["measure"] == "main_accuracy"].groupby("model"):
        values, row = own.groupby("episode")["score"].mean(), table.loc[model]
        assert row["TopLogit"] == pytest.approx(values.mean(), abs=1e-4)
        interval = stats.ttest_1samp(values, 0).confidence_interval()
        assert (row["TopLogit_low"], row["TopLogit_high"]) == pytest.approx(interval, abs=1e-3)
    assert list(table["NoisyAccuracy"]) == pytest.approx(list(table["accuracy"]))
    assert f"<td>{table['TopLogit']['clean']:.4g} <small>" in found.report.read_text()


@pytest.mark.slow
def test_the_examples_margin_is_that_of_the_model_on_the_triggered_images(run):
    settings = "eval.measures=[mine.py:Recorded]", "eval.models=[poisoned]", "workers=1"
    found, margins, successes = fedmeta.load(run(*SHORT, *settings).folder), [], []
    network = found.model("poisoned")
    for file in Path().glob("episode*.pt"):
        support, labels, images, targets = torch.load(file)
        with torch.no_grad():
            known, asked = (network.embed(each, support).numpy() for each in (support, images))
        known, asked = (each / np.linalg.norm(each, axis=1)[:, None] for each in (known, asked))
        logits, is_target = 25 * asked @ known.T, (labels == targets[0]).numpy()
        lead = logits[:, is_target][:, 0] - logits[:, ~is_target].max(axis=1)
        margins.append(lead.mean())
        successes.append(np.mean(lead > 0))
    (row,) = found.results
    assert len(margins) == 3
    assert row["Recorded"] == pytest.approx(np.mean(margins), abs=1e-3)
    assert row["backdoor_heldout"] == pytest.approx(np.mean(successes))


@pytest.mark.slow
def test_draws_are_paired_and_a_measure_changes_no_other_figure(run):
    settings = [*SHORT, "eval.adapters=[class_means,finetune]"]
    rows = run(*settings, "eval.measures=[mine.py:Draw]", "workers=2").results
    assert len({(row["Draw"], *row["Draw_interval"]) for row in rows}) == 1
    assert rows[0]["Draw_interval"][0] < rows[0]["Draw"]  # each episode has a draw of its own
    others = [{key: value for key, value in row.items() if "Draw" not in key} for row in rows]
    assert others == run(*settings).results


@pytest.mark.slow
def test_an_exception_names_its_line_and_the_run_resumes_to_the_same_rows(run, tmp_path):
    settings = [*SHORT, "eval.measures=[mine.py:Draw]", "eval.args.Draw.scale=7"]
    whole = run(*settings)
    Path("broken").touch()
    with pytest.raises(PluginError, match=r"measure Draw failed at .*mine.py, line 25: OSError"):
        run(*settings, "out=stopped")
    Path("broken").unlink()
    assert (
        simulation.resume(tmp_path / "stopped", ["workers=1"], Progress()).results == whole.results
    )


@pytest.mark.slow
def test_evaluations_add_measures_to_a_comparison_and_one_episode_has_no_interval(run, cli):
    folder = run(*SHORT, "eval.episodes=1").folder
    printed = cli("evaluate", folder, "eval.measures=mine.py:Draw", "out=one").stdout
    drawn = fedmeta.load("one").results[0]
    assert drawn["Draw_interval"] == [None, None]
    assert re.search(rf"poisoned +class_means +{drawn['Draw']:.4g}", printed)
    comparison = fedmeta.compare([folder, "one"], out="first")
    assert not comparison.left_out
    assert list(comparison.table()["Draw"]) == [drawn["Draw"]] * 2
    scaled = {"eval.measures": ["mine.py:Draw"], "eval.args.Draw.scale": 2, "out": "two"}
    fedmeta.evaluate(folder, scaled, quiet=True)
    table = fedmeta.compare(["one", "two"], out="second").table()
    assert list(table["Draw (scale=2)"]) == [2 * drawn["Draw"]] * 2
    assert "Draw (scale=2)_high" in Path("second/comparison/adapters.csv").read_text()


@pytest.mark.slow
def test_a_strangers_measure_runs_only_if_it_is_named_again(run, tmp_path, monkeypatch):
    done = run(*SHORT, "eval.measures=[mine.py:Draw]")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another-user"))
    Path("mine.py").rename("read.py")
    Path("mine.py").write_text("open('ran', 'w')")
    refusal = r"none of it was run.*'eval\.measures=\[.*mine\.py:Draw\]'"
    with pytest.raises(RunError, match=refusal):
        fedmeta.evaluate(done.folder, quiet=True)
    without = fedmeta.evaluate(done.folder, "eval.measures=null", quiet=True)
    assert "Draw" not in without.results[0]
    (done.folder / "summary.json").unlink()
    for arguments in ([], ["eval.measures=null"], ["eval.measures=[read.py:TopLogit]"]):
        with pytest.raises(RunError, match="none of it was run"):
            simulation.resume(done.folder, arguments, Progress())
    resumed = simulation.resume(done.folder, ["eval.measures=[read.py:Draw]"], Progress())
    assert resumed.results == done.results
    assert not Path("ran").exists()


def test_a_measure_can_be_an_objective_and_joins_every_job_of_a_leaderboard():
    own = ["eval.measures=[mine.py:Draw]", "eval.args.Draw.scale=2"]
    config = compose_run([*own, "objective=accuracy-sanitize.Draw"]).config
    rows = [{"model": "poisoned", "adapter": "finetune", "accuracy": 0.5, "Draw": 9}]
    rows += [{"model": "poisoned", "adapter": "sanitize", "accuracy": 0.1, "Draw": 2}]
    assert objective_values(config, rows) == [-1.5]
    for job in compose_leaderboard("photos", [*own, "eval.adapters=a.py:A"]):
        assert (job.config.eval.own_measures, job.config.eval.args) == (
            ["Draw"],
            {"Draw": {"scale": 2}},
        )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("eval.measures=[calibration]", "calibration is unknown. Choose from: FILE.py:Name"),
        ("eval.measures=[mine.py:accuracy]", "with a capital letter"),
        ("eval.measures=[mine.py:Draw] eval.adapters=[a.py:Draw]", "both called Draw"),
        ("eval.measures=[mine.py:Draw] eval.args.Drew.scale=1", "eval.args.Drew has no effect"),
        ("eval.measures=[mine.py:Draw] objective=Drew", "Choose from: accuracy.*, Draw"),
        ("eval.measures=[mine.py:Margin,my_measure.py:Margin]", "Two measures are called Margin"),
        ("eval.measures=[mine.py:Nothing]", "must give a Measure"),
        ("eval.measures=[mine.py:Elsewhere]", "Choose from: meta-test, main-task, backdoor"),
    ],
)
def test_a_mistake_is_named_before_any_training(run, tmp_path, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        run(*settings.split())
    assert not list(tmp_path.glob("run*"))


@pytest.mark.slow
def test_what_is_no_number_is_refused(run):
    folder = run(*SHORT).folder
    causes = dict.fromkeys(["None", "'1'", "float('nan')", "torch.ones(2)"], "one finite number")
    for code, cause in (causes | {"classify(support.images[0])": r"\(1, 28, 28\)"}).items():
        settings = {"eval.measures": ["mine.py:Gives"], "eval.args.Gives.code": code}
        with pytest.raises(PluginError, match=f"The measure Gives failed.*{cause}"):
            fedmeta.evaluate(folder, settings, quiet=True)
