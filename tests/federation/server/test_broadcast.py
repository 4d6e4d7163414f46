"""What a defence sends down, as clients receive it from a server that they do not trust."""

from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord

from fedmeta.core.errors import RunError
from fedmeta.extend import Defense
from fedmeta.federation.messages import DEFENSE


class Sending(Defense):
    def broadcast(self, shared, memory):
        return {"round": shared.round_number, "rows": np.eye(2, dtype=bool)}

    def client_postprocess(self, change, current):
        return change


@pytest.fixture
def sites(sites):
    """Each has `Sending` as its own code."""
    for site in sites:
        site.plugin = lambda kind: SimpleNamespace(build=lambda base: Sending())
    return sites


def altering(alter):
    def around(client, message, answer):
        if client == 2 and DEFENSE in message.content:
            alter(message.content)
        return answer()

    return around


def sending(**arrays):
    return altering(lambda content: content[DEFENSE].update(arrays))


@pytest.mark.parametrize("name", ["plain", "secure"])
def test_numbers_and_arrays_arrive_as_they_were_sent(federate, sites, name):
    received, train = [], sites[0].train
    sites[0].train = lambda request: received.append(request.defense.received) or train(request)
    federate(sites, defense=Sending(), rounds=2, name=name)
    assert [each["round"] for each in received] == [1, 2]
    assert received[0]["rows"].tolist() == [[True, False], [False, True]]


def claiming_more():
    data = Array(np.zeros(5)).data.replace(b"(5,), }" + b" " * 13, b"(50000000000000,), }")
    return Array("float64", (5,), "numpy.ndarray", data)


@pytest.mark.parametrize(
    ("around", "reason"),
    [
        (sending(rows=Array(np.array(["import os"]))), "rows is not finite numbers"),
        (sending(rows=Array(np.array([np.inf]))), "rows is not finite numbers"),
        (sending(rows=claiming_more()), "cannot be decoded"),
        (sending(rows=Array("uint8", (1,), "numpy.ndarray", bytes(2**25))), "exceeds 18,584,656"),
        (sending(**dict.fromkeys(map(str, range(10_000)), Array(np.zeros(1)))), "10,000 arrays"),
        (altering(lambda c: c["config"].update({"defense.name": "none"})), "does not take"),
    ],
)
def test_a_client_refuses_a_broadcast_of_another_form_or_size(federate, sites, around, reason):
    (outcome,) = federate(sites, around, defense=Sending(), min_replies=2)
    assert outcome.aggregate.failed[2].startswith("it refused")
    assert reason in outcome.aggregate.failed[2]


def test_a_server_that_sends_one_client_other_data_cannot_unmask_the_sum(federate, sites):
    def alter(content):
        content[DEFENSE] = ArrayRecord({"round": Array(np.zeros(1))})

    with pytest.raises(RunError, match="the masks do not cancel"):
        federate(sites, altering(alter), defense=Sending(), name="secure")
