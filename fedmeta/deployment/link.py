"""A server kit's SuperLink, as the programs on that machine see it."""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedmeta.core.files import write_atomically
from fedmeta.deployment import pki
from fedmeta.deployment.kits import ServerKit
from fedmeta.deployment.processes import bypass_proxies_for_loopback
from fedmeta.federation.flower_internals.control import Control
from fedmeta.storage.folder import RunFolder

START_SECONDS = 120  # that a SuperLink may take to come up
TASK_TOKEN = "FEDMETA_TASK_TOKEN"  # the variable by which a server tells its app which run is its


@dataclass(frozen=True)
class Link:
    """The SuperLink keeps nothing on disk. The kit has the keys, and knows the latest run."""

    kit: ServerKit
    control: Control

    def starting(self) -> AbstractContextManager[None]:
        """Hold this to start a run, or to change who is enrolled."""
        return self.kit.held("start", "Another command is working on this server.", START_SECONDS)

    def start(self, folder: RunFolder) -> None:
        bundle = (self.kit.folder / "app.fab").read_bytes()
        self.control.start(bundle, {"resume": str(folder.path)})

    def remember(self, folder: RunFolder) -> None:
        """A run inside the kit is named relative to it, so that the kit can be moved."""
        inside = folder.path.is_relative_to(self.kit.folder)
        path = folder.path.relative_to(self.kit.folder) if inside else folder.path
        write_atomically(self._latest, str(path))

    def latest(self) -> RunFolder | None:
        if not self._latest.exists():
            return None
        return RunFolder(self.kit.folder / self._latest.read_text("utf-8"))

    @property
    def _latest(self) -> Path:
        return self.kit.state / "latest-run"


@contextmanager
def open_link(kit: ServerKit) -> Iterator[Link]:
    bypass_proxies_for_loopback()
    files, address = loopback_files(kit), f"127.0.0.1:{kit.settings.control_port}"
    with closing(Control(address, pki.trusting(files.ca), files.secret())) as control:
        yield Link(kit, control)


class LoopbackFiles(NamedTuple):
    ca: Path
    certificate: Path
    key: Path

    def secret(self) -> str:
        """Return what the SuperLink asks of its operator. Only a reader of the key knows it."""
        return hashlib.sha256(b"fedmeta control port" + self.key.read_bytes()).hexdigest()


def loopback_files(kit: ServerKit) -> LoopbackFiles:
    """Return the SuperLink's own certificate, made on first use.

    Only nginx shows the kit's. So that can be renewed without a restart, or even expire.
    """
    files = LoopbackFiles(*(kit.state / f"link{end}" for end in ("-ca.crt", ".crt", ".key")))
    with kit.held("link", "Another command is writing the server's state.", START_SECONDS):
        if not all(file.exists() for file in files):
            authority, key = pki.Authority.new(), pki.new_key()
            for file in files:
                file.unlink(missing_ok=True)
            pki.write_private(files.key, pki.private_pem(key))
            write_atomically(files.certificate, authority.certify(key, [], pki.CA_LIFE))
            write_atomically(files.ca, authority.pem)
    return files
