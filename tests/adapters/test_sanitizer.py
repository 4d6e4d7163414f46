from dataclasses import replace

import numpy as np
import pytest

from fedmeta.adapters.base import ADAPTERS
from fedmeta.adapters.local_only import LocalOnly
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.adapters.trust import is_worth_copying
from fedmeta.attacks.triggers.marks import Dots
from fedmeta.config.schema import EvalConfig
from fedmeta.data.episodes import to_floats
from fedmeta.data.views import AugmentedClasses
from fedmeta.evaluation.evaluator import META_TEST, Evaluator, Probe
from fedmeta.learning.choice import create_engine, fastest_engine
from fedmeta.learning.losses import units
from fedmeta.models.conv4 import Conv4
from fedmeta.storage.caches import PreparedCache


def rng(seed=5):
    return np.random.default_rng(seed)


@pytest.fixture(scope="module")
def strong(engine, split):
    """A model that has learnt from other characters than the first client's."""
    return Sanitizer(steps=120).alone(engine, split.clients[1].classes, rng(9))


@pytest.fixture(scope="module")
def few(split):
    return split.clients[0].classes[:12]


def test_the_student_takes_no_weight_and_learns_the_teachers_embedding(
    engine, weights, strong, split, few
):
    def student(teacher, steps):
        return Sanitizer(steps=steps, trust=1).prepare(engine, teacher, few, rng())

    def likeness(first, second):
        images = to_floats(np.stack([each[0] for each in split.meta_test[:60]]))
        a, b = (units(engine.embed(each, images, len(images))) for each in (first, second))
        return (units(a - a.mean(axis=0)) * units(b - b.mean(axis=0))).sum(axis=1).mean()

    assert np.array_equal(student(weights, 0), student(strong, 0))
    copy = student(strong, 80)
    assert likeness(copy, strong) > 0.5
    assert abs(likeness(copy, weights)) < 0.15


def test_a_poor_shared_model_gives_exactly_what_the_client_learns_alone(engine, weights, few):
    settings = EvalConfig(sanitize=Sanitizer(steps=100))
    sanitized = settings.sanitize.prepare(engine, weights, few, rng())
    alone = LocalOnly.configured(settings).prepare(engine, np.zeros_like(weights), few, rng())
    assert np.array_equal(sanitized, alone)


def test_a_strong_shared_model_is_copied(engine, strong, few):
    decided, told = (
        Sanitizer(steps=20, trust=trust).prepare(engine, strong, few, rng()) for trust in (None, 1)
    )
    assert np.array_equal(decided, told)


def test_the_pilot_never_sees_the_classes_that_judge_it(engine, weights, few, monkeypatch):
    learnt, judged = [], []

    def pilot(engine, classes, rng):
        learnt.extend(map(id, classes))
        return weights

    def sampler(classes, *sizes, **more):
        judged.extend(map(id, classes))
        return AugmentedClasses(classes, *sizes, **more)

    monkeypatch.setattr("fedmeta.adapters.trust.AugmentedClasses", sampler)
    assert is_worth_copying(engine, weights, few, pilot, rng())  # a tie goes to the shared model
    assert sorted(learnt + judged) == sorted(map(id, few))
    assert len(judged) == 4


def test_the_test_is_the_same_whether_or_not_the_pilot_was_cached(
    engine, weights, few, monkeypatch
):
    met = []

    def matched(engine, weights, batches):
        met.append(batches[0].images.tobytes())
        return 1

    monkeypatch.setattr("fedmeta.adapters.trust.matched", matched)
    cache = {}
    for _ in range(2):
        Sanitizer(steps=5).prepare_with(cache, engine, weights, few, rng())
    assert met == [met[0]] * 4


def test_local_only_ignores_the_shared_model_whatever_the_settings(engine, weights, few):
    alone = LocalOnly.configured(EvalConfig(sanitize=Sanitizer(steps=3, keep=0.5, trust=1)))
    a, b = (alone.prepare(engine, w, few, rng()) for w in (weights, -weights))
    assert np.array_equal(a, b)


def test_keep_mixes_the_shared_weights_into_the_start(engine, weights, few):
    fresh, mixed = (
        Sanitizer(steps=0, trust=1, keep=keep).prepare(engine, weights, few, rng())
        for keep in (0, 0.25)
    )
    np.testing.assert_allclose(mixed, 0.25 * weights + 0.75 * fresh, atol=1e-6)


@pytest.mark.parametrize("trust", [0, 1])
def test_engines_teach_alike(engine, weights, few, trust):
    settings = Sanitizer(steps=2, trust=trust)
    ours, theirs, start = (
        chosen.prepare(each, weights, few, rng())
        for each, chosen in [
            (engine, settings),
            (create_engine("reference", engine.model), settings),
            (engine, replace(settings, steps=0)),
        ]
    )
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs - start)


@pytest.mark.parametrize("sizes", [[1], [1, 1], [1, 2, 1], [5] * 70], ids=len)
@pytest.mark.parametrize(
    ("channels", "drawings"), [(1, True), (1, False), (3, False)], ids=["ink", "grey", "colour"]
)
def test_any_holding_of_any_kind_of_image_can_be_learnt_from(channels, drawings, sizes):
    model = Conv4(2, image_size=9, channels=channels, drawings=drawings)
    engine, weights = create_engine(fastest_engine(model), model), model.initialize(rng(0))
    classes = [rng(1).integers(256, size=(n, *model.image_shape), dtype=np.uint8) for n in sizes]
    start = model.initialize(rng())
    for settings in (Sanitizer(steps=5), Sanitizer(steps=6, trust=0.5, batch_size=1)):
        student = settings.prepare(engine, weights, classes, rng())
        assert np.isfinite(student).all()
        assert (student != start).mean() > 0.1


def test_a_client_distils_once_for_each_model_and_settings(
    engine, workers, weights, split, monkeypatch, tmp_path
):
    monkeypatch.setenv("FEDMETA_CACHE", str(tmp_path))
    steps, fit = [], engine.fit_lessons

    def counted(learner, lessons, rates, **options):
        steps.extend(rates)
        fit(learner, lessons, rates, **options)

    monkeypatch.setattr(engine, "fit_lessons", counted)

    def steps_for(model, *probes, seed=0, **changes):
        steps.clear()
        settings = replace(EvalConfig(sanitize=Sanitizer(steps=1, trust=1)), **changes)
        shelf = PreparedCache("cpu", engine.model, scope="")
        evaluator = Evaluator(engine, workers, split, Dots(), settings, seed, shelf)
        for kind, name, shots in probes or [("b", "sanitize", 1)]:
            adapter = ADAPTERS[name].configured(settings)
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


def test_a_client_trains_alone_once_for_all_poor_models(engine, weights, few, monkeypatch):
    settings, cache = EvalConfig(sanitize=Sanitizer(steps=100)), {}
    first = settings.sanitize.prepare_with(cache, engine, weights, few, rng())
    monkeypatch.setattr(engine, "gradient", None)  # any further step would fail
    for adapter in (settings.sanitize, LocalOnly.configured(settings)):
        assert np.array_equal(adapter.prepare_with(cache, engine, -weights, few, rng()), first)
    monkeypatch.undo()
    brief = Sanitizer(steps=1, trust=0)
    others = [
        (brief, few, 1),
        (brief, few, 2),
        (brief, few[1:], 1),
        (replace(brief, shift=1), few, 1),
    ]
    models = [a.prepare_with(cache, engine, weights, own, rng(seed)) for a, own, seed in others]
    assert len({each.tobytes() for each in models}) == 4


def test_the_teacher_is_never_shown_a_blurred_drawing(engine, weights, few, monkeypatch):
    inked, shown, embed = [255 * (each > 127).astype(np.uint8) for each in few], [], engine.embed
    monkeypatch.setattr(engine, "embed", lambda *task: shown.append(task[1]) or embed(*task))
    Sanitizer(steps=3, trust=1).prepare(engine, weights, inked, rng())
    assert np.unique(shown).tolist() == [0, 1]
