"""`fedmeta deploy server`: a SuperLink on loopback, behind nginx."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import httpx

from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress
from fedmeta.deployment import pki
from fedmeta.deployment.enrolment import node_keys
from fedmeta.deployment.executor import Executor
from fedmeta.deployment.kits import ServerKit, bracketed, open_server_kit
from fedmeta.deployment.link import START_SECONDS, Link, open_link
from fedmeta.deployment.processes import child, python
from fedmeta.deployment.renewal import expiry_of
from fedmeta.deployment.templates import render
from fedmeta.deployment.watch import Watch
from fedmeta.federation.flower_internals.control import NODE_ROUTES

_WATCH_SECONDS = 1

Children = dict[str, "subprocess.Popen[bytes]"]


def serve(kit: ServerKit, log: Progress) -> NoReturn:
    settings, nginx = kit.settings, _find_nginx()
    pki.require_private(kit.folder / "server.key")
    expiry_of(kit)  # which checks the certificate
    with ExitStack() as stack:
        stack.enter_context(kit.held("server", f"A server is already running from {kit.folder}."))
        _require_free("127.0.0.1", settings.control_port, "control_port")
        _require_free(settings.listen, settings.port, "port")
        link, journal = stack.enter_context(open_link(kit)), kit.state / "daemons.log"
        output = stack.enter_context(journal.open("wb"))
        with link.starting():
            keys = node_keys(open_server_kit(kit.folder), log)
            command = python("fedmeta.deployment.daemons", "flower-superlink")
            superlink = child(command, kit=kit.folder, output=output)
            children: Children = {"The SuperLink": stack.enter_context(superlink)}
            _await_superlink(link, children, journal)

            # Before the port opens, so that no client is told that its key is unknown.
            link.control.enrol_only(keys)
            latest = link.latest()
            if latest and latest.started and not latest.ended:
                log.note(f"Resuming {latest.path}.")
                link.start(latest)

        values = asdict(settings) | {"listen": bracketed(settings.listen), "routes": NODE_ROUTES}
        (kit.state / "nginx.conf").write_text(render("server/nginx.conf", **values))
        command = [nginx, "-e", "stderr", "-p", "state/", "-c", "nginx.conf"]
        proxy = child(command, kit=kit.folder, output=output, orphaned=signal.SIGTERM)
        watch = Watch(link, log, lambda: children["nginx"].send_signal(signal.SIGHUP))
        children["nginx"] = stack.enter_context(proxy)
        time.sleep(_WATCH_SECONDS)
        _require_alive(children, journal)
        log.note(f"Listening on port {settings.port}, for {len(keys)} enrolled clients.")
        executor = stack.enter_context(closing(Executor(link, log, output)))
        while True:
            executor.look()
            watch.look()
            time.sleep(_WATCH_SECONDS)
            _require_alive(children, journal)


def _find_nginx() -> str:
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
    if nginx := shutil.which("nginx", path=path):
        return nginx
    raise ConfigError(
        "The server needs nginx, which keeps Flower's control API from the network. On Debian or "
        "Ubuntu: sudo apt-get install nginx-light"
    )


def _require_free(host: str, port: int, setting: str) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise RunError(
            f"Cannot listen on {bracketed(host)}:{port}: {os.strerror(error.errno or 0)}. End what "
            f"uses it, or change {setting} in server.toml."
        ) from error


def _await_superlink(link: Link, children: Children, journal: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while True:
        _require_alive(children, journal)
        try:
            link.control.online()
            return
        except httpx.HTTPError as error:
            if time.monotonic() > deadline:
                raise RunError(f"The SuperLink does not answer: {error}. See {journal}.") from error
        time.sleep(0.2)


def _require_alive(children: Children, journal: Path) -> None:
    for name, process in children.items():
        if process.poll() is not None:
            last = journal.read_text(errors="replace").strip().splitlines()[-3:]
            raise RunError("\n".join([f"{name} has ended. {journal} ends with:", *last]))
