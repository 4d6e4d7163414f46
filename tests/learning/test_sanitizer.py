from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

from fedmeta.adapters.sanitizer import Sanitizer, distil, sample_lesson, without_teacher
from fedmeta.config.schema import EvalConfig
from fedmeta.data.augment import resampled, shifted, spliced
from fedmeta.data.episodes import to_floats
from fedmeta.evaluation.evaluator import META_TEST, Evaluator, Probe
from fedmeta.learning.choice import create_engine
from fedmeta.learning.matching import peer_attention
from fedmeta.server.aggregators.vectors import dots
from fedmeta.storage.prepared_cache import PreparedCache

seeds = st.integers(0, 2**32)


def rng(seed=5):
    return np.random.default_rng(seed)


def test_shifts_reach_two_pixels_each_way():
    images = np.zeros((500, 28, 28), np.float32)
    images[:, 10, 15] = 1
    places = {(row, column) for _, row, column in np.argwhere(shifted(rng(), images, 2))}
    assert places == {(row, column) for row in range(8, 13) for column in range(13, 18)}


@given(seeds, st.sampled_from([0, 2, 14]))
def test_a_warp_is_scipys(seed, reach):
    random, centre = rng(seed), np.full(2, 13.5)
    images = random.random((3, 28, 28), np.float32)
    linear = np.float32(np.eye(2) + random.uniform(-0.5, 0.5, (3, 2, 2)))
    moves = np.float32(random.uniform(-reach, reach, (3, 2, 1)))
    expected = [
        ndimage.affine_transform(x, a, centre - a @ centre + b[:, 0], order=1, mode="grid-constant")
        for x, a, b in zip(images, linear, moves, strict=True)
    ]
    np.testing.assert_allclose(resampled(images, linear, moves), expected, atol=1e-4)


@given(seeds)
def test_a_splice_is_about_half_of_each_and_the_same_for_a_pair(seed):
    joined = spliced(rng(seed), np.ones((2, 28, 28)), np.zeros((2, 28, 28)))
    assert np.array_equal(*joined)
    assert 0.39 < joined.mean() < 0.61


@pytest.mark.parametrize(("characters", "whole"), [(1, 1), (5, 4), (25, 10), (300, 19)])
def test_a_lesson_is_pairs_with_more_splices_for_fewer_characters(split, characters, whole):
    own, still = split.clients[0].classes[:characters], Sanitizer(distortion=0, shift=0)
    turned = {
        np.rot90(side, turns).tobytes(): (character, mirrored, turns)
        for character, drawings in enumerate(own)
        for drawing in to_floats(drawings)
        for mirrored, side in enumerate((drawing, drawing.T))
        for turns in range(4)
    }
    lesson = sample_lesson(rng(), own, still)
    assert lesson.labels.tolist() == np.repeat(range(20), 2).tolist()
    classes = [turned.get(image.tobytes()) for image in lesson.images]
    assert classes[0::2] == classes[1::2]
    assert len(set(classes) - {None}) == whole
    assert len({image.tobytes() for image in lesson.images}) == 40


def test_the_student_takes_no_weight_and_learns_the_teachers_attention(engine, weights, split):
    def student(teacher, **changes):
        return distil(engine, teacher, split.clients[0].classes, rng(), Sanitizer(**changes))

    assert np.array_equal(student(weights, steps=0), student(weights + 1, steps=0))
    images = sample_lesson(rng(1), split.meta_test, Sanitizer(batch_size=100)).images

    def attention(model):
        return peer_attention(engine.embed(model, images, 100), 25) + 1e-30

    teachers = weights, engine.model.initialize(rng(2))
    students = [student(teacher, steps=60, trust=1) for teacher in teachers]
    for teacher, own, other in zip(teachers, students, students[::-1], strict=True):
        near, far = (stats.entropy(attention(teacher), attention(s), axis=1) for s in (own, other))
        assert np.mean(near < far) > 0.6
        assert near.mean() < far.mean()


def test_local_only_ignores_the_teacher_and_gets_its_share_of_the_compute(engine, weights, split):
    settings = without_teacher(Sanitizer(steps=3, keep=0.5))
    assert settings.steps == 4
    a, b = (
        distil(engine, w, split.clients[0].classes, rng(), settings) for w in (weights, -weights)
    )
    assert np.array_equal(a, b)


def test_engines_distil_alike(engine, weights, split):
    settings = Sanitizer(steps=3)
    ours, theirs, start = (
        distil(each, weights, split.clients[0].classes, rng(), chosen)
        for each, chosen in [
            (engine, settings),
            (create_engine("reference", engine.model), settings),
            (engine, replace(settings, steps=0)),
        ]
    )
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs - start)


def test_training_raises_accuracy_on_unseen_characters(engine, workers, weights, split):
    def accuracy(steps):
        settings = EvalConfig(sanitize=Sanitizer(steps=steps), clients=1)
        evaluator = Evaluator(engine, workers, split, dots, settings, seed=0)
        return evaluator.measure(weights, Probe(META_TEST, "sanitize", 1, 30))["accuracy"]

    assert accuracy(100).low > accuracy(0).high + 0.1


def test_a_client_distils_once_for_each_model_and_settings(
    engine, workers, weights, split, monkeypatch, tmp_path
):
    monkeypatch.setenv("FEDMETA_CACHE", str(tmp_path))
    steps, fit = [], engine.fit_embedding
    monkeypatch.setattr(engine, "fit_embedding", lambda *task: steps.append(fit(*task)))

    def steps_for(model, *probes, seed=0, **changes):
        steps.clear()
        settings = replace(EvalConfig(sanitize=Sanitizer(steps=1)), **changes)
        shelf = PreparedCache("cpu", engine.model, on_disk=True)
        evaluator = Evaluator(engine, workers, split, dots, settings, seed, shelf)
        for kind, adapter, shots in probes or [("b", "sanitize", 1)]:
            evaluator.measure(model, Probe(kind, adapter, shots, episodes=7))
        return len(steps)

    assert steps_for(weights, (META_TEST, "sanitize", 1), ("b", "sanitize", 5)) == 3
    assert steps_for(weights) == 0
    assert steps_for(weights * 2) == steps_for(weights, seed=1) == 3
    assert steps_for(weights, own_characters=5) == 3
    assert steps_for(weights * 3, clients=2) == 2
    assert steps_for(weights, sanitize=Sanitizer(steps=1, trust=0.4)) == 3
    assert [steps_for(w, ("b", "local_only", 1)) for w in (weights, weights * 2)] == [3, 0]
    for path in tmp_path.glob("prepared/*"):
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert steps_for(weights) == 3
