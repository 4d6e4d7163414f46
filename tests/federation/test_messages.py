"""Weights on their way between the server and a client."""

import numpy as np
import pytest
from flwr.common.serde import array_record_from_proto, array_record_to_proto

from fedmeta.core.randomness import stream
from fedmeta.federation import messages
from fedmeta.models.conv4 import Conv4

MODEL = Conv4(3, 8)
WEIGHTS = stream(0).random(MODEL.parameters, np.float32)


def test_weights_cross_the_network_whole_and_neither_side_can_change_the_others():
    weights = WEIGHTS.copy()
    record = messages.pack(MODEL, weights)
    weights[:] = 0
    messages.unpack(MODEL, record)[:] = 0
    carried = array_record_from_proto(array_record_to_proto(record))
    assert np.array_equal(messages.unpack(Conv4(3, 8), carried), WEIGHTS)


class Reordered(Conv4):
    def _order(self, shape):
        return None


class Renamed(Conv4):
    @property
    def embedding_shapes(self):
        return {f"{name}_": shape for name, shape in super().embedding_shapes.items()}


@pytest.mark.parametrize("other", [Reordered(3, 8), Renamed(3, 8)])
def test_as_many_weights_of_another_model_are_refused(other):
    assert other.parameters == MODEL.parameters
    with pytest.raises(ValueError, match="different tensors"):
        messages.unpack(other, messages.pack(MODEL, WEIGHTS))
