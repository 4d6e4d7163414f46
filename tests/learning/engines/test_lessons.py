"""Lessons that the tuned engines take by themselves, against NumPy's losses and optimisers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.core.randomness import stream
from fedmeta.learning import muon
from fedmeta.learning.choice import create_engine
from fedmeta.learning.engines.batched import engine as batched
from fedmeta.learning.engines.batched import lessons as on_device
from fedmeta.learning.engines.batched import stack
from fedmeta.learning.engines.cpu.losses import lesson_backward
from fedmeta.learning.engines.cpu.muon import make_workspace, muon_step
from fedmeta.learning.lessons import CopyLoss, PeerLoss
from fedmeta.learning.losses import same_class, units
from fedmeta.learning.state import Learner
from fedmeta.models.conv4 import Conv4

MODEL = Conv4(5, 12)
DEVICE, HOST = (create_engine(name, MODEL) for name in ("batched", "cpu"))
RATES = [1e-4, 3e-4, 2e-4]


def problem(seed):
    rng = stream(seed)
    images = [rng.random((count, 12, 12), np.float32) for count in (6, 6, 5)]
    wanted = [units(rng.random((count, MODEL.features), np.float32)) for count in (6, 5)]
    losses = CopyLoss(wanted[0]), PeerLoss(same_class(np.arange(6) // 2), 9), CopyLoss(wanted[1])
    return MODEL.initialize(rng), list(zip(images, losses, strict=True))


def warm(weights):
    """From a moment above 0, rounding cannot flip the sign of a whole step."""
    return Learner(weights.copy(), np.full_like(weights, 1e-6))


def change_on_device(seed, with_muon, engine=DEVICE):
    weights, lessons = problem(seed)
    learner = muon.starting_from(weights) if with_muon else warm(weights)
    engine.fit_lessons(learner, lessons, RATES, muon=with_muon)
    assert learner.steps == 3
    return learner.weights - weights


def change_on_host(seed, with_muon):
    weights, lessons = problem(seed)
    learner = warm(weights)
    optimiser = muon.Muon(MODEL, learner.weights)
    for lesson, rate in zip(lessons, RATES, strict=True):
        if with_muon:
            optimiser.step(HOST.gradient(learner.weights, *lesson), rate)
        else:
            HOST.fit_embedding(learner, *lesson, rate)
    return learner.weights - weights


@pytest.mark.parametrize("with_muon", [False, True])
def test_clients_that_share_a_batch_each_take_the_hosts_steps(with_muon):
    with ThreadPoolExecutor(3) as pool:
        changes = list(pool.map(change_on_device, range(3), [with_muon] * 3))
    for seed, ours in enumerate(changes):
        theirs = change_on_host(seed, with_muon)
        assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)
        assert not MODEL.tensors(ours)["head.weight"].any()


@pytest.mark.parametrize("with_muon", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_cpu_engines_compiled_lessons_take_the_same_steps(seed, with_muon):
    ours, theirs = change_on_device(seed, with_muon, HOST), change_on_host(seed, with_muon)
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)
    assert not MODEL.tensors(ours)["head.weight"].any()


def test_a_lessons_images_may_lie_in_memory_in_any_order():
    weights, ((images, loss), *_) = problem(0)
    learners = [warm(weights), warm(weights)]
    for learner, given in zip(learners, (images, np.asfortranarray(images)), strict=True):
        HOST.fit_lessons(learner, [(given, loss)], RATES[:1], muon=False)
    assert np.array_equal(learners[0].weights, learners[1].weights)


@pytest.mark.parametrize("width", [64, 320])
def test_the_compiled_losses_are_numpys_also_for_an_image_with_no_features(width):
    features, gradient = stream(0).random((2, 7, width), np.float32)
    features[3] = 0
    wanted, peers = units(gradient), same_class(np.array([0, 1, 0, 1, 2, 2, 2]))
    for loss in (CopyLoss(wanted), PeerLoss(peers, 25)):
        lesson_backward(gradient, features.copy(), wanted, peers, isinstance(loss, CopyLoss), 25.0)
        for ours, theirs in zip(gradient, loss(features), strict=True):
            assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize("decay", [1, 0.9, 0.5, 0], ids="singular values in a ratio of {}".format)
@pytest.mark.parametrize("size", [0, 1e-9, 1e4])
def test_the_compiled_muon_is_the_float64_one_however_lopsided_the_gradient(decay, size):
    model, rng = Conv4(5, channels=3), stream(0)
    ours, theirs, gradient = np.zeros((3, model.parameters), np.float32)
    for tensor in model.tensors(gradient).values():
        noise = rng.standard_normal((len(tensor), tensor.size // len(tensor)))
        left, values, right = np.linalg.svd(noise, full_matrices=False)
        tensor[...] = (size * left * decay ** np.arange(len(values)) @ right).reshape(tensor.shape)
    muon.Muon(model, theirs).step(gradient, 0.1)
    moments = np.zeros(2 * model.parameters, np.float32)
    muon_step(ours, moments, gradient, np.array(model.offsets), make_workspace(), 1, 0.1)
    for one, other in zip(
        model.tensors(ours).values(), model.tensors(theirs).values(), strict=True
    ):
        assert np.linalg.norm(one - other) <= 0.01 * np.linalg.norm(other)


def test_large_lessons_are_held_few_at_a_time_and_give_the_same_student(monkeypatch):
    engine, held = create_engine("cpu", Conv4(5, 12, drawings=False)), []
    classes = list(stream(0).integers(256, size=(3, 4, 12, 12), dtype=np.uint8))
    sanitizer, weights = Sanitizer(steps=7, trust=0.5, batch_size=8), MODEL.initialize(stream(1))
    expected, fit = sanitizer.prepare(engine, weights, classes, stream(2)), engine.fit_lessons

    def counted(learner, lessons, rates, **options):
        held.append(len(lessons))
        fit(learner, lessons, rates, **options)

    monkeypatch.setattr("fedmeta.learning.lessons._VALUES_AT_ONCE", 3 * 8 * 12 * 12)
    monkeypatch.setattr(engine, "fit_lessons", counted)
    assert np.array_equal(sanitizer.prepare(engine, weights, classes, stream(2)), expected)
    assert held == [3, 3, 1]


def test_many_batches_are_embedded_as_each_is_alone(monkeypatch):
    weights, batches = problem(0)[0], stream(1).random((5, 4, 12, 12), np.float32)
    monkeypatch.setattr(batched, "room", lambda *_: 2)
    expected = [HOST.embed(weights, batch, 4) for batch in batches]
    np.testing.assert_allclose(DEVICE.embed_each(weights, batches), expected, atol=1e-3)
    assert np.array_equal(HOST.embed_each(weights, batches), expected)


@pytest.mark.parametrize("kind", [on_device.AdamLessons, on_device.MuonLessons])
def test_a_step_reads_no_value_and_touches_no_host_tensor(kind):
    """The meta device has no values, so either would raise."""
    built = kind(MODEL, "meta", 2, 4)
    built.step()
    assert built.learners.weights.is_meta


@pytest.mark.slow
@pytest.mark.parametrize("with_muon", [False, True])
def test_replaying_a_recording_equals_stepping(with_muon, monkeypatch):
    def recorded(step, device):
        step()
        return make_fx(lambda: step())()

    stepped = [change_on_device(seed, with_muon) for seed in (0, 1)]
    monkeypatch.setattr(stack, "_kept", {})
    monkeypatch.setattr(on_device, "replayable", recorded)
    replayed = [change_on_device(seed, with_muon) for seed in (0, 1)]
    torch.testing.assert_close(replayed, stepped, rtol=0, atol=0)


def test_the_sanitizer_calls_the_device_twice_for_many_steps(monkeypatch):
    model, served, call = Conv4(5, 12, drawings=False), [], batched._batcher.call

    def counted(serve, *arguments, **options):
        served.append(serve.__name__)
        return call(serve, *arguments, **options)

    monkeypatch.setattr(batched._batcher, "call", counted)
    classes = list(stream(0).integers(256, size=(3, 4, 12, 12), dtype=np.uint8))
    sanitizer = Sanitizer(steps=12, trust=1, batch_size=8, rate=1e-5)
    start = sanitizer.first_weights(model, stream(2))
    ours, theirs = (
        sanitizer.prepare(
            create_engine(name, model), model.initialize(stream(1)), classes, stream(2)
        )
        for name in ("batched", "cpu")
    )
    assert served == ["_embed_each", "_fit_lessons"]
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs - start)
