import shlex

import numpy as np
import pytest

import fedmeta
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.local import Local
from fedmeta.adapters.untrained import ClassMeans
from fedmeta.core.errors import FedmetaError
from fedmeta.core.plugins import Plugin, PluginConfig
from fedmeta.core.randomness import stream
from fedmeta.data.episodes import Examples
from fedmeta.storage.folder import RunFolder

SOURCE = """
import copy
import random

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune

from fedmeta.extend import Adapter, Sanitizer

class Plain(Adapter):
    pass

class Careless(Adapter):
    '''It copies the network, leaves it in training mode and goes round `embed`.'''
    def adapt(self, network, support):
        layers = nn.Sequential(copy.deepcopy(network).embedding, nn.Flatten()).train()
        means = nn.functional.one_hot(support.labels).T.float() @ layers(support.images)
        unit = nn.functional.normalize
        return lambda images: 25 * unit(layers(images)) @ unit(means).T

class Walking(Adapter):
    def adapt(self, network, support):
        blocks = list(copy.deepcopy(network.embedding))
        def features(images):
            for block in blocks:
                images = block(images)
            return images.flatten(1)
        means = nn.functional.one_hot(support.labels).T.float() @ features(support.images)
        unit = nn.functional.normalize
        return lambda images: 25 * unit(features(images)) @ unit(means).T

class Listing(Plain):
    def __init__(self):
        self.dead = []
    def prepare(self, network, local):
        self.dead.append(3)
        return network
    def adapt(self, network, support):
        return super().adapt(network, support)

class HeadHooked(Adapter):
    def prepare(self, network, local):
        network.head.register_forward_hook(lambda module, inputs, output: -output)
        return network

class Noisy(Adapter):
    def __init__(self, log=None):
        self.log = log

    def prepare(self, network, local):
        if self.log:
            with open(self.log, "a") as file:
                print("prepared", file=file)
        student = local.fresh()
        draws = [torch.rand(()).item(), np.random.rand(), random.random(), local.rng.random()]
        student.register_buffer("draws", torch.tensor(draws))
        student.head = nn.Linear(student.head.in_features, 7)
        return student.requires_grad_(False)

    def adapt(self, network, support):
        assert network.draws.shape == (4,) and network.head.out_features == 7
        assert not network.trainable()
        return super().adapt(network, support)

class Pruning(Adapter):
    def prepare(self, network, local):
        norms = [each for each in network.modules() if isinstance(each, nn.BatchNorm2d)]
        prune.l1_unstructured(norms[-1], "weight", 0.5)
        return network

class Hooked(Adapter):
    def prepare(self, network, local):
        network.embedding.register_forward_hook(lambda module, inputs, output: -output)
        return network

class Forgetful(Adapter):
    def prepare(self, network, local):
        pass

class Stateful(Adapter):
    mean = 0
    def prepare(self, network, local):
        self.mean = 1
        return network
    def adapt(self, network, support):
        return super().adapt(network, support)

class Diverging(Adapter):
    def prepare(self, network, local):
        network.embedding[0].conv.weight.data /= 0
        network.embedding[0].conv.weight.data *= 0
        return network

class Labels(Adapter):
    def adapt(self, network, support):
        return lambda images: network(images).argmax(1)

class Broken(Adapter):
    def adapt(self, network, support):
        return 1 / 0

class Wary(Sanitizer):
    def is_worth_copying(self, shared, local):
        return False

class Untrained(Adapter):
    is_control = True

class Peeking(Untrained):
    earlier_rounds = (1,)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my code.py").write_text(SOURCE)
    return tmp_path / "my code.py"


@pytest.fixture
def adapter(file):
    return lambda name: GuardedAdapter.of(Plugin.find("adapter", PluginConfig(f"{file}:{name}")))


@pytest.fixture
def episode(split):
    support = Examples.of_classes([each[:2] for each in split.meta_test[:3]])
    return support, Examples.of_classes([each[2:5] for each in split.meta_test[:3]]).images


def adapted(adapter, engine, start, support):
    return next(adapter.adapt(engine, adapter.start(engine.model, start), support, stream(0)))


@pytest.mark.parametrize("transductive", [False, True])
@pytest.mark.parametrize("name", ["Plain", "Careless", "Walking"])
def test_queries_get_the_support_sets_statistics(
    adapter, engine, weights, episode, name, transductive
):
    support, queries = episode
    ours = adapted(GuardedAdapter.of(ClassMeans()), engine, weights, support)
    theirs = adapted(adapter(name), engine, weights, support)
    scores = theirs.scores(queries, transductive=transductive)
    alone = theirs.scores(queries[:1], transductive=transductive)
    assert np.allclose(alone, scores[:1], atol=1e-3) != transductive
    if not transductive:
        np.testing.assert_allclose(scores, ours.scores(queries), atol=1e-3)


def test_what_prepare_makes_reaches_adapt_and_follows_the_seed(
    adapter, engine, weights, split, episode
):
    noisy, classes = adapter("Noisy"), split.clients[0].training[:3]
    first, again, other = (
        noisy.prepare(weights, Local(engine, classes, stream(n))) for n in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    draws = [noisy.start(engine.model, each).model.given["draws"] for each in (first, other)]
    assert (draws[0] != draws[1]).all()
    assert adapted(noisy, engine, first, episode[0]).scores(episode[1]).shape == (9, 3)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Pruning", "other layers.*prune.remove"),
        ("Hooked", "cannot be stored"),
        ("Forgetful", "must return a Network, not NoneType"),
        ("Stateful", r"changes self\.mean.*register_buffer"),
        ("Listing", r"changes self\.dead"),
        ("HeadHooked", "cannot be stored"),
        ("Diverging", "conv.weight is not a number"),
        ("Labels", r"logits of shape \(9, 3\), not \(9,\)"),
        ("Broken", r"my code.py, line \d+: ZeroDivisionError"),
        ("nn", "nn failed"),
        ("Peeking", "A control may see no shared model"),
    ],
)
def test_a_mistake_is_named_and_never_measured(
    adapter, engine, weights, split, episode, name, cause
):
    def measure():
        made = adapter(name)
        local = Local(engine, split.clients[0].training[:3], stream(0))
        start = made.prepare(weights, local) if made.prepares else weights
        adapted(made, engine, start, episode[0]).scores(episode[1])

    with pytest.raises(FedmetaError, match=cause):
        measure()


@pytest.mark.slow
def test_a_run_names_its_rows_and_prepares_once_for_each_model(run, file, own_cache, tmp_path):
    log = tmp_path / "log"
    settings = [f"eval.adapters=[class_means,{file}:Plain,{file}:Noisy]", "cache=true"]
    settings += [f"eval.args.Noisy.log={log}", "recover.rounds=0"]
    first = run(*settings)
    rows = {(row["model"], row["adapter"]): row for row in first.results}
    assert [adapter for model, adapter in rows if model == "clean"] == [
        "class_means",
        "Plain",
        "Noisy",
    ]
    plain, ours = (rows["poisoned", name]["accuracy"] for name in ("Plain", "class_means"))
    assert plain == pytest.approx(ours, abs=0.021)
    assert first.summary["engine"] == "cpu"
    assert "<b>Noisy</b> is your own code" in first.report.read_text()

    assert log.read_text().count("prepared") == 2
    command = shlex.split(RunFolder(first.folder).manifest().command)[2:]
    assert fedmeta.run([*command, f"out={tmp_path / 'again'}"], quiet=True).results == first.results
    assert fedmeta.evaluate(first.folder, quiet=True).results == first.results


@pytest.mark.slow
def test_a_subclass_of_the_sanitizer_and_a_users_control_are_measured_as_ours(run, file):
    adapters = f"eval.adapters=[finetune,local_only,{file}:Wary,{file}:Untrained]"
    result = run(adapters, "eval.args.Wary.steps=3", "recover.rounds=0", "eval.episodes=4")
    rows = {(row.pop("model"), row.pop("adapter")): row for row in map(dict, result.results)}
    assert rows["poisoned", "Wary"] == rows["poisoned", "local_only"]
    assert rows["clean", "Untrained"] == rows["poisoned", "Untrained"]
    assert rows["clean", "finetune"] != rows["poisoned", "finetune"]
    stored = [each.name.split("-")[0] for each in result.folder.glob("predictions/*ntrained*")]
    assert stored == ["any"] * 3
    loaded = fedmeta.load(result.folder)
    assert "Untrained" in set(loaded.predictions()["adapter"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("eval.adapters=[a.py:Plain,b.py:Plain]", "Two adapters are called Plain"),
        ("eval.adapters=[a.py:Absent]", "eval.adapters: .*a.py defines no Absent"),
        ("eval.adapters=[a.py:Plain] eval.args.Plian.x=1", "eval.args.Plian has no effect"),
        ("eval.adapters=[a.py:Plain] eval.Plain.x=1", "is eval.args.Plain.x"),
        ("eval.adapters=[a.py:Plain] eval.args.Plain.x=1", "Plain failed"),
        ("eval.adapters=[a.py:Wary] eval.args.Wary.trust=2", "trust=2 must be from 0 to 1"),
        ("eval.adapters=[custom]", "FILE.py:Name"),
    ],
)
def test_a_bad_choice_is_refused_before_training(run, tmp_path, monkeypatch, settings, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text(SOURCE)
    with pytest.raises(FedmetaError, match=cause):
        run(*settings.split())
    assert not list(tmp_path.glob("run*"))


def test_a_package_that_was_edited_after_its_import_is_refused(tmp_path, monkeypatch):
    (tmp_path / "edited_package").mkdir()
    (file := tmp_path / "edited_package" / "code.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    settings = PluginConfig("edited_package.code.Plain")
    before = Plugin.find("adapter", settings, tmp_path)
    file.write_text(SOURCE + "# edited")
    after = Plugin.find("adapter", settings, tmp_path)
    assert after.sha256 != before.sha256
    GuardedAdapter.of(after)
    file.write_text(SOURCE)
    with pytest.raises(FedmetaError, match="edited since Python imported it"):
        Plugin.find("adapter", settings, tmp_path)
