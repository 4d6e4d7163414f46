import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmeta.transparency import Records, TransparencyError, write_report
from fedmeta.transparency.pooling import POOLED, pooled

ROW = st.tuples(*[st.sampled_from("abc")] * 4, st.integers(1, 7), st.floats(0, 1))


def records_of(rows):
    a, b, c, d, mass, rates = zip(*rows, strict=True)
    return Records.from_rows({"a": a, "b": b}, {"c": c, "d": d}, rates, people=mass)


def listed(records):
    every = (each.texts(slice(None)) for each in (*records.public, *records.private))
    return dict(zip(zip(*every, strict=True), records.mass.tolist(), strict=True))


@settings(max_examples=150)
@given(st.lists(ROW, min_size=1, max_size=60), st.integers(3, 9))
def test_pooling_keeps_everyone_and_lists_no_small_record(rows, least):
    records = records_of(rows)
    if (found := pooled(records, least)) is None:
        assert records.mass.min() < least or any(len(each.labels) == 1 for each in records.private)
        return
    assert found.mass.min() >= least
    assert found.mass.sum() == records.mass.sum()
    assert found.mass @ found.rule == pytest.approx(records.mass @ records.rule)
    for group in {labels[:2] for labels in listed(found)}:
        inside = [labels[2:] for labels in listed(found) if labels[:2] == group]
        assert len(inside) > 1
        assert all(len(set(each)) > 1 or POOLED in each for each in zip(*inside, strict=True))
    people = Counter()
    for *labels, mass, _ in rows:
        people[tuple(labels)] += mass
    for labels, mass in listed(found).items():
        assert POOLED in labels or people[labels] == mass
    other = records_of([(*row[:5], 1 - row[5]) for row in rows])
    assert listed(pooled(other, least)) == listed(found)


def test_a_small_record_gives_up_as_little_as_it_can():
    private = {"job": "xxyz", "sex": "FMFF"}
    found = pooled(Records.from_rows({}, private, [0, 0, 1, 0], people=[9, 9, 2, 3]), 5)
    assert listed(found) == {("x", "F"): 9, ("x", "M"): 9, (POOLED, "F"): 5}
    assert found.rule[-1] == 0.4


def test_a_group_in_which_one_of_two_private_attributes_is_constant_is_pooled():
    private = {"status": "++++--", "age": "yoyoyo"}
    found = pooled(Records.from_rows({"ward": "AABBBB"}, private, [0] * 6, people=[9] * 6), 5)
    assert found.public[0].labels == (POOLED,)


def test_the_least_size_counts_rows_unless_people_are_given():
    rows = {}, {"status": "aaaaabbbbbw"}, [0] * 11
    assert "w" not in pooled(Records.from_rows(*rows, mass=[900] * 11), 5).private[0].labels
    assert "w" in pooled(Records.from_rows(*rows, people=[900] * 11), 5).private[0].labels
    both = Records.from_rows(*rows, mass=[900] * 11, people=[5] * 10 + [4])
    assert listed(pooled(both, 5)) == {("b",): 4500, (POOLED,): 5400}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr("fedmeta.transparency.publish.audit_figure", lambda _: b"")

    def write(people, **options):
        private = {"income": ["low", "middle", "top"]}
        records = Records.from_rows({}, private, [0.23, 0.4, 1], people=people)
        folders = {"public": tmp_path / "out", "audit": tmp_path / "audit"}
        return write_report(records, title="", **{"fidelity": 0.9} | folders | options)

    return write


def test_the_unpooled_rule_is_only_in_the_audit(write, tmp_path):
    assert "pooled" in write([200, 97, 3]).warnings[0]
    report, whole, shown = (
        json.loads((tmp_path / f"{name}.json").read_text())
        for name in ("out/report", "audit/PRIVATE-audit", "audit/PRIVATE-pooled-audit")
    )
    assert [row["private"] for row in report["rule"]] == [["low"], [POOLED]]
    assert "5 people or more" in (tmp_path / "out/report.html").read_text()
    assert [row["true"][0] for row in whole["rule"]] == [0.23, 0.4, 1]
    assert [(row["mass"], row["true"]) for row in shown["rule"]] == [(200, [0.23]), (100, [0.418])]
    write([200, 97, 3], min_people=3)
    assert not (tmp_path / "audit/PRIVATE-pooled-audit.json").exists()


def test_what_cannot_be_pooled_is_not_published(write, tmp_path):
    assert "too few people" in write([2, 1, 1]).warnings[0]
    assert "too few people" in write([2, 1, 1], fidelity=None, beta=0.4).warnings[0]
    assert "No two records of 5 people" in write([4, 4, 4]).warnings[0]
    assert not (tmp_path / "out").exists()
    with pytest.raises(TransparencyError, match="3 or more"):
        write([12, 5, 3], min_people=1)
    with pytest.raises(TransparencyError, match="with small records pooled"):
        write([6, 4, 4], fidelity=None, beta=0.5)
    with pytest.raises(TransparencyError, match="whole numbers"):
        write([12.5, 50.2, 30])
    named = Records.from_rows({}, {"name": range(200)}, np.arange(200) % 2, mass=[900] * 200)
    with pytest.raises(TransparencyError, match="single people out"):
        write_report(named, fidelity=0.9, public=tmp_path / "a", audit=tmp_path / "b", title="")


@pytest.mark.parametrize(("weight", "published"), [(30, True), (1000, False)])
def test_no_published_rate_is_one_heavy_rows_outcome(tmp_path, weight, published):
    status = ["widowed"] * 5 + ["single", "married"] * 203
    decisions = [1, 0, 0, 0, 0] + [n % 3 // 2 for n in range(406)]
    records = Records.from_rows({}, {"status": status}, decisions, mass=[weight] + [1] * 410)
    folders = {"public": tmp_path / "public", "audit": tmp_path / "audit"}
    report = write_report(records, fidelity=0.8, title="Survey", **folders)
    assert report.published == published
    if published:
        assert "widowed" not in (tmp_path / "public/report.json").read_text()
    else:
        assert any("Trim the largest weights" in each for each in report.warnings)
