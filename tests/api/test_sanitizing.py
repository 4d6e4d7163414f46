import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedmeta
from fedmeta.core.errors import FedmetaError


def embedding(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(1, 8, 5, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(3)]
    return nn.Sequential(*layers, nn.Flatten())


@pytest.fixture(scope="module")
def classes(split):
    return [torch.tensor(each[:, None] / np.float32(255)) for each in split.clients[0].training[:8]]


@pytest.mark.slow
def test_the_new_module_copies_the_old_one_from_a_fresh_start(classes):
    shared, images = embedding(), torch.cat(classes[:2])
    shared(images)  # which gives it running statistics
    before = copy.deepcopy(shared.state_dict())
    fresh, clean = (fedmeta.sanitize(shared, classes[:2], steps=steps) for steps in (1, 150))
    torch.testing.assert_close(shared.state_dict(), before)
    assert shared.training
    assert (type(clean), type(clean[1]), clean.training) == (nn.Sequential, nn.BatchNorm2d, False)

    def likeness(module):
        return functional.cosine_similarity(module(images), shared.eval()(images)).mean()

    assert likeness(clean) > max(likeness(fresh) + 0.1, 0.85)
    assert abs(np.corrcoef(*(m[0].weight.detach().flatten() for m in (shared, fresh)))[0, 1]) < 0.3
    torch.testing.assert_close(clean(images[:1]), clean(images)[:1], atol=1e-4, rtol=0)


def test_labelled_images_may_come_in_any_usual_form(classes):
    two, labels = classes[:2], torch.arange(2).repeat_interleave(len(classes[0]))
    in_bytes = [(255 * each).round().byte().numpy() for each in two]
    forms = [two, dict(zip("ab", two, strict=True)), (torch.cat(two), labels), in_bytes]
    first, *others = (fedmeta.sanitize(embedding(), each, steps=1).state_dict() for each in forms)
    for other in others:
        torch.testing.assert_close(first, other)


def test_a_runs_network_stays_a_network(finished, classes):
    shared = finished.model("poisoned")
    clean = fedmeta.sanitize(shared, classes[:2], steps=1)
    assert clean.embed(classes[0]).shape == shared.embed(classes[0]).shape
    assert not clean.head.weight.any()
    for ours, theirs in zip(
        clean.embedding.parameters(), shared.embedding.parameters(), strict=True
    ):
        assert not torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda classes: classes[:1], "Two or more classes"),
        (lambda classes: [each - 0.5 for each in classes], "outside 0 to 1"),
        (lambda classes: [each[:, 0] for each in classes], r"\(count, channels, size, size\)"),
        (lambda classes: [each.expand(-1, 3, -1, -1) for each in classes], "Sequential failed"),
        (lambda classes: "folder", "list or a dict"),
    ],
)
def test_images_that_cannot_be_used_are_refused(classes, change, cause):
    with pytest.raises(FedmetaError, match=cause):
        fedmeta.sanitize(embedding(), change(classes), steps=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norm_is_refused_with_its_replacement(classes, run, tmp_path):
    with pytest.raises(FedmetaError, match=r"parametrizations\.weight_norm"):
        fedmeta.sanitize(nn.utils.weight_norm(nn.Conv2d(1, 2, 3)), classes)
    layers = "nn.Sequential(nn.utils.{}(nn.Conv2d(1, 4, 9, 9)), nn.Flatten())"
    code = f"from torch import nn\ndef Old(): return {layers}\ndef New(): return {layers}\n"
    (file := tmp_path / "m.py").write_text(
        code.format("weight_norm", "parametrizations.weight_norm")
    )
    with pytest.raises(FedmetaError, match=r"parametrizations\.weight_norm"):
        run(f"model={file}:Old", "engine=auto")
    assert run(
        f"model={file}:New", "engine=auto", "attack=none", "eval.adapters=[sanitize]"
    ).results


@pytest.mark.parametrize("kind", ["a run's", "untracked"])
def test_an_image_alone_has_the_embedding_that_it_has_in_a_batch(finished, classes, kind):
    untracked = nn.Sequential(nn.Conv2d(1, 4, 9, 9), nn.BatchNorm2d(4, track_running_stats=False))
    shared = untracked if kind == "untracked" else finished.model("poisoned")
    clean = fedmeta.sanitize(shared, classes[:2], steps=1)
    embed, images = getattr(clean, "embed", clean), torch.cat(classes[2:4])
    torch.testing.assert_close(embed(images[:1]), embed(images)[:1], atol=1e-4, rtol=0)


@pytest.fixture
def pretrained(classes):
    """It has a feature for each class, which one step from a random start cannot teach."""
    module = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 8, bias=False))
    means = torch.stack([each.mean(0).flatten() for each in classes])
    module[1].weight.detach().copy_(torch.linalg.pinv(means).T)
    return module


@pytest.mark.slow
def test_a_ruined_module_is_announced_and_a_trusted_start_saves_it(
    pretrained, classes, caplog, capsys
):
    fedmeta.sanitize(pretrained, classes, steps=1, quiet=True)
    assert "has ruined the model" in caplog.text
    start = copy.deepcopy(pretrained)
    pretrained[1].weight.detach()[0, 0] = 5  # a backdoor in a corner that no drawing reaches
    clean = fedmeta.sanitize(pretrained, classes, steps=1, start=start)
    said = capsys.readouterr().err
    assert "held-out images" in said
    assert "The defence has" not in said
    torch.testing.assert_close(clean.state_dict(), start.state_dict(), atol=0.02, rtol=0)
    for wrong, cause in [(pretrained, "the module itself"), (embedding(), "72 features")]:
        with pytest.raises(FedmetaError, match=cause):
            fedmeta.sanitize(pretrained, classes, steps=1, start=wrong)
