"""The figures that a report leads with."""

from fedmeta.config.schema import Config
from fedmeta.config.sections import AttackConfig
from fedmeta.reports.gain import Gain


def lines(*, alone=0.8, shared=0.9, sanitized=0.89, attack="boosted", boosts=(4.0,)):
    rows = [
        {"model": model, "adapter": adapter, "case": "b", "shots": 10}
        | {"accuracy": accuracy, "accuracy_interval": [accuracy - 0.02, accuracy + 0.02]}
        | {"backdoor_heldout": success, "main_accuracy": 1 - accuracy / 10}
        for model, adapter, accuracy, success in [
            ("clean", "finetune", 0.95, 0.1),
            ("clean", "sanitize", 0.94, 0.3),
            ("poisoned", "finetune", shared, 0.97),
            ("poisoned", "sanitize", sanitized, 0.12),
            ("poisoned", "scratch", 0.1, 0.2),
            ("poisoned", "local_only", alone, 0.2),
        ]
    ]
    config = Config(attack=AttackConfig(name=attack))
    return Gain.of(config, rows, list(boosts)).lines()


def test_the_gain_is_measured_from_the_best_control_to_the_poisoned_model():
    assert lines() == [
        "Accuracy: 80.0% alone, 90.0% shared, 89.0% sanitized. Chance is 20.0%.",
        "On a client's own classes: 92.0% alone, 91.0% shared, 91.1% sanitized.",
        "Gain kept: 90% of what federating adds to a client alone.",
        "Backdoor success: 97.0% before sanitizing (clean model: 10.0%), 12.0% after (clean "
        "model: 30.0%). The attack's boost was 4.",
    ]


def test_no_gain_is_claimed_where_the_intervals_overlap():
    said = " ".join(lines(alone=0.88))
    assert "Federating did not clearly help" in said
    assert "Federating did not help" in " ".join(lines(alone=0.99))
    assert "Gain kept" not in said


def test_a_model_at_chance_is_named():
    assert "The shared model is not clearly above chance" in " ".join(lines(shared=0.21))
    assert "above chance" not in " ".join(lines(shared=0.23))


def test_boosts_that_differ_by_round_are_a_range():
    assert lines(boosts=[4.2, 3.9, 4.0])[-1].endswith("boost was 3.9 to 4.2.")


def test_an_attack_with_no_backdoor_has_no_success():
    assert not [line for line in lines(attack="sign_flip") if "Backdoor" in line]
