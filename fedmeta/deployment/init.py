"""Writing a federation's kits."""

import hashlib
import shutil
from dataclasses import asdict
from pathlib import Path

from fedmeta.deployment import kits, pki
from fedmeta.deployment.samples import sample_split, write_sample
from fedmeta.deployment.templates import FILES, render
from fedmeta.errors import ConfigError, RunError
from fedmeta.flower_internals.control import build_fab_from_disk
from fedmeta.progress import Progress

_APP = {
    "pyproject.toml": "server/app.toml",
    "server_entry.py": "server/server_entry.py",
    "client_entry.py": "clients/client_entry.py",
}


def write_kits(
    folder: Path,
    *,
    host: str,
    clients: int,
    port: int,
    control_port: int,
    sample: str | None,
    progress: Progress,
) -> None:
    listen = "::" if ":" in host else "0.0.0.0"
    settings = kits.ServerSettings(kits.FORMAT, clients, listen, port, control_port)
    if problems := [*kits.host_problems(host), *kits.server_problems(settings)]:
        raise ConfigError("\n".join(problems))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RunError(f"{folder} is not an empty folder, and keys are never overwritten.")
    split = sample_split(sample, clients, progress) if sample else None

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

    with progress.task("Write the kits", clients) as advance:
        for index in range(clients):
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
