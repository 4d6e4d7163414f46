"""The batched engine on the CPU, against `reference` and against itself."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from fedmeta.attacks.backdoor import PoisonedEpisodes
from fedmeta.core.randomness import stream
from fedmeta.core.workers import Stopped, Workers
from fedmeta.data.episodes import CleanEpisodes, mini_batches
from fedmeta.learning import batched as check
from fedmeta.learning.accel.batched import kernels as batched
from fedmeta.learning.accel.batched import stack
from fedmeta.learning.accel.batched.batcher import Batcher
from fedmeta.learning.accel.batched.residents import Resident, assembled
from fedmeta.learning.algorithms.base import LocalTraining
from fedmeta.learning.algorithms.reptile import Reptile
from fedmeta.learning.choice import create_engine
from fedmeta.learning.losses import MatchingLoss, cross_entropy
from fedmeta.learning.optimizers import Adam
from fedmeta.learning.state import Learner, ReptileConfig, ReptileState, meta_batches
from fedmeta.models.conv4 import Conv4, PooledConv4
from fedmeta.storage.checkpoints import AttackFile
from tests.drawings import DOTS

MODEL = Conv4(5)
ENGINES = {name: create_engine(name, MODEL) for name in ("batched", "reference")}
SETTINGS = ReptileConfig(
    episodes=5, meta_batch=3, inner_steps=2, batch_size=4, inner_rate=1e-4, outer_rate=0.5
)


def apart(ours, theirs, origin=0):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - origin)


def warm(seed, settings=SETTINGS):
    """From a moment above 0, rounding cannot flip the sign of a whole step."""
    state = ReptileState.starting_from(MODEL.initialize(stream(seed)), settings)
    for slot in state.slots:
        slot.moment += 1e-6
    return state


def training(name, state, sample, workers, seed=0, settings=SETTINGS):
    engine, rng = ENGINES[name], partial(stream, seed)
    parts = {"engine": engine, "workers": workers, "sample": sample, "episode_rng": rng}
    return Reptile().train_round(
        state, LocalTraining(settings=settings, final_outer_rate=0.2, **parts)
    )


@pytest.fixture
def clean(split):
    return CleanEpisodes(split.clients[0].training, 5, 10)


@pytest.fixture
def poisoned(split_of):
    two_targets = split_of(targets=["Glyphs09/character01", "Glyphs10/character01"])
    return PoisonedEpisodes.of_attacker(two_targets, 3, DOTS, 5)


@pytest.fixture
def widths(monkeypatch):
    """The number of episodes in each batch."""
    seen, train = [], stack.Stack.train

    def spy(self, learners, *task):
        seen.append(len(learners.weights))
        train(self, learners, *task)

    monkeypatch.setattr(stack.Stack, "train", spy)
    return seen


def gather(monkeypatch, callers):
    """Make the first batch wait for so many callers, and later ones for all that it served."""
    batcher = Batcher(linger=60)
    batcher._expected = callers
    monkeypatch.setattr(batched, "_batcher", batcher)


@pytest.mark.parametrize("model", [Conv4(5, 21, channels=3), PooledConv4(5, 19, channels=2)])
def test_other_images_give_the_reference_engines_results(model):
    found = check.differences(model, "cpu")
    assert max(found.values()) < check.TOLERANCE, found


def test_the_check_notices_a_wrong_rotation(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "rot90", lambda self, turns: torch.rot90(self, -turns))
    assert check.differences(Conv4(5, 9), "cpu")["reptile"] > 10 * check.TOLERANCE


@pytest.mark.parametrize("kind", ["clean", "poisoned", "scarce"])
def test_the_device_assembles_the_hosts_episodes(kind, request):
    colour = [stream(n).integers(256, size=(n, 12, 12, 3), dtype=np.uint8) for n in (2, 3, 7)]
    model = Conv4(5, 12, channels=3) if kind == "scarce" else MODEL
    episodes = CleanEpisodes(colour, 5, 4) if kind == "scarce" else request.getfixturevalue(kind)
    settings = ReptileConfig(episodes=8, meta_batch=8)
    client = Resident(warm(0), settings, episodes, "cpu")
    support, batches = client.plan(next(meta_batches(settings, partial(stream, 0))))
    images = assembled(model, [client.drawings], [8], support, "cpu").numpy()
    for episode in range(8):
        expected = episodes(rng := stream(0, episode))
        np.testing.assert_array_equal(images[episode], expected.images)
        np.testing.assert_array_equal(support[2, episode], expected.labels)
        rows = mini_batches(rng, len(expected.labels), 10, 10)
        np.testing.assert_array_equal(batches[episode], rows)


def test_clients_share_batches_and_each_gets_its_own_result(clean, poisoned, monkeypatch, widths):
    """The third client's weights are not numbers, and nine lanes leave one of ten idle."""
    samples, states = [clean, poisoned, clean], [warm(seed) for seed in range(3)]
    states[2].weights[:] = np.nan
    gather(monkeypatch, 3)
    with Workers(3) as workers, ThreadPoolExecutor(3) as clients:
        runs = [training("batched", states[n], samples[n], workers, n) for n in range(3)]
        assert list(clients.map(sum, runs)) == [5, 5, 5]
        assert widths == [9, 6]
        gather(monkeypatch, 1)
        for n, name in [(0, "reference"), (1, "reference"), (1, "batched")]:
            ours, alone = states[n], warm(n)
            sum(training(name, alone, samples[n], workers, n))
            assert apart(ours.weights, alone.weights, warm(n).weights) < check.TOLERANCE
            for slot, theirs in zip(ours.slots, alone.slots, strict=True):
                assert slot.steps == theirs.steps
                assert apart(slot.moment, theirs.moment, 1e-6) < check.TOLERANCE


def test_fine_tuning_runs_share_a_batch_at_their_own_rates_and_ages(clean, monkeypatch, widths):
    def tuned(name, n):
        support, learner = clean(rng := stream(n)), warm(n).slots[0]
        learner.steps, rows = 40 * n, mini_batches(rng, 50, 3, 4)
        list(ENGINES[name].fit(learner, support.batches(rows), cross_entropy, Adam(10 ** -(4 + n))))
        return learner.weights - warm(n).weights

    monkeypatch.setattr(stack, "_STEPS_PER_UPLOAD", 2)
    gather(monkeypatch, 2)
    with ThreadPoolExecutor(2) as threads:
        changes = list(threads.map(partial(tuned, "batched"), range(2)))
    assert widths == [2]
    for n, change in enumerate(changes):
        assert apart(change, tuned("reference", n)) < check.TOLERANCE


def test_a_first_step_is_adams_and_a_loss_on_features_spares_the_head(clean):
    support, start = clean(stream(0)), warm(0).slots[0]
    engines = list(ENGINES.values())
    ours, theirs = (Learner.starting_from(start.weights) for _ in engines)
    for engine, learner in zip(engines, (ours, theirs), strict=True):
        list(
            engine.fit(learner, support.batches([np.arange(0, 50, 5)]), cross_entropy, Adam(0.001))
        )
    assert np.mean(np.abs(ours.weights - theirs.weights) < 1e-6) > 0.99

    before, head = copy.deepcopy(ours), slice(MODEL.offsets[-3], None)
    list(engines[0].fit(ours, support.batches([np.arange(14)]), MatchingLoss(9), Adam(0.001)))
    assert ours.steps == 2
    np.testing.assert_array_equal(ours.weights[head], before.weights[head])
    np.testing.assert_array_equal(ours.moment[head], before.moment[head])


def test_a_saved_attack_goes_on_to_the_same_weights(poisoned, workers, monkeypatch, tmp_path):
    whole, cut, file = warm(0), warm(0), AttackFile(tmp_path / "attacker", MODEL)
    sum(training("batched", whole, poisoned, workers))
    monkeypatch.setattr(batched, "_WRITE_BACK_SECONDS", 0)
    assert next(training("batched", cut, poisoned, workers)) == 3
    file.save(cut)
    resumed = file.load()
    assert list(training("batched", resumed, poisoned, workers)) == [2]
    np.testing.assert_array_equal(resumed.weights, whole.weights)


def test_a_meta_batch_too_large_for_memory_is_cut_and_few_stacks_are_kept(
    clean, workers, monkeypatch, widths
):
    whole, cut, lane = warm(0), warm(0), stack.lane_bytes(MODEL, SETTINGS.batch_size)
    sum(training("batched", whole, clean, workers))
    for name, value in {"batch_bytes": lambda _: 2 * lane, "_KEPT_BATCHES": 1, "_kept": {}}.items():
        monkeypatch.setattr(stack, name, value)
    sum(training("batched", cut, clean, workers))
    assert widths == [3, 2, 2, 1, 2]
    assert len(stack._kept) == 1
    assert apart(cut.weights, whole.weights, warm(0).weights) < check.TOLERANCE


def test_a_larger_card_gets_more_lanes_and_a_full_one_still_gets_one(monkeypatch):
    lane, free = stack.lane_bytes(MODEL, 10), {"cuda:1": 0.5, "cuda:2": 80, "cuda:3": 160}
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card: (free[card] * lane, 0))
    assert [stack.room(MODEL, card, 10) for card in free] == [1, 10, 20]


def test_a_client_that_fails_leaves_the_other_to_finish(clean, workers):
    class Failing(CleanEpisodes):
        def plan(self, rng, plans=iter(range(3))):  # noqa: B008
            if next(plans, None) is None:
                raise OSError("lost its disk")
            return super().plan(rng)

    with ThreadPoolExecutor(2) as clients:
        failing, sound = (
            clients.submit(sum, training("batched", warm(0), sample, workers))
            for sample in (Failing(clean.classes, 5, 10), clean)
        )
    assert isinstance(failing.exception(), OSError)
    assert sound.result() == 5


def test_a_stop_ends_a_long_inner_loop_and_frees_the_device(clean, workers, monkeypatch, weights):
    steps, started = [], threading.Event()
    descend = stack.Learners.descend

    def step(*task):
        steps.append(descend(*task))
        started.set()

    monkeypatch.setattr(stack, "_kept", {})
    monkeypatch.setattr(stack.Learners, "descend", step)
    long = ReptileConfig(episodes=1, inner_steps=10_000)
    with ThreadPoolExecutor(1) as clients:
        result = clients.submit(sum, training("batched", warm(0, long), clean, workers, 0, long))
        assert started.wait(60)
        workers.stop()
    assert isinstance(result.exception(), Stopped)
    ENGINES["batched"].embed(weights, clean(stream(0)).images[:2], 2)
    assert len(steps) < long.inner_steps


def test_bad_input_never_reaches_the_shared_batch(clean, workers, monkeypatch):
    monkeypatch.setattr(batched, "_batcher", None)
    engine, learner, support = ENGINES["batched"].kernels, warm(0).slots[0], clean(stream(0))
    images, labels, rows = support.images, support.labels, np.array([[0, 49]])
    for task, cause in [
        ((learner, images, labels, rows + 1), "each image"),
        ((learner, images, labels - 1, rows), "each label"),
        ((learner, images, labels[1:], rows), "as many labels"),
        ((learner, images[:, 1:], labels, rows), "shape"),
        ((Learner.starting_from(learner.weights[1:]), images, labels, rows), "size"),
    ]:
        with pytest.raises(ValueError, match=cause):
            engine.fit(*task, 0.001)
    with pytest.raises(ValueError, match="support"):
        engine.embed(learner.weights, images, 51)
    with pytest.raises(ValueError, match="each label"):
        sum(training("batched", warm(0), CleanEpisodes(clean.classes, 6, 1), workers))
