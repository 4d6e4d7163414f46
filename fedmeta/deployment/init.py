"""Writing a federation's kits, with sample images if they are asked for."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from PIL import Image

from fedmeta.arrays import Pixels
from fedmeta.config.compose import compose_run
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.data.split import Split
from fedmeta.deployment import kits, pki
from fedmeta.deployment.templates import FILES, render
from fedmeta.errors import ConfigError, RunError
from fedmeta.experiment.setup import Experiment
from fedmeta.flower_internals.control import build_fab_from_disk
from fedmeta.progress import Progress

_APP = {
    "pyproject.toml": "server/app.toml",
    "server_entry.py": "server/server_entry.py",
    "client_entry.py": "clients/client_entry.py",
}


def write_kits(
    folder: Path, settings: kits.ServerSettings, host: str, sample: str | None, progress: Progress
) -> None:
    if problems := [*kits.host_problems(host), *kits.server_problems(settings)]:
        raise ConfigError("\n".join(problems))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RunError(f"{folder} is not an empty folder, and keys are never overwritten.")
    split = sample_split(sample, settings.clients, progress) if sample else None

    certificates = pki.make_certificates(host)
    server = _new_kit(folder / "server", "server", "fedmeta-server.service", certificates.ca)
    (server / "server.toml").write_text(render("server/server.toml", **asdict(settings)))
    (server / "server.crt").write_bytes(certificates.server)
    pki.write_private(server / "server.key", certificates.server_key)
    for part in ("app", "nodes"):
        (server / part).mkdir()
    for name, source in _APP.items():
        shutil.copyfile(FILES / source, server / "app" / name)
    # Built once and kept: another zlib could give the same files another hash.
    bundle = build_fab_from_disk(server / "app")
    (server / "app.fab").write_bytes(bundle)

    with progress.task("Write the kits", settings.clients) as advance:
        for index in range(settings.clients):
            name = f"client-{index}"
            kit = _new_kit(folder / name, "clients", "fedmeta-client.service", certificates.ca)
            private, public = pki.make_node_key()
            pki.write_private(kit / "node.key", private)
            (server / "nodes" / f"{name}.pub").write_bytes(public)
            text = render(
                "clients/client.toml",
                **asdict(settings),
                index=index,
                host=host,
                bundle_sha256=hashlib.sha256(bundle).hexdigest(),
                limits=kits.DEFAULT_LIMITS,
                sample=bool(sample),
            )
            (kit / "client.toml").write_text(text)
            (kit / "images").mkdir()
            if split:
                write_sample(kit, split, index)
            advance(1)


def _new_kit(kit: Path, source: str, unit: str, ca: bytes) -> Path:
    kit.mkdir(mode=0o700, parents=True)
    for name in ("README.md", unit):
        shutil.copyfile(FILES / source / name, kit / name)
    (kit / "ca.crt").write_bytes(ca)
    return kit


def sample_split(data: str, clients: int, progress: Progress) -> Split:
    """Return a simulation's partition, to try a deployment with."""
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
