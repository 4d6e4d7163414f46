"""A population too large to share out a data set: each client's glyphs are drawn when needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from fedmeta.core.arrays import Pixels
from fedmeta.core.randomness import stream
from fedmeta.data.partitions import share_sizes
from fedmeta.data.sets.glyphs import draw_character
from fedmeta.data.settings import TRAINING_DRAWINGS, DataSettings
from fedmeta.data.split import ClientData, Split

_ALPHABETS_PER_SEED = 2**20  # more than there are clients, or alphabets in the data set

_character = lru_cache(2048)(draw_character)  # 32 MB


@dataclass(frozen=True)
class _Alphabet(Sequence[Pixels]):
    number: int
    size: int
    heldout: bool

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self.size)[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        drawings = _character(self.number, chosen)
        return drawings[TRAINING_DRAWINGS:] if self.heldout else drawings[:TRAINING_DRAWINGS]


class _GeneratedClient(ClientData):
    @property
    def examples(self) -> int:
        """Count without drawing."""
        return TRAINING_DRAWINGS * len(self.classes) + sum(map(len, self.reserved))


def with_generated_alphabets(split: Split, data: DataSettings, characters: int) -> Split:
    """Give each client an alphabet of its own, with `characters` characters on average."""
    seed, imbalance = data.split_seed, data.spread
    count, first = len(split.clients), (seed + 1) * _ALPHABETS_PER_SEED
    sizes = stream(seed, "sizes").permutation(share_sizes(characters * count, count, imbalance))
    clients: list[ClientData] = [
        _GeneratedClient(
            _Alphabet(first + index, size, heldout=False),
            _Alphabet(first + index, size, heldout=True),
            client.reserved,
            rotations=client.rotations,
            reserved_labels=client.reserved_labels,
        )
        for index, (client, size) in enumerate(zip(split.clients, sizes.tolist(), strict=True))
    ]
    return replace(split, clients=clients)
