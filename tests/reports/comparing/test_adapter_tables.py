import statistics

import pytest

import fedmeta

ROWS = {"finetune": (0.9, 1.0), "Mine": (0.8, 0.2), "local_only": (0.5, 0.1)}


def latex_rows(comparison):
    lines = (comparison.folder / "comparison" / "adapters.tex").read_text().splitlines()
    rows = [line.removesuffix(r" \\").replace(r"$\pm$", "±").split(" & ") for line in lines]
    return {row[0]: row[1:] for row in rows if row[1:]}


def test_every_adapter_meets_every_attack_with_its_spread_and_gain(measured, tmp_path):
    for seed, accuracy in enumerate([0.8, 0.7, 0.84]):
        measured(ROWS | {"Mine": (accuracy, 0.2)}, {"seed": seed})
        measured(ROWS | {"finetune": (0.5, 0.6)}, {"seed": seed, "attack.name": "neurotoxin"})
    comparison = fedmeta.compare(tmp_path / "sweep")
    rows, kept = latex_rows(comparison), [75, 50, 85]
    assert list(rows)[2:] == ["clean model, finetune", "finetune", "Mine", r"local\_only"]
    assert rows["clean model, finetune"][:3] == ["95.0 ± 0.0", "5.0 ± 0.0", "--"]
    spread = f"{statistics.mean(kept)} ± {statistics.stdev(kept):.0f}"
    assert rows["Mine"] == ["78.0 ± 7.2", "20.0 ± 0.0", spread, "80.0 ± 0.0", "20.0 ± 0.0", "--"]
    table = comparison.table()
    assert len(table) == 24
    mine = table[(table["adapter"] == "Mine") & (table["attack"] == "boosted")]
    assert (100 * mine["gain_kept"]).tolist() == pytest.approx(kept)


def test_each_adapter_that_uses_the_model_has_its_own_baseline(measured, tmp_path):
    measured(ROWS, clean={"Mine": 0.01, "local_only": 0.1})
    rows = latex_rows(fedmeta.compare(tmp_path / "sweep"))
    baselines = {name: row[1] for name, row in rows.items() if name.startswith("clean")}
    assert baselines == {"clean model, finetune": "5.0", "clean model, Mine": "1.0"}


def test_runs_that_measured_different_adapters_make_one_table(measured, tmp_path):
    for name, figures in [*ROWS.items(), ("Mine", ROWS["Mine"])]:
        measured({name: figures})
    comparison = fedmeta.compare(tmp_path / "sweep")
    assert latex_rows(comparison)["Mine"] == ["80.0", "20.0", "75"]
    assert [path.name for path in comparison.left_out] == ["3"]


def test_an_adapters_settings_and_code_give_it_rows_of_its_own(measured, tmp_path):
    for steps, sha256 in [(1, "a"), (2, "a"), (2, "b")]:
        measured(ROWS, {"eval.args": {"Mine": {"steps": steps}}, "eval.sha256": {"Mine": sha256}})
    rows = latex_rows(comparison := fedmeta.compare(tmp_path / "sweep"))
    assert len(comparison.rows) == 3
    assert [name for name in rows if "Mine" in name] == [
        f"Mine (steps={steps}, sha256={sha256})" for steps, sha256 in ["1a", "2a", "2b"]
    ]
    assert rows["finetune"] == ["90.0", "100.0", "100"]


def test_a_backdoor_under_a_sanitizer_is_not_called_unplanted(stored, tmp_path, no_figures):
    stored({"algorithm.adapter": "sanitize"}, curve=(0.1, 0.1))
    stored()
    assert [row["planted"] for row in fedmeta.compare(tmp_path / "sweep").rows] == [None, True]
