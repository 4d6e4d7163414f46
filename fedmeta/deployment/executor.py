"""Starting each run's ServerApp, and noticing when it is killed.

This is the job of Flower's SuperExec, which would show every user the app's token in its arguments.
"""

import subprocess
from contextlib import ExitStack, suppress
from typing import IO

import httpx

from fedmeta.core.files import write_atomically
from fedmeta.core.progress import Progress
from fedmeta.deployment.kits import SERVER_KIT
from fedmeta.deployment.link import TASK_TOKEN, Link
from fedmeta.deployment.processes import child, python

_KILLED = (
    "The run's process on the server was killed. If nobody did that, the system ran out of memory, "
    "which `dmesg` would show."
)


class Executor:
    """A server does one run at a time, so there is at most one app."""

    def __init__(self, link: Link, log: Progress, output: IO[bytes]) -> None:
        self._link, self._log, self._output = link, log, output
        self._stack = ExitStack()
        self._app: subprocess.Popen[bytes] | None = None
        self._run = 0  # Flower's number for it
        self._was_dead = False

    def look(self) -> None:
        with suppress(httpx.HTTPError):
            self._notice_a_killed_app()
            if claimed := self._link.control.claim():
                self._start(*claimed)

    def close(self) -> None:
        """Kill the app, which then records no failure, so that a restart resumes its run."""
        if self._app:
            self._app.kill()
        self._stack.close()

    def _start(self, run: int, token: str) -> None:
        self.close()
        kit, command = self._link.kit.folder, python("fedmeta.deployment.daemons", "flwr-serverapp")
        variables = {SERVER_KIT: str(kit), TASK_TOKEN: token}
        app = child(command, kit=kit, output=self._output, variables=variables)
        self._app, self._run = self._stack.enter_context(app), run

    def _notice_a_killed_app(self) -> None:
        """Flower would take a minute to tell."""
        is_dead = self._app is not None and (self._app.poll() or 0) < 0
        # At the second look, since a server that is being stopped may lose its app first.
        if is_dead and self._was_dead and self._run in self._link.control.running():
            self._link.control.stop(self._run)
            if (folder := self._link.latest()) and not folder.ended:
                write_atomically(folder.failure, _KILLED)
                self._log.warn(_KILLED)
        self._was_dead = is_dead
