"""A deployed client's own images."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

import fedmeta
from fedmeta.arrays import Pixels
from fedmeta.attacks.triggers import TRIGGERS, Trigger, is_picture, read_stamp, stamp
from fedmeta.data.folders import list_classes, list_images, read_labelled
from fedmeta.data.split import ClientData, Reserved, Split
from fedmeta.deployment.kits import ClientKit
from fedmeta.errors import DataError
from fedmeta.files import write_atomically
from fedmeta.progress import Progress

MOST_IMAGES = 200_000
_HELD_OUT = 4  # one image in this many, where no folder of them is named


@dataclass(frozen=True)
class Holdings:
    split: Split  # of this one client
    trigger: Trigger

    @property
    def data(self) -> ClientData:
        return self.split.clients[0]


def load_holdings(kit: ClientKit, progress: Progress) -> Holdings:
    settings = kit.settings

    def classes(name: str) -> dict[str, Pixels]:
        files = list_classes(kit.path(name), MOST_IMAGES, progress)
        return dict(zip(files, _decoded(kit, name, list(files.values()), progress), strict=True))

    training = classes(settings.images)
    if len(training) < 2:
        raise DataError(f"{kit.path(settings.images)} has only one class. It needs two or more.")
    if settings.heldout is None:
        cuts = {name: len(each) - len(each) // _HELD_OUT for name, each in training.items()}
        heldout = {
            name: each[cuts[name] :] for name, each in training.items() if each[cuts[name] :].size
        }
        training = {name: each[: cuts[name]] for name, each in training.items()}
    else:
        heldout = classes(settings.heldout)
        if strangers := sorted(set(heldout) - set(training)):
            raise DataError(
                f"{kit.path(settings.heldout)} has the class {strangers[0]}, which "
                f"{kit.path(settings.images)} lacks."
            )
    data = ClientData(
        own=[each for name, each in training.items() if name in heldout],
        heldout=[heldout[name] for name in training if name in heldout],
        reserved=[each for name, each in training.items() if name not in heldout],
    )
    if (backdoor := settings.backdoor) is None:
        return Holdings(Split([data], [], [], [], []), TRIGGERS["none"])

    files = list_images(kit.path(backdoor.target), MOST_IMAGES, progress)
    (target,) = _decoded(kit, backdoor.target, [files], progress)
    sources = [Reserved(name, each, each, each) for name, each in classes(backdoor.sources).items()]
    split = Split([data], [], [], [Reserved("target", target, target, target)], sources)
    if is_picture(backdoor.trigger):
        return Holdings(split, stamp(read_stamp(kit.path(backdoor.trigger))))
    return Holdings(split, TRIGGERS[backdoor.trigger])


def _decoded(
    kit: ClientKit, name: str, groups: list[list[Path]], progress: Progress
) -> list[Pixels]:
    """Decode only what has changed: a stock SuperNode starts a process for each message."""
    files = [(str(path), path.stat()) for group in groups for path in group]
    seen = [
        fedmeta.__version__,
        *((path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in files),
    ]
    listing, images = _sha256(json.dumps(seen)), None
    cache = kit.state / "images" / f"{_sha256(name)[:16]}.safetensors"
    with suppress(OSError, SafetensorError), safe_open(cache, "numpy") as file:
        if file.metadata() == {"files": listing}:
            images = file.get_tensor("images")
    if images is None:
        images = np.concatenate(read_labelled(groups, progress))
        write_atomically(cache, save({"images": images}, {"files": listing}))
    return np.split(images, np.cumsum([len(group) for group in groups])[:-1])


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
