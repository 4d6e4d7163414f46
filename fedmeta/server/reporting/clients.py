"""One row for each client, with its rounds folded in. These are the raw values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from fedmeta.files import Json


@dataclass(frozen=True)
class ClientRow:
    """Nothing in a row may depend on another client's data, except through the global model."""

    sent: int  # sound updates, admitted or not
    admitted: int
    norm: float | None  # their mean length; None: the server saw none
    accuracy: float | None  # None: not shared
    examples: int | None


def client_rows(
    clients: int,
    rounds: Sequence[Json],
    accuracy: Mapping[int, float],
    examples: Mapping[int, int],
) -> list[ClientRow]:
    """`rounds` are the lines of `metrics.jsonl`."""
    sent, admitted, norms = [0] * clients, [0] * clients, defaultdict(list)
    for line in rounds:
        seen = {int(client): norm for client, norm in line["norms"].items()}
        for client in {*line["clients"], *seen}:  # under secure aggregation it sees no norm
            sent[client] += 1
            admitted[client] += client in line["clients"]
        for client, norm in seen.items():
            norms[client].append(norm)
    return [
        ClientRow(
            sent[client],
            admitted[client],
            fmean(norms[client]) if norms[client] else None,
            accuracy.get(client),
            examples.get(client),
        )
        for client in range(clients)
    ]
