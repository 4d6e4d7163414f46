"""Client-level DP training: the average, its accounting, and rounds that are drawn once."""

import math
import shutil
import time

import numpy as np
import pytest
from scipy import optimize, stats

from fedmeta.config.sweeps import compose_sweep
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation
from fedmeta.experiment.planning import plan_jobs
from fedmeta.federation.defenses.base import Updates
from fedmeta.federation.defenses.dp import SecretMean, SeededMean
from fedmeta.federation.server.accounting import account, epsilon_of
from fedmeta.federation.server.settings import DPConfig
from fedmeta.learning.choice import create_engine
from fedmeta.models.conv4 import Conv4
from fedmeta.privacy import BudgetError, Ledger
from fedmeta.storage.checkpoints import load_checkpoint
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.released_rounds import ReleasedRounds

MODEL = Conv4(5)
LENGTH = math.sqrt(MODEL.parameters)  # of an update that moves every weight by 1


def seeded(clip=1.0, noise=0.0, clients=3, per_round=3, seed=0):
    settings = {"clients": clients, "per_round": per_round, "seed": seed}
    return SeededMean(clip=clip, noise_multiplier=noise, **settings)


def secret(clients=3, per_round=3):
    return SecretMean(clip=0.5, noise_multiplier=3, clients=clients, per_round=per_round)


def mean_of(aggregator, changes, examples=None, round_number=1):
    updates = Updates(
        changes=changes,
        clients=range(len(changes)),
        examples=examples or [1] * len(changes),
        weights=np.zeros(changes.shape[1], np.float32),
        round_number=round_number,
        rng=np.random.default_rng(0),
        memory={},
        server_update=None,
    )
    return aggregator.aggregate(updates).change


def noise_of(aggregator, size, round_number=1):
    return mean_of(aggregator, np.zeros((0, size), np.float32), round_number=round_number)


def test_updates_are_clipped_and_weigh_the_same_whatever_they_claim(federate, sites):
    (outcome,) = federate(sites, aggregator=seeded(clip=2 * LENGTH))
    assert outcome.weights == pytest.approx((1 + 2 + 2) / 3)


def test_a_failed_or_screened_update_counts_as_zero_over_the_same_denominator(federate, sites):
    sites[0].change = np.nan
    (outcome,) = federate(sites, aggregator=seeded(clip=9 * LENGTH), max_norm=2.5 * LENGTH)
    assert outcome.weights == pytest.approx(2 / 3)
    aggregate = outcome.aggregate
    assert (aggregate.accepted, [*aggregate.failed], [*aggregate.screened]) == ([1], [0], [2])


@pytest.mark.slow
def test_a_slow_client_is_not_cut_off_by_the_speed_of_others(federate, sites):
    def around(client, message, answer):
        if client == 2 and message.metadata.message_type == "train":
            time.sleep(0.6)
        return answer()

    (outcome,) = federate(sites, around, aggregator=seeded(), min_replies=1, patience=(None, 0.01))
    assert outcome.aggregate.accepted == [0, 1, 2]


def test_only_sampled_clients_are_asked_and_an_empty_round_still_gets_noise(federate, sites):
    asked = []

    def around(client, message, answer):
        asked.extend([client] * (message.metadata.message_type == "train"))
        return answer()

    outcomes = federate(
        sites, around, rounds=20, per_round=1, aggregator=seeded(noise=1, per_round=1)
    )
    cohorts = [outcome.aggregate.accepted for outcome in outcomes]
    assert sorted(asked) == sorted(client for cohort in cohorts for client in cohort)
    assert [] in cohorts
    assert max(map(len, cohorts)) > 1
    steps = np.diff([0 * outcomes[0].weights, *(each.weights for each in outcomes)], axis=0)
    assert steps[cohorts.index([])].std() == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e30])
def test_replacing_a_client_moves_the_sum_by_twice_the_clip_at_most(scale):
    rng = np.random.default_rng(0)
    changes = (scale * rng.normal(size=(3, 50))).astype(np.float32)
    one = mean_of(seeded(clip=0.3), changes)
    other = mean_of(seeded(clip=0.3), changes * np.float32([[1], [-1], [1]]), [1, 10**9, 1])
    moved = 3 * np.linalg.norm(one - other)
    assert moved <= 0.6
    assert moved == pytest.approx(0.6 if scale >= 1 else 2 * np.linalg.norm(changes[1]))


@pytest.mark.parametrize("average", [secret(9, 4), seeded(0.5, 3, 9, 4)])
def test_the_noise_is_gaussian_with_the_accounted_deviation(average):
    noise = noise_of(average, 6000)
    assert stats.kstest(noise, stats.norm(scale=3 * 0.5 / 4).cdf).pvalue > 1e-6
    assert abs(np.corrcoef(noise, noise_of(average, 6000, 2))[0, 1]) < 0.08


@pytest.mark.parametrize("average", [secret(50, 10), seeded(clients=50, per_round=10)])
def test_sampling_is_poisson(average):
    cohorts = [average.sample(number, range(50)) for number in range(1500)]
    sizes = list(map(len, cohorts))
    assert np.mean(sizes) == pytest.approx(10, abs=0.45)
    assert np.var(sizes) == pytest.approx(50 * 0.2 * 0.8, abs=2)
    assert np.bincount(np.concatenate(cohorts).astype(int)) == pytest.approx(300, abs=100)


def test_secret_sampling_and_noise_never_repeat():
    assert secret(200, 100).sample(1, range(200)) != secret(200, 100).sample(1, range(200))
    assert (noise_of(secret(), 9) != noise_of(secret(), 9)).all()


@pytest.mark.parametrize(("noise", "rounds"), [(1, 1), (8, 30), (0.5, 4)])
def test_without_sampling_epsilon_is_that_of_one_gaussian_of_twice_the_clip(noise, rounds):
    mu, cdf = 2 * math.sqrt(rounds) / noise, stats.norm.cdf

    def excess(epsilon):
        return cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * cdf(-mu / 2 - epsilon / mu) - 1e-5

    exact = optimize.brentq(excess, 0, 200)
    assert exact <= epsilon_of(noise, rounds, 1, 1e-5) <= exact * 1.002


def test_with_sampling_epsilon_matches_the_integral_for_opposite_updates():
    rate, noise, delta = 0.2, 1.0, 1e-5
    x, step = np.linspace(-15, 15, 300_001, retstep=True)
    absent, up, down = (stats.norm(mean, noise).pdf(x) for mean in (0, 1, -1))
    one, other = ((1 - rate) * absent + rate * each for each in (up, down))
    exact = optimize.brentq(
        lambda epsilon: np.maximum(one - math.exp(epsilon) * other, 0).sum() * step - delta, 0, 20
    )
    assert exact <= epsilon_of(noise, 1, rate, delta) <= exact * 1.002


@pytest.mark.slow
def test_the_noise_is_the_least_that_gives_the_target():
    settled = account(DPConfig("gaussian", epsilon=3), 10, 0.25)
    noise = settled.noise_multiplier
    assert epsilon_of(noise, 10, 0.25, 1e-5) <= settled.epsilon == 3
    assert epsilon_of(0.995 * noise, 10, 0.25, 1e-5) > 3


def test_a_released_round_is_handed_back_and_an_earlier_one_refused(federate, sites, tmp_path):
    released = ReleasedRounds(tmp_path / "rounds" / "run.safetensors", MODEL)
    options = {"release": released.release, "max_norm": 2.5 * LENGTH}
    (first,) = federate(sites, aggregator=seeded(noise=1, seed=1), **options)
    again, _ = federate(sites, aggregator=seeded(noise=1, seed=2), rounds=2, **options)
    assert np.array_equal(first.weights, again.weights)
    assert first.aggregate == again.aggregate
    with pytest.raises(RunError, match="Round 2 of this run was released"):
        federate(sites, aggregator=seeded(noise=1), **options)


@pytest.fixture
def quick_noise(monkeypatch):
    """Unseeded, like OpenDP's sampler, which takes seconds for a whole model."""

    def gaussian(values, sigma):
        return np.random.default_rng().normal(values, sigma)

    monkeypatch.setattr("fedmeta.privacy.samplers.gaussian", gaussian)


@pytest.mark.usefixtures("no_report", "quick_noise")
@pytest.mark.slow
def test_a_resumed_run_pays_once_and_keeps_the_round_that_a_kill_cut_off(
    run, monkeypatch, tmp_path
):
    ledger, lost = tmp_path / "ledger.json", []

    def killed(path, model, checkpoint, note):
        lost.append(checkpoint.weights)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("fedmeta.experiment.recorder.save_checkpoint", killed)
        with pytest.raises(KeyboardInterrupt):
            run(
                "dp=gaussian", "dp.noise_multiplier=3", "pretrain.rounds=1", f"ledger.path={ledger}"
            )
    folder, copy = RunFolder(tmp_path / "run0"), shutil.copytree(tmp_path / "run0", tmp_path / "b")

    (moved := tmp_path / "elsewhere").mkdir()
    for path in tmp_path.glob("ledger.json*"):
        shutil.move(path, moved)
    with pytest.raises(RunError, match=r"ledger.*is missing"):
        simulation.resume(folder.path, [], Progress())
    found = [f"ledger.path={moved / ledger.name}"]
    result = simulation.resume(folder.path, found, Progress())

    assert np.array_equal(load_checkpoint(folder.checkpoint("clean"), MODEL).weights, lost[0])
    (entry,) = Ledger(moved / ledger.name).entries()
    assert entry.epsilon == result.summary["dp"]["epsilon"] == epsilon_of(3, 3, 1, 1e-5)
    other = Ledger.create(tmp_path / "other.json", epsilon=99, delta=0.1)
    with pytest.raises(RunError, match="not the run's ledger"):
        simulation.resume(copy, [f"ledger.path={other.path}"], Progress())
    assert not other.entries()
    with pytest.raises(RunError, match="never drawn twice"):
        simulation.resume(copy, found, Progress())


@pytest.mark.usefixtures("no_report", "quick_noise")
def test_a_failed_attack_does_not_cost_a_run_its_released_rounds(run, monkeypatch, caplog):
    monkeypatch.setattr(
        "fedmeta.attacks.boosted.Boosted.update", lambda _, turn: turn.weights * np.nan
    )
    result = run("dp=gaussian", "dp.noise_multiplier=3", "pretrain.rounds=1", "recover.rounds=0")
    assert list(RunFolder(result.folder).metrics()[-1]["rejected"]) == ["3"]
    assert "The attack failed" in caplog.text


def test_a_fault_of_the_gpu_releases_no_round_of_pure_noise(run, monkeypatch, tmp_path):
    def full(*_, **__):
        raise RuntimeError("CUDA out of memory.")

    monkeypatch.setattr("fedmeta.runtime.local.warm_engine", lambda *k: (create_engine(*k), 0.001))
    monkeypatch.setattr("fedmeta.learning.accel.batched.kernels._batcher.call", full)
    with pytest.raises(RunError, match=r"out of memory.*engine=cpu"):
        run("engine=batched", "dp=gaussian", "dp.noise_multiplier=3")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_sweep_is_priced_whole_before_its_first_job(smoke, tmp_path):
    arguments = [*smoke, "dp=gaussian", "dp.epsilon=6", "seed=0,1", f"out={tmp_path}"]
    with pytest.raises(BudgetError, match="These 2 runs together cost epsilon = 12"):
        plan_jobs(compose_sweep(arguments), Progress())
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.usefixtures("no_report", "own_cache")
@pytest.mark.slow
def test_seeded_training_repeats_claims_nothing_and_is_not_charged(run, tmp_path):
    settings = ["dp=seeded", "dp.noise_multiplier=2", "federation.per_round=1", "cache=true"]
    one, other = run(*settings, "workers=1"), run(*settings, "workers=2")
    assert one.weights_sha256 == other.weights_sha256
    assert one.summary["dp"]["epsilon"] is None
    assert one.summary["dp"]["epsilon_if_secret"] == epsilon_of(2, 4, 0.25, 1e-5)
    assert not (tmp_path / "user-data").exists()
    attack, recovery = RunFolder(one.folder).metrics()[-2:]
    assert 3 in attack["clients"]
    assert 3 not in recovery["clients"]


@pytest.mark.usefixtures("no_report")
def test_clipping_bounds_a_boosted_update(run):
    settings = ["dp=seeded", "dp.noise_multiplier=0", "dp.clip=0.01", "attack.boost=1000"]
    folder = RunFolder(run(*settings, "recover.rounds=0").folder)
    before, after = (load_checkpoint(folder.checkpoint(m), MODEL) for m in ("clean", "poisoned"))
    assert 0 < np.linalg.norm(after.weights - before.weights) <= 0.01


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("dp=gaussian aggregation=secure", "sees only their sum"),
        ("dp=gaussian dp.noise_multiplier=0", "To clip with no noise"),
        ("dp=gaussian dp.epsilon=0", "dp.epsilon"),
        ("dp=gaussian dp.epsilon=nan", "dp.epsilon"),
        ("dp=gaussian dp.delta=1", "dp.delta"),
        ("dp=gaussian dp.clip=inf", "dp.clip"),
        ("dp=gaussian eval.cases=[a,b]", "a run of its own"),
        ("dp=gaussian dp.noise_multiplier=0.5", "larger budget with ledger.epsilon"),
        ("dp.epsilon=1", "dp=gaussian"),
    ],
)
def test_a_refused_run_leaves_no_folder_and_no_ledger(run, tmp_path, settings, cause):
    with pytest.raises((ConfigError, BudgetError), match=cause):
        run(*settings.split())
    assert not list(tmp_path.glob("run*")) + list(tmp_path.rglob("*.json"))
