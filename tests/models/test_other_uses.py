"""Modules that were written for other uses: their layers, inputs, outputs and derivatives."""

import copy
import io
from collections import namedtuple
from dataclasses import make_dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fedmeta.adapters.i_bau import hypergradient
from fedmeta.core.errors import FedmetaError
from fedmeta.core.randomness import stream
from fedmeta.core.workers import Workers
from fedmeta.data.episodes import Examples
from fedmeta.data.tensors import as_tensor
from fedmeta.learning.algorithms.base import LocalTraining
from fedmeta.learning.algorithms.maml import Maml
from fedmeta.learning.choice import create_engine
from fedmeta.learning.losses import cross_entropy
from fedmeta.learning.optimizers import Adam
from fedmeta.learning.state import Learner, ReptileConfig
from fedmeta.models.module import HandedModel
from fedmeta.models.norms import estimate_statistics, fix_statistics

IMAGES, LABELS = stream(0).random((12, 8, 8), np.float32), np.arange(12) % 3


class NormThenTanh(nn.BatchNorm2d):
    def forward(self, maps):
        return super().forward(maps).tanh()


class CallsTheFunction(nn.BatchNorm2d):
    """Like timm's layers, this does not call its base's `forward`."""

    def forward(self, maps):
        by_batch = self.training or self.running_mean is None
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(maps, *statistics, self.weight, self.bias, by_batch).tanh()


class ByHand(nn.BatchNorm2d):
    def forward(self, maps):
        return maps - self.running_mean[:, None, None]


def then_tanh(width):
    return nn.Sequential(nn.BatchNorm2d(width), nn.Tanh())


class Net(nn.Module):
    def __init__(self, norm=then_tanh, channels=1, output=lambda x: x, call=lambda f, x: f(x)):
        super().__init__()
        self.early = nn.Sequential(nn.Conv2d(channels, 4, 3, bias=False), norm(4))
        self.late = nn.Sequential(nn.Conv2d(4, 4, 3, bias=False), norm(4))
        self.output, self.call = output, call

    def forward(self, images):
        return self.output(self.late(self.call(self.early, images)).flatten(1))


def model_of(module, channels=1):
    return HandedModel(3, 8, channels=channels, module=module).settled()


def outcomes(model, images=IMAGES):
    """Return trained weights, their features, and a gradient through a support set's statistics."""
    engine, weights = create_engine("reference", model), stream(1).normal(0, 0.3, model.parameters)
    learner = Learner(weights.astype(np.float32), np.full(model.parameters, 1e-3, np.float32))
    list(engine.fit(learner, [(images, LABELS)] * 2, cross_entropy, Adam(0.01)))
    support, queries = as_tensor(images).chunk(2)
    gradient = engine.gradient(learner.weights, lambda net: net.embed(queries, support).sum(), 0)
    return np.concatenate(
        [learner.weights, engine.embed(learner.weights, images, 6).flat, gradient]
    )


@pytest.mark.parametrize("norm", [NormThenTanh, CallsTheFunction])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_fused_norm_does_what_its_parts_do(norm, is_frozen):
    fused, plain = (model_of(Net(each).train(not is_frozen)) for each in (norm, then_tanh))
    assert len(fused.template.frozen_norms) == 2 * is_frozen
    np.testing.assert_allclose(outcomes(fused), outcomes(plain), atol=1e-5)
    np.testing.assert_allclose(outcomes(fused.blank), outcomes(plain.blank), atol=1e-5)


def test_a_fused_norm_keeps_its_type_and_can_be_saved():
    module = copy.deepcopy(
        model_of(nn.Sequential(nn.Conv2d(3, 2, 3), NormThenTanh(2))).template.module
    )
    torch.save(module, file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert isinstance(again[1], NormThenTanh)
    assert torch.equal(again(as_tensor(IMAGES)), module(as_tensor(IMAGES)))


@pytest.mark.slow
def test_a_fitted_module_exports_with_its_support_sets_statistics():
    given = Net(CallsTheFunction, 3, lambda features: {"pooler_output": features})
    module, images = copy.deepcopy(model_of(given).template.module), as_tensor(IMAGES)
    wanted = module(images)
    fix_statistics(module, images)
    exported = torch.export.export(module, (images,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.testing.assert_close(exported.module()(images[:3]), wanted[:3])


@pytest.mark.parametrize(
    "output",
    [
        lambda x: {"anything": x, "loss": x.sum()},
        lambda x: {"last_hidden_state": -x, "pooler_output": x, "attentions": None},
        lambda x: (x,),
        lambda x: [None, x, x.mean()],
        lambda x: namedtuple("Output", ["logits", "features"])(-x, x),
        lambda x: make_dataclass("Output", ["embedding"])(x),
    ],
)
def test_the_features_are_found_among_other_outputs(output):
    assert np.array_equal(outcomes(model_of(Net(output=output))), outcomes(model_of(Net())))


def test_a_model_for_colour_gets_grey_in_each_channel():
    module, colour = Net(channels=3), IMAGES[..., None].repeat(3, axis=3)
    found, wanted = outcomes(model_of(module)), outcomes(model_of(module, 3), colour)
    np.testing.assert_allclose(found, wanted, atol=1e-4)  # the layouts round differently
    estimate_statistics(module, ["early.1.0"], [as_tensor(IMAGES)])
    mean = module.early[0](as_tensor(colour)).mean((0, 2, 3))
    torch.testing.assert_close(module.early[1][0].running_mean, mean)


def reentrant(block, maps):
    return checkpoint(block, maps, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("module", "channels", "cause"),
    [
        (Net(ByHand), 1, r"ByHand must call `super\(\).forward`"),
        (Net(output=lambda x: (x, x[:, :5])), 1, r"a tuple with 0: .*\(2, 64\), 1: .*\(2, 5\)"),
        (Net(output=lambda x: x.sum(1)), 1, r"returned a tensor of shape \(2,\)"),
        (Net(), 3, "takes grey ones.*data.channels=1"),
        (Net(channels=4), 1, r"4 channels.*shape \(2, 1, 8, 8\).*data.channels"),
        (Net().requires_grad_(False), 1, r"requires_grad_\(\).*nn.Linear\(64, 64\)"),
        (Net(call=reentrant), 1, "never train: early.0.weight.*Call the block directly"),
        (nn.Sequential(nn.Conv2d(1, 1, 1), Net(call=reentrant)), 1, "never train: 1.early"),
    ],
)
def test_a_refusal_says_what_to_change(module, channels, cause):
    with pytest.raises(FedmetaError, match=cause):
        model_of(module, channels)


@pytest.mark.slow
def test_a_run_names_the_parameters_that_get_no_gradient(run, tmp_path, caplog, no_report):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self):\n"
        "        super().__init__(nn.Conv2d(1, 2, 7, 7), nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1))\n"
        "    def forward(self, images):\n"
        "        maps = self[1](self[0](images).detach())\n"
        "        return maps if self.training and len(maps) == 2 else self[2](maps)\n"
    )
    run(f"model={tmp_path / 'net.py'}:Net", "engine=auto", "attack=none", "pretrain.rounds=1")
    assert "so they never train: 0.weight, 0.bias. If" in caplog.text


def maml_gradient(model):
    engine = create_engine("reference", model)
    local = LocalTraining(engine, Workers(1), ReptileConfig(), None, None)
    support, queries = Examples(IMAGES[:6], LABELS[:6]), Examples(IMAGES[6:], LABELS[6:])
    return Maml().episode_gradient(local, model.initialize(stream(0)), support, queries)


def test_other_checkpointing_trains_and_is_refused_where_it_would_be_wrong():
    def recomputed(block, maps):
        return checkpoint(block, maps, use_reentrant=False)

    frozen = model_of(Net(call=recomputed).eval())
    np.testing.assert_allclose(outcomes(frozen), outcomes(model_of(Net().eval())), atol=1e-5)
    with pytest.raises(FedmetaError, match=r"without the changed weights\. Call the block"):
        maml_gradient(frozen)
    with pytest.raises(FedmetaError, match=r"without the support set's statistics\. Call the"):
        outcomes(frozen.blank)


class Attends(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.patches, self.way = nn.Conv2d(1, 8, 4, 4), way
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).mT.contiguous()
        if self.way == "layer":
            return self.layer(tokens)
        heads, mask = tokens[:, None], torch.ones(4, 4, dtype=torch.bool).tril()
        return functional.scaled_dot_product_attention(
            heads, key=heads, value=heads, attn_mask=mask
        )


@pytest.mark.parametrize("way", ["function", "layer"])
def test_maml_differentiates_attention_twice(way):
    model = model_of(Attends(way))
    engine, weights = create_engine("reference", model), model.initialize(stream(0))
    batches = [Examples(IMAGES[s], LABELS[s]).batch("cpu") for s in (slice(6), slice(6, 12))]
    with sdpa_kernel(SDPBackend.MATH):
        wanted = engine.gradient(weights, lambda network: Maml().loss(network, *batches), 0)
    np.testing.assert_allclose(maml_gradient(model), wanted, atol=1e-4)


def test_i_bau_differentiates_attention_twice():
    module, images = Attends("function"), as_tensor(IMAGES)

    def found():
        point = torch.zeros(1, 8, 8, requires_grad=True)
        outer, weights = module(images + point).mean(), [module.patches.weight]
        return hypergradient(outer, lambda p: module(images + p).square().mean(), point, weights)

    with sdpa_kernel(SDPBackend.MATH):
        wanted = found()
    torch.testing.assert_close(found(), wanted)
