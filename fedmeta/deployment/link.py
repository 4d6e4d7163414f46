"""A server kit's SuperLink, as the programs on that machine see it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedmeta.deployment.kits import ServerKit
from fedmeta.deployment.pki import trusting
from fedmeta.deployment.processes import bypass_proxies_for_loopback
from fedmeta.files import write_atomically
from fedmeta.flower_internals.control import Control
from fedmeta.storage.folder import RunFolder

START_SECONDS = 120  # that a SuperLink may take to come up


@dataclass(frozen=True)
class Link:
    """The SuperLink keeps nothing on disk. The kit has the keys, and knows the latest run."""

    kit: ServerKit
    control: Control

    def starting(self) -> AbstractContextManager[None]:
        """Hold this to start a run. A server holds it until it is ready for one."""
        return self.kit.held("start", "Another run is being submitted.", START_SECONDS)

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
    address, trust = f"127.0.0.1:{kit.settings.control_port}", trusting(kit.folder / "ca.crt")
    with closing(Control(address, trust)) as control:
        yield Link(kit, control)
