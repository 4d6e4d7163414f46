"""A simulation's partition as image folders, to try a deployment with."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fedmeta.arrays import Pixels
from fedmeta.config.compose import compose_run
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.data.split import Split
from fedmeta.errors import ConfigError
from fedmeta.experiment.setup import Experiment
from fedmeta.progress import Progress


def sample_split(data: str, clients: int, progress: Progress) -> Split:
    known = [name for name, source in DATA_SETS.items() if source.like_omniglot]
    if data not in known:
        raise ConfigError(f"--sample {data} is unknown. Choose from: {', '.join(known)}.")
    job = compose_run([f"data={data}", f"federation.clients={clients}", "attack=none"])
    return Experiment.prepare(job.config, progress).split


def write_sample(kit: Path, split: Split, client: int) -> None:
    """Names sort in the simulation's order, so that training gives the same bits."""
    data, hostile = split.clients[client], client in split.attackers
    _write_classes(kit / "images", data.training)
    _write_classes(kit / "heldout", data.heldout)
    target = split.targets[0]
    _write_drawings(kit / "backdoor" / "target", target.attacker if hostile else target.benign)
    sources = [each.attacker if hostile else each.heldout for each in split.backdoor]
    _write_classes(kit / "backdoor" / "sources", sources)


def _write_classes(folder: Path, characters: Sequence[Pixels]) -> None:
    for number, drawings in enumerate(characters):
        _write_drawings(folder / f"{number:04}", drawings)


def _write_drawings(folder: Path, drawings: Pixels) -> None:
    folder.mkdir(parents=True)
    for number, drawing in enumerate(drawings):
        Image.fromarray(np.invert(drawing)).save(folder / f"{number:02}.png")
