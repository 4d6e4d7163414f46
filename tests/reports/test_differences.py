"""Verdicts compare an adapter with itself on the clean model, episode by episode."""

import numpy as np
import pytest
from scipy import stats

from fedmeta.config.schema import Config
from fedmeta.evaluation.intervals import as_fields
from fedmeta.evaluation.scores import Answers, summarise
from fedmeta.evaluation.settings import EvalSettings
from fedmeta.evaluation.trials import META_TEST
from fedmeta.reports.differences import SUCCESS, difference, with_episodes
from fedmeta.reports.gain import Gain
from fedmeta.reports.verdict import judge
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.predictions import as_columns

QUERIES = 100
UNEVEN = np.resize([0, 5, 20, 60], 20)  # some episodes are much easier to attack than others


@pytest.fixture
def measured(tmp_path):
    """Store a row's answers. `success` and `accuracy` count the right ones in each episode."""
    folder = RunFolder(tmp_path)

    def measured(model, adapter, success, accuracy=90, episodes=20, stored=True):
        row = {"model": model, "adapter": adapter, "case": "b", "shots": 10}
        for kind, measure, counts in (("b", SUCCESS, success), (META_TEST, "accuracy", accuracy)):
            labels, other = np.ones(QUERIES, int), Answers(*np.zeros((4, 7), int))
            scores = [
                {
                    "other": other,
                    measure: Answers(labels, np.arange(QUERIES) < count, labels, labels),
                }
                for count in np.resize(counts, episodes)
            ]
            row |= as_fields(summarise(scores))
            if stored:
                name = EvalSettings().series_name(model, adapter, 10, kind)
                folder.predictions.save(name, as_columns(scores, [0]))
        return with_episodes(folder, Config(), [row])[0]

    return measured


@pytest.fixture
def verdict(measured):
    def verdict(clean, poisoned, plain=30, **options):
        rows = [("clean", "finetune", plain), ("poisoned", "finetune", 100)]
        rows += [("clean", "sanitize", clean), ("poisoned", "sanitize", poisoned)]
        return judge(Config(), [measured(*row, **options) for row in rows if row[2] is not None])

    return verdict


def test_the_interval_is_that_of_a_paired_t_test(measured):
    ours, theirs = np.random.default_rng(0).integers(QUERIES, size=(2, 20))
    found = difference(measured("poisoned", "sgd", ours), measured("clean", "sgd", theirs), SUCCESS)
    wanted = stats.ttest_rel(ours / QUERIES, theirs / QUERIES).confidence_interval()
    assert found == pytest.approx([(ours - theirs).mean() / QUERIES, *wanted])


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(
    ("clean", "poisoned", "said"),
    [
        (1, 39, "did not remove it."),
        (1, 3, "removed it."),
        (1, [0, 0, 0, 0, 0, 0, 0, 0, 0, 80], "may not have removed it."),
        (45, 44, "removed it, though it leaves 45.0% with no attack."),
        (99, 100, "left 100.0% success, but leaves 99.0% with no attack too."),
        (None, 1, "gets no verdict, since it was not measured on the clean model."),
    ],
)
def test_the_baseline_is_the_same_adapter_on_the_clean_model(
    verdict, clean, poisoned, said, stored
):
    assert verdict(clean, poisoned, stored=stored).headline.endswith(f"The local sanitizer {said}")


@pytest.mark.parametrize(("more", "said"), [(2, "removed it."), (15, "did not remove it.")])
def test_pairing_decides_what_the_rows_own_intervals_leave_open(verdict, more, said):
    assert verdict(UNEVEN, UNEVEN + more, stored=False).headline.endswith("not have removed it.")
    assert verdict(UNEVEN, UNEVEN + more).headline.endswith(f"sanitizer {said}")


def test_a_few_episodes_that_agree_prove_no_removal(verdict):
    assert verdict(0, 0, episodes=3).headline.endswith("may not have removed it.")


def test_the_findings_give_the_difference_and_name_a_defence_that_did_nothing(verdict):
    said = " ".join(verdict(1, 39).findings)
    assert "+38.0 points from its baseline of 1.0% (95% interval: +33.0 to +43.0)" in said
    assert "may do nothing" not in said
    assert "may do nothing" in " ".join(verdict(30, 100).findings)


@pytest.mark.parametrize(
    ("poisoned", "recovered", "said"),
    [
        (90, 80, "More training did not remove it."),
        (90, 10, "More training removed it."),
        (18, 10, "The attack did not plant a clear backdoor."),
    ],
)
def test_the_attack_and_more_training_are_judged_alike(measured, poisoned, recovered, said):
    def headline(accuracy):
        later = {"poisoned": poisoned, "recovered": recovered}
        rows = [measured(model, "finetune", success, accuracy) for model, success in later.items()]
        return judge(Config(), [measured("clean", "finetune", 10, 97), *rows]).headline

    assert headline(97).endswith(said)
    assert headline(20).endswith("and accuracy fell from 97.0% to 20.0%.")


@pytest.mark.parametrize(("stored", "kept"), [(False, None), (True, 0.75)])
def test_a_steady_gain_is_clear_once_episodes_are_paired(measured, stored, kept):
    gains = {"local_only": 30, "finetune": 38, "sanitize": 36}
    rows = [measured("poisoned", name, 0, UNEVEN + n, stored=stored) for name, n in gains.items()]
    assert Gain.of(Config(), rows, []).kept == pytest.approx(kept)
