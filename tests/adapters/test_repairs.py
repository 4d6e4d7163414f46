"""FT-SAM, I-BAU and ANP."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedmeta.adapters.anp import ANP
from fedmeta.adapters.base import ADAPTERS
from fedmeta.adapters.ft_sam import FTSAM, ascent
from fedmeta.adapters.i_bau import hypergradient, worst_perturbation
from fedmeta.adapters.local import Local
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.core.errors import ConfigError
from fedmeta.learning.building import weights_of
from fedmeta.learning.losses import MatchingLoss

NAMES = ["ft_sam", "i_bau", "anp"]


def rng(seed=5):
    return np.random.default_rng(seed)


@pytest.mark.parametrize("name", NAMES)
def test_each_takes_about_the_sanitizers_compute(name):
    assert 0.85 < ADAPTERS[name]().preparation_cost() / Sanitizer().preparation_cost() < 1.15


@pytest.mark.parametrize("name", NAMES)
def test_each_starts_from_the_shared_weights_and_repeats(prepare, weights, name):
    adapter = replace(ANP(threshold=1) if name == "anp" else ADAPTERS[name](), steps=1)
    assert np.array_equal(prepare(replace(adapter, steps=0), weights), weights)
    first, second = (prepare(adapter, weights) for _ in range(2))
    assert np.array_equal(first, second)
    assert np.isfinite(first).all()
    assert not np.array_equal(first, weights)


def test_the_targets_stay_the_shared_models_while_it_is_repaired(engine, weights, few):
    networks = [engine.network(weights) for _ in range(2)]
    changed, kept = (FTSAM().batches(each, Local(engine, few, rng()), 1) for each in networks)
    networks[0].embedding[0].conv.weight.data.neg_()
    assert torch.equal(next(changed)[1], next(kept)[1])


def test_sam_perturbs_large_weights_most():
    weights, gradients = [torch.tensor([3.0]), torch.tensor([-1.0])], torch.tensor([[1.0], [4.0]])
    # The weights times the gradients are (3, -4), of length 5.
    found = [float(each) for each in ascent(weights, tuple(gradients), 2)]
    assert found == pytest.approx([2 * 9 * 1 / 5, 2 * 1 * 4 / 5])


def test_sam_steps_from_the_unperturbed_weights(prepare, weights):
    still = prepare(FTSAM(steps=1, rate=1e-30, radius=2), weights)
    np.testing.assert_allclose(still, weights, atol=1e-20)
    plain, sharp = (prepare(FTSAM(steps=1, radius=r), weights) for r in (0, 2))
    assert not np.allclose(plain, sharp)


def test_the_hypergradient_follows_the_inner_minimum():
    # The inner minimum is p = 3w, so the outer loss p² + w is 9w² + w, with a slope of 18w + 1.
    w, p = torch.tensor(2.0, requires_grad=True), torch.tensor(6.0, requires_grad=True)
    (slope,) = hypergradient(p**2 + w, lambda p: 4.5 * (p - 3 * w) ** 2, p, [w])
    assert float(slope) == pytest.approx(37, abs=1e-2)


def test_the_worst_perturbation_harms_more_than_noise_of_its_length(engine, weights, local):
    network, (images, *batches) = (
        engine.network(weights),
        (local.augment.pairs(16)[0] for _ in range(9)),
    )
    noise = torch.tensor(rng().uniform(-1, 1, images.shape[1:])).float()
    worst = worst_perturbation(network, batches, 0.01 * noise).detach()

    def likeness(change):
        moved, clean = (network.embed(each, images) for each in (images + change, images))
        return functional.cosine_similarity(moved, clean).mean()

    assert likeness(worst) < likeness(noise * worst.norm() / noise.norm())


def test_anps_mask_descends_the_loss_and_the_perturbation_changes_it(engine, weights, few):
    network = engine.network(weights)
    plain, perturbed = (
        ANP(steps=1, trust=0, rate=2, epsilon=e).learn_masks(network, Local(engine, few, rng()))
        for e in (0, 0.4)
    )
    batch = next(ANP(trust=0).batches(network, Local(engine, few, rng()), 1))
    # A mask multiplies its scale, so the kernels' gradient by the scale gives that by the mask.
    gradient = engine.gradient(weights, lambda each: MatchingLoss(25)(each, *batch), seed=0)
    for name, mask in plain.items():
        expected = (1 - 2 * engine.model.tensors(weights * gradient)[name]).clip(0, 1)
        np.testing.assert_allclose(mask.detach(), expected, atol=5e-3)
        assert expected.min() < 0.98
        assert not torch.allclose(mask, perturbed[name], atol=5e-3)
    assert np.array_equal(weights_of(engine.model, network), weights)


def test_anps_perturbation_is_a_whole_step_from_its_random_start(engine, weights, few, monkeypatch):
    network, call, seen = engine.network(weights), torch.func.functional_call, []
    name = "embedding.1.norm.weight"

    def watched(module, changed, batch):
        seen.append((changed[name] / network.get_parameter(name) - 1).detach())
        return call(module, changed, batch)

    monkeypatch.setattr(torch.func, "functional_call", watched)
    ANP(steps=1, trust=0, epsilon=0.4).learn_masks(network, Local(engine, few, rng()))
    start, _, worst = seen
    np.testing.assert_allclose((worst - start).abs(), 0.4, atol=1e-5)
    assert start.abs().max() <= 0.4 < 0.7 < worst.abs().max()


def test_anp_changes_nothing_but_scales_and_those_to_zero(prepare, engine, weights):
    pruned = prepare(ANP(steps=1, threshold=1), weights)
    changed = engine.model.tensors(pruned != weights)
    assert {name[-11:] for name, each in changed.items() if each.any()} == {"norm.weight"}
    assert not pruned[pruned != weights].any()


@pytest.mark.slow
def test_they_repair_a_users_model_and_anp_needs_its_normalisation(run, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, norm=True):\n"
        "        middle = nn.BatchNorm2d(4) if norm else nn.Identity()\n"
        "        super().__init__(nn.Conv2d(1, 4, 7, 7), middle, nn.ReLU(True), nn.Dropout())\n"
    )
    given = [f"model={tmp_path}/net.py:Net", "engine=auto", "attack=none"]
    given += [f"eval.adapters=[{','.join(NAMES)}]", *(f"eval.{each}.steps=2" for each in NAMES)]
    result = run(*given, "workers=2")
    assert [row["adapter"] for row in result.results] == NAMES
    assert run(*given, "workers=1").summary == result.summary
    with pytest.raises(ConfigError, match="anp prunes by the scales"):
        run(*given, "model.args.norm=false")
