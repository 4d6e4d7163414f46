"""Which ledger a simulation is charged to, if it names none. The same people have one ledger."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import filelock
import numpy as np
from numpy.typing import NDArray

from fedmeta.config.schema import Config
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.files import IMAGE_SUFFIXES, data_folder, make_private, write_atomically
from fedmeta.data.imageset import ImageSet
from fedmeta.privacy import Ledger
from fedmeta.storage.folder import RunFolder

_HASHES = ".images"  # beside a ledger: a short hash of each image that has been charged to it

Hashes = NDArray[np.uint64]


def ledgers_folder() -> Path:
    """Return the folder of simulations' ledgers. It is not in the cache, which may be deleted."""
    return data_folder() / "ledgers"


def simulated_ledger(config: Config, images: ImageSet) -> Path:
    """Return the ledger of the people behind `images`, however they are split or scaled."""
    folder = ledgers_folder()
    folder.mkdir(parents=True, exist_ok=True)
    make_private(folder)  # also if version 0.1 made it, with ledgers that anyone could read
    stem = f"{config.data.name}-{config.federation.clients}-clients"
    if not config.has_own_images:
        # A public set's clients are imaginary, so each number of them counts as a federation.
        return min(folder.glob(f"{stem}-*.json"), default=folder / f"{stem}-all.json")
    code = json.dumps([config.data._target_, config.data.args]) if config.data._target_ else None
    ours = _hashes(images, config.data.root, code)
    with filelock.FileLock(folder / ".lock"):
        sharing = [e for e in sorted(folder.glob(f"*{_HASHES}")) if np.isin(ours, _read(e)).any()]
        ledgers = [each.with_suffix(".json") for each in sharing]
        if len(ledgers) > 1:
            raise ConfigError(
                f"These images have been charged to several ledgers: {', '.join(map(str, ledgers))}"
                ". Add up what those have spent, and name a ledger for the rest: ledger.path=FILE."
            )
        ledger = ledgers[0] if ledgers else _first_ledger(config, images, folder / stem)
        record = ledger.with_suffix(_HASHES)
        write_atomically(record, np.union1d(ours, _read(record)).astype("<u8").tobytes())
        make_private(record)
    return ledger


def has_usual_ledger(config: Config, images: ImageSet) -> bool:
    """Tell whether a stored run names a ledger that new runs on its images are charged to."""
    path = Path(config.ledger.path or "")
    if path.parent != ledgers_folder():
        return False
    if config.has_own_images:
        return path == simulated_ledger(config, images)
    return path.name.startswith(f"{config.data.name}-")


def _first_ledger(config: Config, images: ImageSet, stem: Path) -> Path:
    """Return the ledger that version 0.1 kept for these images, or else a new one."""
    data = config.data
    for earlier in sorted(stem.parent.glob(f"{data.name}-*.json")) if data.root else []:
        if not earlier.with_suffix(_HASHES).exists() and data.root in _roots_charged_to(earlier):
            return earlier
    sizes = [config.federation.clients, data.spread, config.generated_characters, *data.dealing]
    partitions = (json.dumps([images.sha256, seed, *sizes]) for seed in (data.split_seed, 0))
    keys = (hashlib.sha256(each.encode()).hexdigest()[:12] for each in partitions)
    named = [stem.with_name(f"{stem.name}-{key}.json") for key in keys]
    return next(filter(Path.exists, named), named[0])


def _roots_charged_to(ledger: Path) -> Iterator[str | None]:
    """Yield the images' folder of each run that a ledger names, as far as they still exist."""
    for entry in Ledger(ledger).entries():
        with suppress(RunError):
            run = RunFolder(Path(entry.purpose.partition(" of ")[2]))
            yield run.manifest().config["data"]["root"]


@lru_cache(2)
def _hashes(images: ImageSet, root: str | None, code: str | None) -> Hashes:
    """Hash each image twice. Its pixels outlast another format, and its file another image size."""

    def contents() -> Iterator[bytes]:
        yield from (image.tobytes() for each in images.images for image in each)
        if root:
            files = (
                file for file in Path(root).rglob("*") if file.suffix.lower() in IMAGE_SUFFIXES
            )
            yield from (file.read_bytes() for file in files if file.is_file())
        if code:  # a user's own data set has no files that we know of
            yield code.encode()

    return np.frombuffer(b"".join(hashlib.sha256(e).digest()[:8] for e in contents()), "<u8")


def _read(record: Path) -> Hashes:
    content = record.read_bytes() if record.exists() else b""
    return np.frombuffer(content, "<u8", count=len(content) // 8)
