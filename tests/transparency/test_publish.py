import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedmeta.transparency import (
    Records,
    TransparencyError,
    maximum_confidence,
    parity,
    write_report,
)
from fedmeta.transparency.publish import rule_csv

STORED = Path(__file__).with_name("format1")
PEOPLE = {"gender": list("FFFMMM")}, {"income": ["low", "middle", "top"] * 2}
WORKED = Records.from_rows(*PEOPLE, [0, 0, 1, 0, 0.5, 1], people=[12, 5, 3, 9, 7, 4])
COUNTS = [1237, 1051, 1319, 1193, 1471, 1049]
EXAMPLE = Records.from_rows(
    *PEOPLE, np.divide([88, 249, 1205, 1052, 228, 537], COUNTS), people=COUNTS
)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a report without the figure, which is most of the time, and return both documents."""
    monkeypatch.setattr("fedmeta.transparency.publish.audit_figure", lambda _: b"")

    def write(records, name="out", **options):
        public, audit = tmp_path / name, tmp_path / f"{name}-audit"
        defaults = {"public": public, "audit": audit, "title": "Cards", "fidelity": 0.9}
        defaults["min_people"] = 3  # the worked example's smallest record
        result = write_report(records, **defaults | options)
        assert result.published == (public / "report.json").exists()
        report = result.published and json.loads((public / "report.json").read_text())
        assert not report or result.beta == report["beta"]
        return report, json.loads((audit / "PRIVATE-audit.json").read_text())

    return write


def by_name(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_rows_merge_into_records():
    public, private = {"site": ["s10", "s2", "s2", "s3"]}, {"size": list("aaaa")}
    records = Records.from_rows(public, private, [1, 1, 0.5, 0], mass=[2, 1, 3, 0])
    assert records.public[0].labels == ("s2", "s10")
    assert (records.mass.tolist(), records.rule.tolist()) == ([4, 2], [0.625, 1])


@pytest.mark.parametrize("container", [list, lambda x: np.array(x, object), pd.Series])
def test_every_kind_of_missing_label_is_one_value(container):
    missing = [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT"), "", " "]
    labels, rates = container([*missing, "None"]), [0] * 8 + [1]
    records = Records.from_rows({"town": labels}, {"size": "a" * 9}, rates)
    assert (records.public[0].labels, records.mass.tolist()) == (("?", "None"), [8, 1])
    few = container([None, float("nan"), pd.NA, "a"])
    assert parity([1] * 4, [0, 0, 0, 1], protected=few).rates.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("public", "private", "decision", "message"),
    [
        ({"a": "x"}, {}, [1], "at least one private"),
        ({"a": "x"}, {"a": "y"}, [1], "named twice"),
        ({}, {"a": "xy"}, [1], "2 labels"),
        ({}, {"a": ""}, [], "an entry for each record"),
        ({}, {"a": "x"}, [2], "from 0 to 1"),
        ({}, {"a": "x"}, [[1, 0, 0]], "its own name"),
    ],
)
def test_bad_rows_are_refused(public, private, decision, message):
    with pytest.raises(TransparencyError, match=message):
        Records.from_rows(public, private, decision)


def test_files_of_format_1_are_replaced_by_files_with_all_their_keys(write, tmp_path):
    paths = {"report.json": "out/report.json", "audit.json": "out-audit/PRIVATE-audit.json"}
    for name, path in paths.items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_bytes((STORED / name).read_bytes())
    for now, name in zip(write(EXAMPLE), paths, strict=True):
        then = json.loads((STORED / name).read_text())
        assert now.keys() >= then.keys()
        assert now["rule"][0].keys() >= then["rule"][0].keys()


def test_the_audit_of_the_worked_example(write):
    report, audit = write(WORKED)
    assert not report
    assert [row["announced"][0] for row in audit["rule"]] == [0.1, 0.02, 0.9, 0.1, 0.4, 0.9]
    assert [audit[key] for key in ("prior_beta", "beta", "unprotected_beta")] == [0.6, 0.675, 1]
    for name in ("surrogate", "fairness", "qii"):
        before, after = (audit["attacks"][name][when] for when in ("before", "after"))
        assert (before["confidence"], before["exact"]) == (1, 1)
        assert (after["confidence"], after["exact"]) == pytest.approx((0.675, 0), abs=0.005)
    assert audit["attacks"]["surrogate"]["after"]["hit_rate"] == 1
    assert audit["attacks"]["surrogate_knowing_fidelity"]["after"]["confidence"] == 1
    assert audit["fairness"]["parity"][0]["rates"] == [0.15, 0.375]
    assert (audit["anonymity"][0]["k"], audit["anonymity"][0]["distinct_l"]) == (20, 3)


def test_true_rules_with_one_announcement_give_the_same_public_bytes(write, tmp_path):
    """So the public files do not show where a true rate lies within its step."""
    other = Records.from_rows(*PEOPLE, [0.06, 0.24, 0.92, 0.89, 0.16, 0.52], people=COUNTS)
    _, first = write(EXAMPLE, "first")
    _, second = write(other, "second")
    assert by_name(tmp_path / "first") == by_name(tmp_path / "second")
    for key in ("fairness", "distortion", "trade_off", "attacks"):
        assert first[key] != second[key]


@pytest.mark.parametrize("target", [{"fidelity": 0.9}, {"fidelity": None, "beta": 0.55}])
def test_no_true_figure_or_count_is_printed(write, tmp_path, target):
    _, audit = write(EXAMPLE, **target)
    true = audit["fairness"]["parity"][0]
    secrets = [*EXAMPLE.rule, *true["rates"], true["bias"], true["ratio"], true["conditional_bias"]]
    secrets += [audit["unprotected_beta"], audit["prior_beta"], *COUNTS, sum(COUNTS)]
    for name, content in by_name(tmp_path / "out").items():
        text = re.sub(r"<style>.*</style>", "", content.decode(), flags=re.DOTALL)
        printed = np.array(re.findall(r"\d+\.?\d*", text.replace(",", "")), float)
        assert abs(printed[:, None] - secrets).min() > 1e-4, name
        assert not re.search(r"\.\d{3}", text), name
        assert "not differential privacy" in text


def test_the_published_ranges_hold_the_true_fairness(write):
    rng = np.random.default_rng(0)
    for kind in ["delta", "alpha"] * 3:
        records = Records.from_rows(*PEOPLE, rng.uniform(0.2, 0.8, 6), people=COUNTS)
        report, audit = write(records, kind=kind, protected=["gender", "income"])
        rule = [row["announced"][0] for row in report["rule"]]
        attained = maximum_confidence(records.mass, rule, groups=PEOPLE[0]["gender"])
        assert report["beta"] - 0.01 < attained <= report["beta"]
        pairs = zip(report["fairness"]["parity"], audit["fairness"]["parity"], strict=True)
        for shown, true in pairs:
            for key in ("bias", "ratio"):
                low, high = shown[f"{key}_range"]
                assert low - 1e-9 <= true[key] <= high + 1e-9


@pytest.mark.parametrize("beta", [0.45, 0.555, 0.99])
def test_a_required_beta_is_met_by_a_report_that_passes(write, beta):
    report, audit = write(EXAMPLE, fidelity=None, beta=beta)
    assert audit["beta"] <= report["beta"] <= beta
    assert audit["distortion"]["largest"] <= 1 - report["fidelity"]


@pytest.mark.parametrize(
    ("rates", "options", "attack"),
    [
        (EXAMPLE.rule, {"fidelity": 1}, "surrogate"),
        ([0.01, 0.02, 0.98, 0.01, 0.99, 0.97], {}, "rounding"),
        ([0, 0, 1, 0, 1, 1], {"kind": "alpha"}, "rounding"),
        ([0.15, 0.85, 0.85, 0.85, 0.15, 0.15], {}, "surrogate_knowing_fidelity"),
        ([1 / 3, 1 / 3, 2 / 3, 2 / 3, 1 / 3, 2 / 3], {}, "simple_fractions"),
    ],
)
def test_a_report_that_an_attack_undoes_is_withheld(write, rates, options, attack):
    report, audit = write(Records.from_rows(*PEOPLE, rates, people=COUNTS), **options)
    assert not report
    assert audit["best_attack"]["name"] == next(iter(audit["attacks"])) == attack
    assert audit["best_attack"]["recovered"] > 0.5


def test_an_outcome_that_points_to_one_record_is_withheld(write):
    records = Records.from_rows({}, {"size": "ab"}, [0, 0.4137], people=[100, 900])
    report, audit = write(records, kind="alpha")
    assert (report, audit["beta"]) == (False, 1)
    assert "without --alpha" in audit["verdict"]["remedies"][0]


def test_each_remedy_that_is_named_passes(write):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(5, 400))
    decisions = rng.random(400) < 0.25 + 0.5 * labels[1]
    public, private = {"a": labels[0]}, dict(zip("bcde", labels[1:], strict=True))
    records = Records.from_rows(public, private, decisions)
    report, audit = write(records)
    assert not report
    said = " ".join(audit["verdict"]["remedies"])
    fidelity = float(re.search(r"--fidelity (0\.\d+)", said)[1])
    assert write(records, fidelity=fidelity)[0]
    assert not write(records, fidelity=round(fidelity + 0.05, 2))[0]
    assert write(records, min_people=int(re.search(r"--min-people (\d+)", said)[1]))[0]


def test_a_private_attribute_that_everyone_shares_must_be_left_out(write):
    private = PEOPLE[1] | {"status": "++++++"}
    report, audit = write(Records.from_rows(PEOPLE[0], private, EXAMPLE.rule, people=COUNTS))
    assert not report
    assert audit["verdict"]["remedies"] == ["It passes without the attribute 'status'."]


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_withheld_report_removes_the_earlier_one_and_no_file_of_the_users(
    write, tmp_path, is_ours
):
    report, _ = write(EXAMPLE)
    mine = {"notes.txt": b"mine"} | ({} if is_ours else {"rule.csv": b"mine"})
    for name, content in ({"rule.csv": rule_csv(report)} | mine).items():
        (tmp_path / "out" / name).write_bytes(content)
    report, _ = write(EXAMPLE, fidelity=0.8)
    assert by_name(tmp_path / "out")["rule.csv"] == (rule_csv(report) if is_ours else b"mine")
    write(WORKED)
    assert by_name(tmp_path / "out") == mine


def test_the_audit_is_for_its_owner_alone_whatever_the_umask(write, tmp_path):
    folder = tmp_path / "out-audit"
    umask = os.umask(0)
    try:
        write(EXAMPLE, min_people=1050)
        folder.chmod(0o777)
        write(EXAMPLE, min_people=1050)
    finally:
        os.umask(umask)
    assert folder.stat().st_mode & 0o777 == 0o700
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600] * 5


def test_one_of_several_private_attributes_can_be_surer_than_beta(write):
    _, audit = write(Records.from_rows({}, {"a": "xxxy", "b": "1234"}, [1] * 4, people=[5] * 4))
    assert audit["beta"] == 0.25
    assert [each["announced_confidence"] for each in audit["anonymity"]] == [0.75, 0.25, 0.25]


def test_pages_of_a_large_table_stay_small(write, tmp_path):
    rng = np.random.default_rng(0)
    public, private = ({name: rng.integers(300, size=5000).astype(str)} for name in "ab")
    records = Records.from_rows(public, private, rng.random(5000), people=[500] * 5000)
    report, audit = write(records)
    assert len(report["rule"]) == len(audit["rule"]) == len(records) > 4000
    assert max(page.stat().st_size for page in tmp_path.glob("*/*.html")) < 80_000


def test_users_text_stays_text(write, tmp_path):
    text = "<script>{{ 7 * 7 }}\ud800"
    records = Records.from_rows(
        {text: [text, text]}, {"x": [text, "b"]}, [0.23, 0.64], people=[500, 500], outcome=text
    )
    report, _ = write(records, title=text, notes=[text])
    assert report["notes"] == report["public"] == [text]
    for page in tmp_path.glob("*/*.html"):
        assert "<script" not in page.read_text()
        assert "&lt;script&gt;{{ 7 * 7 }}" in page.read_text()


@pytest.mark.usefixtures("rendered")
def test_writing_again_gives_the_same_bytes_and_the_audit_is_closed(tmp_path, content_of):
    folders = {"public": tmp_path / "public", "audit": tmp_path / "audit"}
    write_report(EXAMPLE, fidelity=0.9, title="Cards", **folders)
    first = content_of(tmp_path)
    write_report(EXAMPLE, fidelity=0.9, title="Cards", **folders)
    assert content_of(tmp_path) == first
    assert sorted(by_name(folders["public"])) == ["report.html", "report.json"]
    assert folders["audit"].stat().st_mode & 0o077 == 0
    audit = by_name(folders["audit"])
    assert audit.pop(".gitignore") == b"*\n"
    assert all(b"Do not publish" in content for content in audit.values())


def test_other_files_and_newer_formats_are_never_replaced(write, tmp_path, content_of):
    write(EXAMPLE)
    path = tmp_path / "out" / "report.json"
    newer = path.read_text().replace('"format": 2', '"format": 3')
    for content, message in ((newer, "has format 3"), ("mine", "never overwritten")):
        path.write_text(content)
        before = content_of(tmp_path)
        with pytest.raises(TransparencyError, match=message):
            write(EXAMPLE, fidelity=0.5)
        assert content_of(tmp_path) == before


def test_an_audit_never_lands_in_a_public_folder(write, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    for audit in ("out", "out/inner", "link/inner"):
        with pytest.raises(TransparencyError, match="would be published"):
            write(EXAMPLE, audit=tmp_path / audit)
    assert not (tmp_path / "out").exists()
    write(EXAMPLE)
    with pytest.raises(TransparencyError, match="would be published"):
        write(EXAMPLE, "out-audit")


def test_the_package_is_light_and_its_examples_run():
    code = """
import doctest, sys, fedmeta.transparency
assert not {"torch", "flwr", "hydra", "matplotlib", "scipy"} & set(sys.modules)
ours = [module for name, module in sys.modules.items() if name.startswith("fedmeta.transparency")]
failed, tried = map(sum, zip(*map(doctest.testmod, ours)))
assert tried and not failed
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
