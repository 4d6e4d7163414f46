"""The words for runs other than the thesis's."""

import pytest

from fedmeta.config.schema import Config
from fedmeta.config.sections import AttackConfig, DefenseConfig
from fedmeta.learning.settings import AlgorithmConfig
from fedmeta.reports.rounds import Rejections, rejections
from fedmeta.reports.verdict import judge
from fedmeta.storage.migrations import upgraded_line


def rows_of(adapter="finetune", **models):
    return [
        {"model": model, "adapter": adapter, "case": "b", "shots": 10}
        | {"accuracy": accuracy, "accuracy_interval": [accuracy - 0.03, accuracy + 0.03]}
        | {"backdoor_heldout": share, "backdoor_heldout_interval": [share - 0.05, share + 0.05]}
        for model, (accuracy, share) in models.items()
    ]


def line(number, clients, screened=(), failed=()):
    reasons = {str(client): "why" for client in (*screened, *failed)}
    some = {"screened": list(screened)} if screened else {}
    return {"round": number, "clients": clients, "rejected": reasons} | some


def test_another_algorithm_is_judged_by_its_own_adapter():
    config = Config(algorithm=AlgorithmConfig(name="prototypical", adapter="prototypes"))
    rows = rows_of("prototypes", clean=(0.9, 0.1), poisoned=(0.9, 0.8))
    rows += rows_of(clean=(0.3, 0.2), poisoned=(0.3, 0.2))
    verdict = judge(config, rows)
    assert verdict.headline == "The backdoor took hold."
    assert "fine-tun" not in " ".join(verdict.findings)


@pytest.mark.parametrize(
    ("attack", "accuracy", "said"),
    [
        ("sign_flip", 0.2, "The attack lowered accuracy from 90.0% to 20.0%."),
        (
            "alie",
            0.88,
            "The attack did not clearly lower accuracy, which went from 90.0% to 88.0%.",
        ),
        ("honest", 0.9, "No client attacked."),
        ("honest", 0.7, "No client attacked, and accuracy fell from 90.0% to 70.0%."),
    ],
)
def test_without_a_backdoor_accuracy_decides(attack, accuracy, said):
    rows = rows_of(clean=(0.9, 0.1), poisoned=(accuracy, 0.9))
    assert judge(Config(attack=AttackConfig(name=attack)), rows).headline == said


def test_rejections_count_updates_by_who_attacked_in_their_round():
    config = Config(defense=DefenseConfig(name="krum"), attack=AttackConfig(stay=True))
    # Client 3 attacks in round 26 alone, and the defence is off until then.
    lines = [line(25, [0, 1, 2, 3]), line(26, [0], [1, 3], failed=[2]), line(27, [0, 1, 2], [3])]
    assert rejections(config, lines) == (Rejections(2, 6), Rejections(1, 1))
    verdict = judge(config, rows_of(clean=(0.9, 0.1), poisoned=(0.9, 0.1)), lines)
    assert verdict.headline == (
        "The attack did not plant a clear backdoor against krum. "
        "The server rejected 33.3% of benign updates."
    )

    config.attack.name = "honest"
    assert rejections(config, lines) == (Rejections(3, 7), Rejections(0, 0))
    config.defense.pretrain = True
    assert rejections(config, lines)[0] == Rejections(3, 11)
    assert rejections(Config(), lines)[0].share is None


def test_lines_without_screened_tell_of_max_norm_by_their_reason():
    config = Config()
    config.aggregation.max_norm = 5
    reasons = {"1": "it timed out", "3": "its update's norm, 70, exceeds 5"}
    lines = [upgraded_line({"round": 26, "clients": [0, 2], "rejected": reasons})]
    assert rejections(config, lines) == (Rejections(0, 2), Rejections(1, 1))
