import numpy as np
import pytest

from fedmeta.transparency import attacks, qii
from fedmeta.transparency.inputs import Groups, by_outcome

MASS = np.array([139.0, 9, 2, 117, 18, 5])
RULE = np.array([0, 0, 1, 0, 0.5, 1])
CENSUS = np.array([[0.931, 0.057, 0.012], [0.842, 0.123, 0.035]])
GENDER, INCOME = Groups.of([0, 0, 0, 1, 1, 1], 6), Groups.of([0, 1, 2] * 2, 6)


def test_the_true_rule_gives_top_incomes_away():
    men = attacks.confidences(MASS, RULE, GENDER)[5, 0]
    assert men == pytest.approx(5 / 14)
    assert attacks.confidences(CENSUS.ravel(), RULE, GENDER)[5, 0] == pytest.approx(
        0.3627, abs=1e-4
    )
    found = attacks.infer(MASS, RULE, RULE, GENDER)
    assert (found.confidence, found.hit_rate, found.rule_error) == (1, 1, 0)
    assert found.overall_hit_rate == pytest.approx((139 + 2 + 117 + 9) / 290)


def test_a_guess_believed_at_beta_can_be_right_every_time():
    mass, one = np.array([12.0, 5, 3]), Groups.of(None, 3)
    found = attacks.infer(mass, RULE[:3], np.array([0.1, 0.02, 0.9]), one)
    assert (found.confidence, found.hit_rate) == pytest.approx((0.675, 1))


def test_hit_rates_agree_with_a_simulated_population():
    rng = np.random.default_rng(0)
    mass, true, believed = rng.uniform(1, 2, 6), rng.random(6), rng.random(6)
    record = rng.choice(6, 200_000, p=mass / mass.sum())
    approved = rng.random(len(record)) < true[record]
    guesses = [(mass * rates).reshape(2, 3).argmax(axis=1) for rates in (1 - believed, believed)]
    right = np.array(guesses)[approved.astype(int), record // 3] == record % 3
    found = attacks.infer(mass, true, believed, GENDER)
    assert found.overall_hit_rate == pytest.approx(right.mean(), abs=0.005)


@pytest.mark.parametrize(
    ("shares", "rate", "expected"),
    [
        (CENSUS, 0.0133, [0, 0.006744, 1.076301]),
        (CENSUS, 2 / 150, [0, 0.008992, 1.068401]),
        (MASS.reshape(2, 3) / [[150], [140]], 2 / 150, [0, 0, 1]),
    ],
)
def test_fairness_measures_give_the_rule_away(shares, rate, expected):
    women, men = attacks.rule_from_fairness(shares, np.array([rate, 0.1]), np.array([0, 0.5, 0]), 0)
    assert women == pytest.approx(expected, abs=1e-6)
    assert men - women == pytest.approx([0, 0.5, 0])


def test_the_fairness_attack_recovers_whichever_rule_was_measured():
    assert attacks.fairness_attack(MASS, RULE, RULE, GENDER, INCOME).rule_error == 0
    announced = np.array([0.1, 0.1, 0.9, 0.1, 0.4, 0.9])
    after = attacks.fairness_attack(MASS, RULE, announced, GENDER, INCOME)
    assert after.rule_error == pytest.approx(0.1)


def test_the_audits_influences_are_qii():
    rows, rule = np.column_stack([GENDER.codes, INCOME.codes]), RULE.reshape(2, 3)
    expected = [
        qii(lambda x: rule[x[:, 0], x[:, 1]], rows, columns=[1], subset=one, mass=MASS)
        for one in np.eye(6, dtype=bool)
    ]
    assert attacks.private_influences(MASS, RULE, GENDER, INCOME)[0] == pytest.approx(expected)


def test_influences_pin_the_rule_to_within_what_its_gap_leaves_open():
    rng = np.random.default_rng(0)
    for rule in [RULE, *rng.random((50, 6))]:
        influences = attacks.private_influences(MASS, rule, GENDER, INCOME)
        error = abs(attacks.rule_from_influences(*influences, GENDER) - rule)
        gap = np.ptp(rule.reshape(2, 3), axis=1)[GENDER.codes]
        assert (error <= (1 - gap) / 2 + 1e-9).all()


def band(announced, edge):
    return attacks.Band(by_outcome(np.array(announced)), by_outcome(np.array(edge)), 0.05)


def test_known_counts_give_the_fraction_within_a_step_of_the_edge():
    found = band([0.45, 0.85, 0.31], [0.35, 0.95, 0.21]).whole_people(np.array([21, 11, 7]))
    assert found[:, 0] == pytest.approx([8 / 21, 10 / 11, 2 / 7])


def test_simple_fractions_need_no_counts():
    found = band([0.4, 0.6, 0.3], [0.3, 0.7, 0.19]).simple_fractions()
    assert found[:, 0] == pytest.approx([1 / 3, 2 / 3, 1 / 5])


@pytest.mark.parametrize(
    ("true", "recovered"),
    [([0, 1], 1), ([0.02, 0.99], 1), ([0.3, 0.99], 0.5), ([0.004, 0.02], 0)],
)
def test_rounding_recovers_a_record_with_few_exceptions_unless_all_have_few(true, recovered):
    guess = attacks.round_to_certainty(by_outcome(np.array(true)))
    found = attacks.infer(np.ones(2), np.array(true), guess, Groups.of(None, 2))
    assert found.recovered == recovered
