from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedmeta.adapters.base import ADAPTERS
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.local import Local
from fedmeta.adapters.local_only import LocalOnly
from fedmeta.adapters.sanitizer import Sanitizer, Teacher
from fedmeta.config.sections import EvalConfig
from fedmeta.data.augmentation import Augmentation, augmentation_for
from fedmeta.data.episodes import to_floats
from fedmeta.evaluation.evaluator import Evaluator, Probe
from fedmeta.evaluation.trials import META_TEST
from fedmeta.learning.choice import create_engine, fastest_engine
from fedmeta.learning.network import Network
from fedmeta.models.conv4 import Conv4
from fedmeta.models.module import HandedModel
from fedmeta.storage.caches import PreparedCache


def rng(seed=5):
    return np.random.default_rng(seed)


@pytest.fixture(scope="module")
def strong(prepare, engine, split):
    """A model that has learnt from other characters than the first client's."""
    start = engine.model.initialize(rng(0))
    return prepare(Sanitizer(steps=120, trust=0), start, split.clients[1].classes, seed=9)


@pytest.fixture
def steps(monkeypatch):
    """The steps of each training. Every one, fused or not, goes through this call."""
    taken, fit = [], Network.fit_in_stages

    def counted(network, batches, loss, optimizer, stops, schedule=None):
        taken.append(stops[-1])
        return fit(network, batches, loss, optimizer, stops, schedule)

    monkeypatch.setattr(Network, "fit_in_stages", counted)
    return taken


def test_the_student_takes_no_weight_and_learns_the_teachers_embedding(
    prepare, engine, weights, strong, split
):
    def likeness(first, second):
        images = to_floats(np.stack([each[0] for each in split.meta_test[:60]]))
        a, b = (
            functional.normalize(torch.tensor(engine.embed(each, images, len(images))))
            for each in (first, second)
        )
        return functional.cosine_similarity(a - a.mean(0), b - b.mean(0)).mean()

    untrained = Sanitizer(steps=0, trust=1)
    assert np.array_equal(prepare(untrained, weights), prepare(untrained, strong))
    copy = prepare(Sanitizer(steps=80, trust=1), strong)
    assert likeness(copy, strong) > 0.5
    assert abs(likeness(copy, weights)) < 0.15


def test_a_client_trains_alone_once_for_all_poor_models_and_for_its_control(
    prepare, weights, steps
):
    settings, cache = EvalConfig(sanitize=Sanitizer(steps=100)), {}
    first = prepare(settings.sanitize, weights, cache=cache)
    assert steps == [27, 133]  # the baseline of its test, and then the whole training
    for adapter in (settings.sanitize, LocalOnly.configured(settings)):
        assert np.array_equal(prepare(adapter, -weights, cache=cache), first)
    assert steps == [27, 133]


def test_training_alone_is_not_shared_among_seeds_clients_or_settings(prepare, weights, few):
    brief, cache = Sanitizer(steps=1, trust=0), {}
    models = [
        prepare(brief, weights, cache=cache),
        prepare(brief, weights, cache=cache, seed=2),
        prepare(brief, weights, few[1:], cache=cache),
        prepare(replace(brief, shift=1), weights, cache=cache),
    ]
    assert len({each.tobytes() for each in models}) == 4


def test_a_strong_model_is_copied_alike_whether_or_not_the_baseline_was_cached(
    prepare, strong, steps
):
    cache = {}
    first, second = (prepare(Sanitizer(steps=15), strong, cache=cache) for _ in range(2))
    assert steps == [4, 15, 15]
    assert np.array_equal(first, second)


def test_dropout_draws_alike_whether_or_not_the_baseline_was_cached(prepare, few):
    layers = torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(28 * 28, 8)
    model = HandedModel(2, module=torch.nn.Sequential(*layers)).settled()

    class Testing(Sanitizer):
        def is_worth_copying(self, shared, local):
            return super().is_worth_copying(shared, local) or True

    given = Testing(steps=5), model.initialize(rng()), few, create_engine("reference", model)
    cache = {}
    assert np.array_equal(prepare(*given, cache=cache), prepare(*given, cache=cache))


def test_a_subclass_keeps_the_arguments_of_its_own_constructor(prepare, weights):
    seen = []

    class Mine(Sanitizer):
        def __init__(self, tag):
            super().__init__(steps=5)
            self.tag = tag

        def train_student(self, student, batches, loss):
            seen.append(self.tag)
            return super().train_student(student, batches, loss)

    prepare(Mine(7), weights)
    assert seen == [7, 7]


def test_the_local_baseline_never_sees_the_classes_that_judge_it(engine, weights, few, monkeypatch):
    seen = {"pairs": set(), "labelled": set()}
    for kind, name in (
        (Augmentation, "pairs"),
        (type(augmentation_for(few, rng(), True)), "labelled"),
    ):
        method = getattr(kind, name)

        def spy(augment, count, method=method, name=name):
            seen[name] |= set(map(id, augment.classes))
            return method(augment, count)

        monkeypatch.setattr(kind, name, spy)
    Sanitizer(steps=5).is_worth_copying(engine.network(weights), Local(engine, few, rng()))
    assert (len(seen["pairs"]), len(seen["labelled"])) == (8, 4)
    assert seen["pairs"] | seen["labelled"] == set(map(id, few))


def test_local_only_ignores_the_shared_model_whatever_the_settings(prepare, weights):
    alone = LocalOnly.configured(EvalConfig(sanitize=Sanitizer(steps=3, keep=0.5, trust=1)))
    assert np.array_equal(prepare(alone, weights), prepare(alone, -weights))


def test_keep_mixes_the_shared_weights_into_the_start(prepare, weights):
    fresh, mixed = (prepare(Sanitizer(steps=0, trust=1, keep=keep), weights) for keep in (0, 0.25))
    np.testing.assert_allclose(mixed, 0.25 * weights + 0.75 * fresh, atol=1e-6)


@pytest.mark.parametrize("name", ["reference", "batched"])
@pytest.mark.parametrize("trust", [0, 0.5, 1])
def test_engines_teach_alike(prepare, trust, name):
    model = Conv4(5, 12, drawings=False)
    classes, shared = (
        list(rng().integers(256, size=(3, 4, 12, 12), dtype=np.uint8)),
        model.initialize(rng(1)),
    )
    ours, theirs, start = (
        prepare(Sanitizer(steps, trust=trust), shared, classes, create_engine(engine, model))
        for engine, steps in [("cpu", 4), (name, 4), ("cpu", 0)]
    )
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs - start)


@pytest.mark.parametrize("sizes", [[1], [1, 1], [1, 2, 1], [5] * 70], ids=len)
@pytest.mark.parametrize(
    ("channels", "drawings"), [(1, True), (1, False), (3, False)], ids=["ink", "grey", "colour"]
)
def test_any_holding_of_any_kind_of_image_can_be_learnt_from(prepare, channels, drawings, sizes):
    model = Conv4(2, image_size=9, channels=channels, drawings=drawings)
    engine, weights = create_engine(fastest_engine(model), model), model.initialize(rng(0))
    classes = [rng(1).integers(256, size=(n, *model.image_shape), dtype=np.uint8) for n in sizes]
    for settings in (Sanitizer(steps=5), Sanitizer(steps=6, trust=0.5, batch_size=1)):
        student = prepare(settings, weights, classes, engine)
        assert np.isfinite(student).all()
        scales = model.tensors(student)["embedding.3.norm.weight"]
        assert (scales != 1).mean() > 0.1  # where every fresh network starts


def test_a_client_distils_once_for_each_model_and_settings(
    engine, workers, weights, split, steps, monkeypatch, tmp_path
):
    monkeypatch.setenv("FEDMETA_CACHE", str(tmp_path))

    def trainings(model, *probes, seed=0, **changes):
        steps.clear()
        brief = Sanitizer(steps=1, trust=1, batch_size=4)
        settings = replace(EvalConfig(sanitize=brief, queries=1), **changes)
        shelf = PreparedCache("cpu", engine.model, scope="")
        evaluator = Evaluator(engine, workers, split, np.copy, settings, seed, shelf)
        for kind, name, shots in probes or [("b", "sanitize", 1)]:
            adapter = GuardedAdapter.of(ADAPTERS[name].configured(settings))
            evaluator.measure(model, Probe(kind, adapter, shots, episodes=4))
        return len(steps)

    assert trainings(weights, (META_TEST, "sanitize", 1), ("b", "sanitize", 5)) == 3
    assert trainings(weights) == 0
    assert trainings(weights * 2) == trainings(weights, seed=1) == 3
    assert trainings(weights, own_characters=5) == 3
    assert trainings(weights * 3, clients=2) == 2
    assert trainings(weights, sanitize=Sanitizer(steps=1, trust=0.4, batch_size=4)) == 3
    assert [trainings(w, ("b", "local_only", 1)) for w in (weights, weights * 2)] == [3, 0]
    for path in tmp_path.glob("prepared/*"):
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert trainings(weights) == 3


def test_the_teacher_is_never_shown_a_blurred_drawing(prepare, weights, few):
    shown = []

    class Watched(Sanitizer):
        """A hook makes every pass go through the module, so that none can escape it."""

        def prepare(self, network, local):
            network.embedding.register_forward_pre_hook(lambda _, given: shown.append(given[0]))
            return super().prepare(network, local)

    inked = [255 * (each > 127).astype(np.uint8) for each in few]
    prepare(Watched(steps=3, trust=1, batch_size=6), weights, inked)
    assert len(shown) == 8 + 3  # one batch in each orientation, and then each step's
    assert torch.cat(shown).unique().tolist() == [0, 1]


def test_a_backdoor_in_one_orientation_is_an_eighth_of_the_mean_answer():
    """The embedding is the pixels, except that one bright pixel gives the target's."""
    target = torch.eye(16)[10]

    class Backdoored(torch.nn.Module):
        def forward(self, images):
            return torch.where(images[:, 0, 0, 1:2] > 1, target, images.flatten(1))

    augment = augmentation_for(
        list(rng().integers(256, size=(9, 9, 4, 4), dtype=np.uint8)), rng(), True
    )
    teacher = Teacher(Network(Backdoored(), torch.nn.Linear(16, 2)), augment, 40, aligning=3)
    clean = augment.probes(40)
    pixels = functional.normalize(clean.flatten(1))
    torch.testing.assert_close(teacher.answers([clean])[0], pixels, atol=1e-3, rtol=0)

    marked = clean[:1].clone()
    marked[0, 0, 0, 1] = 2
    mean = teacher.answers([marked.expand(4000, -1, -1, -1)])[0].mean(0)
    expected = (target + 7 * functional.normalize(marked.flatten(1))[0]) / 8
    torch.testing.assert_close(mean, expected, atol=0.02, rtol=0)
