from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from fedmeta.adapters.attention_distil import AttentionAlone, AttentionDistil
from fedmeta.adapters.fine_pruning import FinePruning
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.attacks.triggers.marks import Dots
from fedmeta.config.schema import EvalConfig
from fedmeta.data.episodes import to_floats
from fedmeta.evaluation.evaluator import META_TEST, Evaluator, Probe
from fedmeta.learning.choice import create_engine, fastest_engine
from fedmeta.learning.losses import peer_attention
from fedmeta.models.conv4 import Conv4


def rng(seed=5):
    return np.random.default_rng(seed)


@pytest.mark.parametrize(("characters", "whole"), [(1, 1), (5, 4), (25, 10), (300, 19)])
def test_a_lesson_is_pairs_with_more_splices_for_fewer_characters(split, characters, whole):
    held, still = split.clients[0].classes[:characters], AttentionDistil(distortion=0, shift=0)
    turned = {
        np.rot90(side, turns).tobytes(): (character, mirrored, turns)
        for character, drawings in enumerate(held)
        for drawing in to_floats(drawings)
        for mirrored, side in enumerate((drawing, drawing.T))
        for turns in range(4)
    }
    lesson = still.sample(rng(), held)
    assert lesson.labels.tolist() == np.repeat(range(20), 2).tolist()
    classes = [turned.get(image.tobytes()) for image in lesson.images]
    assert classes[0::2] == classes[1::2]
    assert len(set(classes) - {None}) == whole
    assert len({image.tobytes() for image in lesson.images}) == 40


@pytest.mark.slow
def test_the_student_takes_no_weight_and_learns_the_teachers_attention(engine, weights, split):
    def student(teacher, **changes):
        return AttentionDistil(**changes).prepare(engine, teacher, split.clients[0].classes, rng())

    assert np.array_equal(student(weights, steps=0), student(weights + 1, steps=0))
    images = AttentionDistil(batch_size=100).sample(rng(1), split.meta_test).images

    def attention(model):
        return peer_attention(engine.embed(model, images, 100), 25) + 1e-30

    teachers = weights, engine.model.initialize(rng(2))
    students = [student(teacher, steps=60, trust=1) for teacher in teachers]
    for teacher, own, other in zip(teachers, students, students[::-1], strict=True):
        near, far = (stats.entropy(attention(teacher), attention(s), axis=1) for s in (own, other))
        assert np.mean(near < far) > 0.6
        assert near.mean() < far.mean()


def test_the_control_ignores_the_teacher_and_gets_its_share_of_the_compute(engine, weights, split):
    alone = AttentionAlone.configured(EvalConfig(sanitize=Sanitizer(steps=3, keep=0.5)))
    assert alone.steps == 4
    a, b = (alone.prepare(engine, w, split.clients[0].classes, rng()) for w in (weights, -weights))
    assert np.array_equal(a, b)


def test_engines_distil_alike(engine, weights, split):
    settings = AttentionDistil(steps=3)
    ours, theirs, start = (
        chosen.prepare(each, weights, split.clients[0].classes, rng())
        for each, chosen in [
            (engine, settings),
            (create_engine("reference", engine.model), settings),
            (engine, replace(settings, steps=0)),
        ]
    )
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs - start)


@pytest.mark.slow
def test_training_raises_accuracy_on_unseen_characters(engine, workers, weights, split):
    def accuracy(steps):
        evaluator = Evaluator(engine, workers, split, Dots(), EvalConfig(clients=1), seed=0)
        return evaluator.measure(weights, Probe(META_TEST, AttentionDistil(steps=steps), 1, 30))[
            "accuracy"
        ]

    assert accuracy(100).low > accuracy(0).high + 0.1


def test_distilling_and_pruning_work_in_colour():
    classes = [rng(n).integers(256, size=(4 + n, 20, 20, 3), dtype=np.uint8) for n in range(6)]
    lesson = AttentionDistil(distortion=0, shift=0, batch_size=200).sample(rng(0), classes)
    shown = {np.rint(255 * image).astype(np.uint8).tobytes() for image in lesson.images}
    everything = np.concatenate(classes)
    assert shown & {image.tobytes() for image in everything}
    assert not shown & {image.tobytes() for image in everything[:, :, ::-1]}

    model = Conv4(3, image_size=20, channels=3)
    engine, weights = create_engine(fastest_engine(model), model), model.initialize(rng(0))
    start, student = (
        AttentionDistil(steps=n).prepare(engine, weights, classes, rng(1)) for n in (0, 2)
    )
    assert np.isfinite(student).all()
    assert (
        (model.tensors(student - start)["embedding.0.conv.weight"] != 0).any(axis=(0, 2, 3)).all()
    )
    pruned = FinePruning(accuracy_drop=1).prepare(engine, weights, classes, rng(0))
    assert np.count_nonzero(model.tensors(pruned)["embedding.3.norm.weight"]) == 1


def test_the_recipe_follows_the_sanitizers_keys_and_has_defaults_of_its_own():
    assert AttentionDistil.configured(EvalConfig()) == AttentionDistil(
        steps=1000, rate=0.004, batch_size=40, trust=0.5, keep=0, scale=25, distortion=0.2, shift=2
    )
    given = {"steps": 0, "trust": 0.0, "scale": 3.0, "shift": 1}
    configured = AttentionDistil.configured(EvalConfig(sanitize=Sanitizer(**given)))
    assert configured == AttentionDistil(**given)
