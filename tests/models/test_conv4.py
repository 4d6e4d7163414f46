import numpy as np
import pytest
import torch

from fedmeta.learning.building import Conv4Module
from fedmeta.learning.engine import Engine
from fedmeta.models.conv4 import Conv4, PooledConv4


def test_conv4_is_the_pytorch_modules_whole_state():
    model = Conv4(5)
    state = Conv4Module(model).state_dict()
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == model.shapes
    assert model.parameters == 9 * 64 + 3 * 9 * 64 * 64 + 4 * 2 * 64 + 256 * 5 + 5


def test_the_pooled_model_keeps_one_place_and_embeds_as_it_trains():
    model, images = PooledConv4(5), np.random.default_rng(1).random((10, 28, 28), np.float32)
    weights, engine = model.initialize(np.random.default_rng(0)), Engine(model)
    x = torch.tensor(images)[:, None]
    for block in range(4):
        filters = torch.tensor(model.tensors(weights)[f"embedding.{block}.conv.weight"])
        x = torch.nn.functional.conv2d(x, filters, padding=1)
        x = torch.max_pool2d(torch.nn.functional.batch_norm(x, None, None, training=True).relu(), 2)
    assert x.shape == (10, model.features, 1, 1) == (10, 64, 1, 1)
    np.testing.assert_allclose(engine.embed(weights, images, 10), x.flatten(1), atol=1e-4)
    trained = engine.network(weights).embed(torch.tensor(images)).detach()
    np.testing.assert_allclose(trained, x.flatten(1), atol=1e-4)


def test_initial_weights_are_glorots(engine, weights):
    for name, tensor in engine.model.tensors(weights).items():
        if tensor.ndim > 1:
            theirs = torch.empty(tensor.shape)
            torch.nn.init.xavier_uniform_(theirs, generator=torch.Generator().manual_seed(0))
            assert np.abs(tensor).max() == pytest.approx(float(theirs.abs().max()), rel=0.02), name


def test_rows_of_updates_are_viewed_by_layer_as_each_one_is():
    model = Conv4(3, channels=3)
    rows = np.arange(2 * model.parameters, dtype=np.float32).reshape(2, -1)
    for name, both in model.tensors(rows).items():
        assert np.shares_memory(both, rows)
        assert np.array_equal(both, [model.tensors(row)[name] for row in rows])
