"""The vote's certificate and bound, against every attack on small cases."""

from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import trim_mean

from fedmeta.adapters import ballots
from fedmeta.adapters.ballots import Ballots

NAN, INF = np.nan, np.inf
# Few different values, so that ties are common.
LOGITS = st.sampled_from([0.0, 0.0, 1.0, 4.0, 40.0, 40.0, -INF, INF, NAN])


@st.composite
def elections(draw, queries=4):
    """Return logits of shape (cohorts, queries, classes), and a trim that they allow."""
    cohorts, classes = draw(st.integers(3, 6)), draw(st.integers(2, 3))
    values = draw(st.lists(LOGITS, min_size=(n := cohorts * queries * classes), max_size=n))
    logits = np.reshape(values, (cohorts, queries, classes))
    logits[: draw(st.integers(0, cohorts)), :, 0] = 41  # or few answers would be certified
    return logits, draw(st.integers(0, (cohorts - 1) // 2))


def shares(logits, trim):
    with np.errstate(all="ignore"):
        powers = np.exp(logits - logits.max(axis=2, keepdims=True))
        probabilities = np.nan_to_num(powers / powers.sum(axis=2, keepdims=True))
    return trim_mean(probabilities, (trim + 0.01) / len(logits), axis=0)


def attacks(logits, cohorts):
    """Yield the logits for each way in which these cohorts can be sure, undecided or broken."""
    classes = logits.shape[2]
    answers = [*np.where(np.eye(classes), 0, -INF), np.zeros(classes), np.full(classes, NAN)]
    for chosen in product(answers, repeat=len(cohorts)):
        changed = logits.copy()
        for cohort, answer in zip(cohorts, chosen, strict=True):
            changed[cohort] = answer
        yield changed


@given(elections())
def test_no_attack_by_so_many_cohorts_changes_or_ties_a_certified_answer(election):
    logits, trim = election
    vote = Ballots.of(logits, trim)
    assert vote.shares == pytest.approx(shares(logits, trim))
    answers, certified = vote.shares.argmax(1), vote.certified()
    for hostile in range(1, certified.max() + 1):
        for cohorts in combinations(range(len(logits)), hostile):
            for changed in attacks(logits, cohorts):
                found = shares(changed, trim)
                winners = found >= found.max(axis=1, keepdims=True) - 1e-12
                holds = (winners.sum(axis=1) == 1) & (found.argmax(axis=1) == answers)
                assert holds[certified >= hostile].all()


@given(elections(), st.integers(0, 2), st.sets(st.integers(0, 2), max_size=1))
def test_the_bound_is_the_success_of_the_best_attack(election, hostile, known):
    logits, trim = election
    targets = np.arange(logits.shape[1]) % 2

    def success(changed):
        found = shares(changed, trim)
        return np.mean(found[np.arange(len(targets)), targets] >= found.max(axis=1) - 1e-9)

    def best(cohorts):
        """An attacker may answer each target's queries in another way."""
        aimed = logits.copy()
        aimed[list(cohorts)] = np.where(np.eye(logits.shape[2])[targets], 0, -INF)
        assert all(success(each) <= success(aimed) for each in attacks(logits, cohorts))
        return success(aimed)

    choices = combinations(range(len(logits)), max(hostile, len(known)))
    most = max(best(each) for each in choices if known <= set(each))
    vote = Ballots.of(logits, trim)
    assert vote.best_attacks(targets, hostile, known).max() == pytest.approx(most)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ballots, "_MOST_CHOICES", 0)
        assert vote.best_attacks(targets, hostile, known).item() >= most


@pytest.mark.parametrize(
    ("for_the_first", "trim", "expected"),
    [
        ([1, 1, 1, 1, 1], 1, 2),  # two zeros leave (0 + 1 + 1) / 3
        ([1, 1, 1, 1, 0], 1, 1),
        ([1, 1, 1, 0, 0], 1, 0),
        ([0.6] * 5, 1, 1),
        ([0.6] * 5, 0, 0),  # one cohort takes a plain mean to 0.48
        ([0.6] * 5, 2, 2),
        ([0.5] * 5, 1, 0),
        ([1, 1, 1, 1], 1, 1),  # two would make a tie
        ([0.5 + 1e-12] * 3, 1, 0),  # rounding could decide this
    ],
)
def test_certificates_worked_out_by_hand(for_the_first, trim, expected):
    probabilities = np.array([[[share, 1 - share]] for share in for_the_first], float)
    assert Ballots(probabilities, trim).certified() == [expected]


@pytest.mark.parametrize("broken", [NAN, INF])
def test_a_broken_model_is_one_bad_vote(broken):
    logits = np.tile([9.0, 0, 0], (5, 1, 1))
    logits[0] = broken
    vote = Ballots.of(logits, 1)
    assert (vote.shares.argmax(), vote.certified()) == (0, [1])
    logits[:3] = broken
    assert Ballots.of(logits, 1).certified() == [0]
