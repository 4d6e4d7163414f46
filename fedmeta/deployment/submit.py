"""Starting a run on a server, and following it to its end."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from fedmeta.core.errors import RunError
from fedmeta.core.files import write_atomically
from fedmeta.core.progress import Progress
from fedmeta.core.result import FinishedRun
from fedmeta.deployment.kits import ServerKit
from fedmeta.deployment.link import Link, open_link
from fedmeta.deployment.renewal import expiry_warning
from fedmeta.deployment.runs import compose_submission, config_of, create_run, reopen_run
from fedmeta.storage.folder import RunFolder

_POLL_SECONDS = 0.5
_IDLE_SECONDS = 10  # a restarted SuperLink is up for a moment before its run is


_WHILE_BUSY = (
    "`fedmeta deploy status KIT --follow` watches it. To stop it, press Ctrl-C in `fedmeta deploy "
    "resume KIT`."
)


def submit(kit: ServerKit, arguments: Sequence[str], progress: Progress) -> FinishedRun:
    config = compose_submission(arguments, kit.settings.clients)
    if warning := expiry_warning(kit):
        progress.warn(warning)
    with open_link(kit) as link:
        with _starting(link) as busy:
            if busy:
                raise RunError(f"The server is busy with another run. {_WHILE_BUSY}")
            folder = create_run(config, arguments, kit.folder / "runs")
            link.remember(folder)
            link.start(folder)
        with _stopping_on_interrupt(link, folder):
            return _follow(link, folder, 0, progress)


def resume(
    kit: ServerKit, path: Path | None, arguments: Sequence[str], progress: Progress
) -> FinishedRun:
    """Go on with a run, by default the latest, or follow it if it is under way."""
    with open_link(kit) as link:
        latest = link.latest()
        if (folder := RunFolder(path.resolve()) if path else latest) is None:
            raise RunError(f"Nothing has been submitted to {kit.folder}.")
        config_of(folder)
        if folder.finished:
            progress.note(f"The run in {folder.path} is already finished.")
            return FinishedRun(folder.path, folder.summary())
        shown = folder.log.stat().st_size if folder.log.exists() else 0
        with _starting(link) as busy:
            if busy and (arguments or not latest or latest.path != folder.path):
                raise RunError(f"A run is under way. {_WHILE_BUSY}")
            if not busy:
                reopen_run(folder, arguments)
                link.remember(folder)
                link.start(folder)
        with _stopping_on_interrupt(link, folder):
            return _follow(link, folder, 0 if busy else shown, progress)


def watch(kit: ServerKit, progress: Progress) -> FinishedRun:
    """Follow the latest run to its end. Nothing that happens to the watcher affects the run."""
    with open_link(kit) as link:
        if (folder := link.latest()) is None:
            raise RunError(f"Nothing has been submitted to {kit.folder}.")
        return _follow(link, folder, 0, progress)


@contextmanager
def _stopping_on_interrupt(link: Link, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if not folder.ended:
            write_atomically(folder.failure, "The run was stopped.")
            with suppress(httpx.HTTPError):
                for run in link.control.running():
                    link.control.stop(run)
        raise


@contextmanager
def _starting(link: Link) -> Iterator[bool]:
    """Yield whether a run is under way."""
    deadline = time.monotonic() + _IDLE_SECONDS
    # The server may have been started a moment ago. Once it is under way, the lock waits for it.
    while not _answers(link) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    with link.starting():
        try:
            yield _is_busy(link)
        except httpx.TransportError as error:
            raise RunError(
                f"No server of this kit answers on 127.0.0.1:{link.kit.settings.control_port} "
                f"({error}). Submit on the server's machine, while `fedmeta deploy server` runs."
            ) from error
        except httpx.HTTPError as error:
            raise RunError(f"The SuperLink refuses the run: {error}") from error


def _answers(link: Link) -> bool:
    with suppress(httpx.HTTPError):
        link.control.running()
        return True
    return False


def _is_busy(link: Link) -> bool:
    latest, deadline = link.latest(), time.monotonic() + _IDLE_SECONDS
    # The app of a run that has just ended takes a moment to exit.
    while link.control.running():
        if not (latest and latest.ended) or time.monotonic() > deadline:
            return True
        time.sleep(_POLL_SECONDS)
    return False


def _follow(link: Link, folder: RunFolder, shown: int, progress: Progress) -> FinishedRun:
    """Read the run's own log: Flower's stream ends with a restart, and tells of no failure."""
    patience, seen, away = config_of(folder).timeout.connect, time.monotonic(), False
    go_on = "Go on with `fedmeta deploy resume`."
    while True:
        ended = folder.ended
        shown = _show(folder.log, shown, progress)
        if folder.finished and ended:
            return FinishedRun(folder.path, folder.summary())
        if ended:
            kept = f"{folder.path} has the checkpoint of the last round that ended."
            raise RunError(f"{folder.failure.read_text('utf-8')}\n{kept} {go_on}")
        try:
            if link.control.running() or away:
                seen, away = time.monotonic(), False
            elif time.monotonic() - seen > _IDLE_SECONDS:
                journal = link.kit.state / "daemons.log"
                hint = f"{journal} may say why" if journal.stat().st_size else "It was killed"
                raise RunError(f"The run's process is gone. {hint}. {go_on}")
        except httpx.HTTPError as error:
            if not away:
                progress.note("The server is away. The run goes on when it is started again.")
            away = True
            if time.monotonic() - seen > patience:
                raise RunError(f"The server has been away for {patience:g} s.") from error
        time.sleep(_POLL_SECONDS)


def _show(log: Path, shown: int, progress: Progress) -> int:
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(shown)
        while (line := file.readline()).endswith(b"\n"):
            progress.note(line.decode(errors="replace").rstrip())
            shown += len(line)
    return shown
