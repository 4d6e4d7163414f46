"""Packed weights are encoded only when they are looked at, which nobody may be able to tell."""

import copy
import pickle

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.common.serde import array_record_from_proto, array_record_to_proto

from fedmeta.core.randomness import stream
from fedmeta.federation import messages
from fedmeta.models.conv4 import Conv4

MODEL = Conv4(3, 8)
WEIGHTS = stream(0).random(MODEL.parameters, np.float32)


def by_flower(weights):
    tensors = MODEL.tensors(weights).items()
    return ArrayRecord({name: Array(np.ascontiguousarray(each)) for name, each in tensors})


@pytest.mark.parametrize(
    "carry",
    [
        lambda record: record,
        copy.deepcopy,
        ArrayRecord.copy,
        lambda record: pickle.loads(pickle.dumps(record)),  # as Ray does
        lambda record: array_record_from_proto(array_record_to_proto(record)),
    ],
)
def test_a_record_is_flowers_own_however_it_travels(carry):
    weights = WEIGHTS.copy()
    record = messages.pack(MODEL, weights)
    weights[:] = 0
    carried = carry(record)
    for _ in range(2):  # before and after it is looked at
        received = messages.unpack(MODEL, carried)
        assert np.array_equal(received, WEIGHTS)
        received[:] = 0
        assert carried == by_flower(WEIGHTS) == carried
    assert next(reversed(carried.keys())) == "head.bias"
    assert carried.object_id == by_flower(WEIGHTS).object_id


@pytest.mark.parametrize("is_opened", [False, True])
def test_an_edit_counts_and_changes_no_copy(is_opened):
    record = messages.pack(MODEL, WEIGHTS)
    if is_opened:
        assert len(record) == 14
    edited = copy.deepcopy(record)
    edited["head.bias"].data = Array(np.full(3, 7, np.float32)).data
    assert messages.unpack(MODEL, edited)[-3:].tolist() == [7, 7, 7]
    assert np.array_equal(messages.unpack(MODEL, record), WEIGHTS)
    del edited["head.bias"]
    with pytest.raises(ValueError, match="missing or unexpected tensors: head"):
        messages.unpack(MODEL, edited)


@pytest.mark.parametrize(
    ("model", "weights", "fault"),
    [
        (MODEL, WEIGHTS * np.float32("nan"), "not all finite"),
        (MODEL, WEIGHTS.astype(np.float64), "is float64"),
        (MODEL, WEIGHTS[1:], "the model has"),
        (Conv4(4, 8), np.zeros(Conv4(4, 8).parameters, np.float32), "head.weight is"),
    ],
)
def test_weights_that_were_never_encoded_are_checked_all_the_same(model, weights, fault):
    with pytest.raises(ValueError, match=fault):
        messages.unpack(MODEL, messages.pack(model, weights))
