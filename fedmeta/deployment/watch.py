"""What a running server looks after: its clients' comings and goings, and its certificate."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

import httpx

from fedmeta.core.errors import ConfigError
from fedmeta.core.progress import Progress
from fedmeta.deployment.link import Link
from fedmeta.deployment.renewal import expiry_warning

_DAY = 86_400


class Watch:
    def __init__(self, link: Link, log: Progress, reload: Callable[[], None]) -> None:
        self._link, self._log, self._reload = link, log, reload
        self._online: set[str] = set()
        self._certificate, self._warned = self._read_certificate(), -math.inf

    def look(self) -> None:
        with suppress(httpx.HTTPError):
            self._note_clients()
        try:
            self._mind_certificate()
        except (ConfigError, OSError) as error:
            self._log.warn(f"The server keeps the certificate that it has. {error}")

    def _note_clients(self) -> None:
        online = self._link.control.online()
        for name in sorted(online ^ self._online):
            self._log.note(f"{name} {'is connected' if name in online else 'has left'}.")
        self._online = online

    def _mind_certificate(self) -> None:
        certificate = self._read_certificate()
        is_new, self._certificate = certificate != self._certificate, certificate
        if not (is_new or time.monotonic() - self._warned > _DAY):
            return
        self._warned = time.monotonic()
        if warning := expiry_warning(self._link.kit):
            self._log.warn(warning)
        if is_new:
            self._reload()
            self._log.note("Serving the new certificate.")

    def _read_certificate(self) -> bytes:
        with suppress(OSError):
            return (self._link.kit.folder / "server.crt").read_bytes()
        return b""
