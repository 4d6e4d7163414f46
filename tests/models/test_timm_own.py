"""timm's models as a user's own. Their batch normalisation also applies the activation."""

import copy

import numpy as np
import pytest
import torch

from fedmeta.core.randomness import stream
from fedmeta.data.tensors import as_tensor
from fedmeta.learning.choice import create_engine
from fedmeta.learning.losses import cross_entropy
from fedmeta.learning.optimizers import Adam
from fedmeta.learning.state import Learner
from fedmeta.models.module import HandedModel
from fedmeta.models.norms import batch_norms

pytestmark = pytest.mark.slow
timm = pytest.importorskip("timm")

IMAGES = stream(0).random((8, 64, 64, 3), np.float32)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    "name", ["efficientnet_b0", "mobilenetv3_small_050", "regnetx_002", "densenet121"]
)
def test_it_embeds_as_timm_does_with_the_same_statistics_and_trains(name, is_frozen):
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=0)
    images = as_tensor(IMAGES)
    with torch.no_grad():
        wanted = copy.deepcopy(module)(images)
        if is_frozen:
            for norm in batch_norms(module).values():
                norm.momentum = 1
            module(images)
            wanted = module.eval()(images)
    model = HandedModel(2, 64, channels=3, module=module).settled()
    engine, start = create_engine("reference", model), model.start(stream(0))
    # The support set alone gives the statistics, whatever other images come with it.
    found = engine.embed(start, np.concatenate([IMAGES, IMAGES[:2] / 2]), len(IMAGES))
    assert np.linalg.norm(found[:8] - wanted.numpy()) < 1e-3 * wanted.norm()

    learner = Learner.starting_from(start)
    list(engine.fit(learner, [(IMAGES, np.arange(8) % 2)] * 2, cross_entropy, Adam(1e-3)))
    before, after = model.tensors(start), model.tensors(learner.weights)
    assert np.isfinite(learner.weights).all()
    assert not [key for key in before if before[key].ndim > 1 and (before[key] == after[key]).all()]
