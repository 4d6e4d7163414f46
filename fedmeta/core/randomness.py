"""Addressed randomness: a draw depends on where it is made, never on what was drawn before."""

import zlib
from typing import Any

import numpy as np


def stream(seed: int, *address: int | str) -> np.random.Generator:
    """Return the generator at an address such as (stage, round, client, episode)."""
    key = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in address]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def address_of(rng: np.random.Generator) -> tuple[int, ...]:
    """Return the arguments of `stream` that gave this generator, whatever it has drawn since."""
    sequence: Any = rng.bit_generator.seed_seq
    return sequence.entropy, *sequence.spawn_key


def seed_from(rng: np.random.Generator) -> int:
    """Return a seed for the global generators, and leave the draws of `rng` as they are."""
    return int(rng.spawn(1)[0].integers(2**62))
