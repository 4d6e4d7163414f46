"""The frozen backbone that networks share, around a small network of this file's own."""

import copy

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

from fedmeta.models.pretrained.backbone import Backbone
from fedmeta.models.pretrained.features import Features
from fedmeta.models.pretrained.loading import Encoder
from fedmeta.models.pretrained.tuned import FullRank, LowRank, Tuned

IMAGES = torch.rand(11, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Counting(nn.Sequential):
    """Its copies share one list of the images that have passed."""

    def __init__(self):
        super().__init__(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 6)
        )
        seen = set()
        self.seen = lambda: seen
        self.register_forward_pre_hook(lambda _, given: seen.update(map(bytes_of, given[0])))


def bytes_of(image):
    return image.detach().numpy().tobytes()


def backbone_with(identity=None):
    torch.manual_seed(0)
    return Backbone(Encoder(Counting(), 8, [0.5] * 3, [0.25] * 3), identity)


def tuned(backbone, kind):
    changes = {}
    if kind == "lora":
        changes = {name: LowRank(each.shape, 2) for name, each in backbone.layers().items()}
    elif kind == "all":
        changes = {n: FullRank(each.shape) for n, each in backbone.encoder.named_parameters()}
    return Tuned(backbone, 6, changes)


def trained(module):
    optimizer = torch.optim.Adam(module.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        module(IMAGES).square().sum().backward()
        optimizer.step()
    return module


KINDS = pytest.mark.parametrize("kind", ["head", "lora", "all"])


@KINDS
def test_it_starts_as_the_frozen_network_and_training_leaves_that_alone(kind):
    backbone = backbone_with()
    expected = backbone.encoder.network((IMAGES - 0.5) / 0.25)
    before, module = copy.deepcopy(backbone.encoder.state_dict()), tuned(backbone, kind)
    torch.testing.assert_close(module(IMAGES), expected)
    start = copy.deepcopy(module.state_dict())
    trained(module.train())
    assert not any(each.equal(start[name]) for name, each in module.state_dict().items())
    torch.testing.assert_close(backbone.encoder.state_dict(), before, rtol=0, atol=0)


@KINDS
def test_known_images_get_the_answers_of_the_present_weights(kind):
    module = tuned(backbone_with(), kind)
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(module(IMAGES), module.standalone()(IMAGES))
        trained(module)


def test_copies_embed_an_image_once_in_any_layout_and_order():
    backbone = backbone_with()
    seen, module = backbone.encoder.network.seen(), tuned(backbone, "head")
    first = module(IMAGES)
    assert len(seen) == len(IMAGES)
    seen.clear()
    again = copy.deepcopy(module)(IMAGES.flip(0).contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(again.flip(0), first)
    assert not seen


def test_one_pixel_makes_another_image():
    module, marked = tuned(backbone_with(), "head"), IMAGES.clone()
    marked[3, 1, 4, 4] += 1 / 255
    assert (module(IMAGES) != module(marked)).any(1).tolist() == [n == 3 for n in range(11)]


def test_an_image_has_the_same_bits_whatever_it_was_first_embedded_with():
    together, apart = backbone_with().embed(IMAGES, {}), backbone_with()
    assert torch.cat([apart.embed(each[None], {}) for each in IMAGES]).equal(together)


def test_a_gradient_reaches_images_that_are_known():
    module = tuned(backbone_with(), "head")
    module(IMAGES)
    slopes = []
    for each in (module, module.standalone()):
        images = IMAGES.clone().requires_grad_()
        slopes += torch.autograd.grad(each(images).square().sum(), images)
    torch.testing.assert_close(*slopes)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_holds_the_backbone_and_not_the_cached_answers():
    module = tuned(backbone_with(), "head")
    traced = torch.jit.trace(module, IMAGES[:4], check_trace=False)
    torch.testing.assert_close(traced(IMAGES[4:8]), module(IMAGES[4:8]))


def test_rounded_features_never_stand_for_exact_ones():
    backbone = backbone_with()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = backbone.embed(IMAGES, {})
    exact = backbone.embed(IMAGES, {})
    torch.testing.assert_close(exact, backbone.encoder(IMAGES))
    assert 0 < (rounded - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize(("second", "passes"), [("one", 0), ("another", 11), (None, 11)])
def test_a_later_process_finds_the_features_of_the_same_backbone(own_cache, second, passes):
    expected, later = backbone_with("one").embed(IMAGES, {}), backbone_with(second)
    assert later.embed(IMAGES, {}).equal(expected)
    assert len(later.encoder.network.seen()) == passes
    assert not any(each.stat().st_mode & 0o077 for each in own_cache.rglob("features/*/*"))


def test_nothing_is_stored_of_a_changed_backbone_or_unasked(own_cache):
    module = trained(tuned(backbone_with("one"), "lora"))
    with torch.no_grad():
        module(IMAGES)
    backbone_with().embed(IMAGES, {})
    assert not list(own_cache.rglob("features/*/*"))


def test_many_files_are_merged_and_a_damaged_one_costs_only_its_images(own_cache):
    images, asked = np.arange(120, dtype=np.float32).reshape(60, 2), []

    def doubled(some):
        return lambda places: asked.extend(places) or 2 * some[places]

    first = Features("key")
    for each in images[:, None]:
        first.of(each, doubled(each))
    damaged = next((own_cache / "features" / "key").iterdir())
    tensors = load_file(damaged)
    save_file(tensors | {"features": tensors["features"] + 1}, damaged)
    asked.clear()
    assert np.array_equal(Features("key").of(images, doubled(images)), 2 * images)
    assert len(asked) == 1
    assert len(list((own_cache / "features" / "key").iterdir())) == 2
