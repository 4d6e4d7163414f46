import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linprog

from fedmeta.transparency import (
    TransparencyError,
    fidelity_bounds,
    greatest_fidelity,
    maximum_confidence,
    minimum_uncertainty,
    optimal_rule,
    trade_off,
)

# The thesis's Table 4.6.
WOMEN = [12, 5, 3], [0, 0, 1]
MEN = [9, 7, 4], [0, 0.5, 1]
KINDS = ["delta", "alpha"]


def random_group(rng, outcomes=2):
    """Rich in ties, zero masses and rates of 0 and 1. Returns (records, outcomes) rates."""
    size = rng.integers(1, 9)
    mass = rng.integers(0, 6, size).astype(float) if rng.random() < 0.6 else rng.random(size)
    mass[0] += not mass.any()
    rule = rng.dirichlet(np.ones(outcomes), size)
    if rng.random() < 0.6:
        rule = rng.multinomial(rng.integers(1, 5), rule)
    return mass, rule / rule.sum(axis=1, keepdims=True)


def random_fidelity(rng):
    return rng.choice([0, 0.5, 0.8, 0.9, 1, rng.random(), rng.uniform(0.7, 1)])


def allowed(rule, fidelity, kind):
    """The definitions, outcome by outcome."""
    if kind == "delta":
        return (rule - 1 + fidelity).clip(0, 1), (rule + 1 - fidelity).clip(0, 1)
    return rule * fidelity, (rule / fidelity).clip(0, 1) if fidelity else np.ones_like(rule)


def privacy_rows(mass, outcomes, beta):
    weight = 1000 * np.asarray(mass) / np.sum(mass)
    return np.kron(np.diag(weight) - beta * weight, np.eye(outcomes))


def lp_finds_a_rule(mass, rule, fidelity, kind, beta):
    records, outcomes = rule.shape
    result = linprog(
        np.zeros(rule.size),
        A_ub=privacy_rows(mass, outcomes, beta),
        b_ub=np.zeros(rule.size),
        A_eq=np.kron(np.eye(records), np.ones(outcomes)),
        b_eq=np.ones(records),
        bounds=np.column_stack([each.ravel() for each in allowed(rule, fidelity, kind)]),
        options={"primal_feasibility_tolerance": 1e-10},
    )
    assert result.status in (0, 2)
    return result.success


def assert_attained(best, mass, rule, fidelity, kind, tolerance):
    announced = np.column_stack([best.rule, 1 - best.rule]) if best.rule.ndim == 1 else best.rule
    low, high = allowed(rule, fidelity, kind)
    assert (low - tolerance <= announced).all()
    assert (announced <= high + tolerance).all()
    assert announced.sum(axis=1) == pytest.approx(1, abs=tolerance)
    joint = (mass[:, None] * announced).T
    beta = max(each.max() / each.sum() for each in joint if each.any())
    assert beta == pytest.approx(best.beta, abs=tolerance)


@pytest.mark.parametrize(
    ("group", "kind", "fidelity", "beta", "rule"),
    [
        (WOMEN, "delta", 1, 1, [0, 0, 1]),
        (WOMEN, "alpha", 0.01, 1, [0, 0, 1]),
        (WOMEN, "delta", 0.9, 0.675, [0.1, 0.02, 0.9]),
        (WOMEN, "delta", 0.8, 0.631579, [0.2, 0, 0.8]),
        (WOMEN, "delta", 0.5, 0.6, [0.5, 0.5, 0.5]),  # the thesis's theorem says 0.48
        (WOMEN, "delta", 0, 0.6, [0.15, 0.15, 0.15]),
        (WOMEN, "alpha", 0, 0.6, [0.15, 0.15, 0.15]),
        (MEN, "delta", 1, 0.72, [0, 0.5, 1]),
        (MEN, "delta", 0.9, 0.637795, [0.1, 0.4, 0.9]),
        (MEN, "alpha", 0.9, 0.700389, [0, 0.45, 1]),
        (MEN, "alpha", 0.5, 0.65, [0, 0.307692, 1]),
        (([139, 9, 2], WOMEN[1]), "delta", 0.8, 0.926667, [0.169213, 0.029038, 0.8]),
        (([117, 18, 5], MEN[1]), "delta", 0.9, 0.903087, [0.1, 0.4, 0.9]),
        (([3, 0, 1], [1, 0.3, 0]), "delta", 0.9, 0.964286, [0.9, 0.3, 0.1]),
        (([1, 2], [1, 1]), "delta", 0.7, 0.666667, [1, 1]),
        (([5], [0.3]), "delta", 0.5, 1, [0.3]),
        (([2, 2, 3], [0.5] * 3), "delta", 0.9, 3 / 7, [0.5] * 3),  # its algorithm gives -0.15
    ],
)
def test_reference_values(group, kind, fidelity, beta, rule):
    best = optimal_rule(*group, fidelity=fidelity, kind=kind)
    assert best.beta == pytest.approx(beta, abs=1e-6)
    assert best.rule == pytest.approx(rule, abs=1e-6)


def test_confidence_uncertainty_and_bounds():
    assert maximum_confidence(*MEN) == pytest.approx(0.72)
    assert minimum_uncertainty(*MEN) == pytest.approx(-math.log(0.72))
    assert maximum_confidence([12, 5, 3], [0.5, 0, 0.5]) == pytest.approx(0.8)
    low, high = fidelity_bounds([0.1, 0.5, 0.95], fidelity=0.8, kind="alpha")
    assert low == pytest.approx([0.08, 0.4, 0.9375])
    assert high == pytest.approx([0.125, 0.6, 0.96])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("outcomes", "trials"), [(2, 100), (3, 8), (4, 4)])
def test_the_rule_attains_beta_and_an_lp_finds_none_better(kind, outcomes, trials):
    rng = np.random.default_rng(outcomes)
    for _ in range(trials):
        (mass, rule), fidelity = random_group(rng, outcomes), random_fidelity(rng)
        best = optimal_rule(mass, rule[:, 0] if outcomes == 2 else rule, fidelity, kind=kind)
        assert_attained(best, mass, rule, fidelity, kind, 1e-12 if outcomes == 2 else 1e-9)
        assert not lp_finds_a_rule(mass, rule, fidelity, kind, best.beta - 1e-7)
        assert best.prior - 1e-12 <= best.beta <= maximum_confidence(mass, rule) + 1e-12


@pytest.mark.parametrize(("outcomes", "count"), [(2, 60), (3, 6)])
def test_shuffled_groups_are_solved_as_if_alone(outcomes, count):
    rng = np.random.default_rng(0)
    parts = [random_group(rng, outcomes) for _ in range(count)]
    mass, rule = (np.concatenate(each) for each in zip(*parts, strict=True))
    numbers = np.repeat(np.arange(count), [len(each) for each, _ in parts])
    alone = [optimal_rule(*part).beta for part in parts]
    order = rng.permutation(len(mass))
    for labels in (2 * numbers, numbers - 10**12, np.char.zfill(numbers.astype(str), 2)):
        best = optimal_rule(mass[order], rule[order], groups=labels[order])
        assert best.group_betas == pytest.approx(alone, abs=1e-8)
        for number, beta in enumerate(alone):
            rows = numbers[order] == number
            assert maximum_confidence(mass[order][rows], best.rule[rows]) == pytest.approx(beta)


@pytest.mark.parametrize("scale", [1e-310, 1e-9, 1e307])
def test_the_scale_of_the_masses_does_not_matter(scale):
    assert optimal_rule(np.array(WOMEN[0]) * scale, WOMEN[1]).beta == pytest.approx(0.675)


def test_three_outcomes():
    best = optimal_rule([2, 1], [[0.5, 0, 0.5], [0, 1, 0]], fidelity=0.8)
    assert best.beta == pytest.approx(8 / 9)
    assert optimal_rule([1, 1, 1], np.eye(3), fidelity=0.9).beta == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("group", "kind", "beta", "fidelity"),
    [
        (WOMEN, "delta", 0.6, 0.727273),
        (WOMEN, "delta", 0.675, 0.9),
        (WOMEN, "delta", 0.7, 0.929688),
        (MEN, "delta", 0.6, 0.852941),
        (MEN, "delta", 0.675, 0.945652),
        (MEN, "delta", 0.7, 0.975962),
        (MEN, "delta", 0.72, 1),
        (WOMEN, "alpha", 0.7, 0),
        (MEN, "alpha", 0.7, 0.897959),
    ],
)
def test_the_inverse_has_its_reference_values(group, kind, beta, fidelity):
    best = greatest_fidelity(*group, beta=beta, kind=kind)
    assert best.fidelity == pytest.approx(fidelity, abs=1e-6)
    assert maximum_confidence(group[0], best.rule) <= beta + 1e-12


@pytest.mark.parametrize(("outcomes", "trials"), [(2, 60), (3, 6)])
def test_the_inverse_agrees_with_one_lp(outcomes, trials):
    rng = np.random.default_rng(1)
    for _ in range(trials):
        mass, rule = random_group(rng, outcomes)
        beta, size = rng.uniform(mass.max() / mass.sum(), 1), rule.size
        # Minimise the largest change s, the last variable.
        rows = np.vstack([privacy_rows(mass, outcomes, beta), np.eye(size), -np.eye(size)])
        least = linprog(
            np.r_[np.zeros(size), 1],
            A_ub=np.c_[rows, np.repeat([0, -1, -1], size)],
            b_ub=np.r_[np.zeros(size), rule.ravel(), -rule.ravel()],
            A_eq=np.c_[np.kron(np.eye(len(mass)), np.ones(outcomes)), np.zeros(len(mass))],
            b_eq=np.ones(len(mass)),
        )
        best = greatest_fidelity(mass, rule, beta=beta)
        assert best.fidelity == pytest.approx(1 - least.fun, abs=1e-7)
        assert maximum_confidence(mass, best.rule) <= beta + 1e-8


def test_the_inverse_leaves_a_safe_group_alone_and_refuses_less_than_the_prior():
    both = WOMEN[0] + MEN[0], WOMEN[1] + MEN[1]
    best = greatest_fidelity(*both, beta=0.75, groups=list("FFFMMM"))
    assert best.rule[3:] == pytest.approx(MEN[1])
    assert best.fidelity == greatest_fidelity(*WOMEN, beta=0.75).fidelity
    with pytest.raises(TransparencyError, match=r"at least 0\.6,"):
        greatest_fidelity(*both, beta=0.59, groups=list("FFFMMM"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("outcomes", [2, 3])
def test_the_curve_rises_from_the_prior_to_the_unprotected_confidence(kind, outcomes):
    rng = np.random.default_rng(2)
    mass, rule = rng.uniform(1, 2, 12), rng.dirichlet(np.ones(outcomes), 12)
    options = {"kind": kind, "groups": np.arange(12) % 3}
    curve = trade_off(mass, rule, fidelities=[0, 0.5, 0.9, 1], **options)
    best = optimal_rule(mass, rule, 0.9, **options)
    unprotected = maximum_confidence(mass, rule, groups=options["groups"])
    assert curve[[0, 2, 3]] == pytest.approx([best.prior, best.beta, unprotected], abs=1e-5)
    assert (np.diff(curve) > -1e-5).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mass": [1, -1]}, r"mass\[1\] is -1"),
        ({"mass": [1, math.inf]}, r"mass\[1\] is inf"),
        ({"mass": [0, 0]}, "Every mass is 0"),
        ({"mass": [1, 0], "groups": [0, 1]}, "group of record 1"),
        ({"mass": [1, 2, 3]}, "each of the 2 records"),
        ({"mass": ["a", "b"]}, "real numbers"),
        ({"mass": [], "rule": []}, "an entry for each record"),
        ({"rule": [0, math.nan]}, r"rule\[1\] is nan"),
        ({"rule": [0, 1.5]}, "from 0 to 1"),
        ({"rule": [[0.5, 0.2, 0.2], [1, 0, 0]]}, "sums to 0.9"),
        ({"rule": [[1], [0, 1]]}, "real numbers"),
        ({"fidelity": 90}, "from 0 to 1"),
        ({"fidelity": math.nan}, "from 0 to 1"),
        ({"fidelity": "0.9"}, "must be a number"),
        ({"kind": "beta"}, "'delta' or 'alpha'"),
        ({"groups": [1]}, "2 labels"),
        ({"groups": np.array([1, "a"], object)}, "2 labels"),
        ({"mass": np.ones(5000), "rule": np.full((5000, 4), 0.25)}, "the limit"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, message):
    with pytest.raises(TransparencyError, match=message):
        optimal_rule(**{"mass": [1, 2], "rule": [0, 1]} | changes)


def test_the_benchmark_agrees_with_highs(monkeypatch, capsys):
    script = Path(__file__).parents[2] / "scripts" / "bench_transparency.py"
    monkeypatch.setattr(sys, "argv", [script.name, "--records", "500", "--sample", "3"])
    runpy.run_path(str(script), run_name="__main__")
    heading, _, row = capsys.readouterr().out.splitlines()
    assert "extrapolated" in heading
    assert float(row.split("|")[-2]) < 2e-6
