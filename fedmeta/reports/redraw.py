"""`fedmeta report`: drawing a run's pages again, and comparing several runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fedmeta.config.compose import restore
from fedmeta.core.progress import Progress
from fedmeta.core.result import ComparedRuns
from fedmeta.reports.comparing import page
from fedmeta.reports.public.page import write_public
from fedmeta.reports.report import write_deployment_report, write_report
from fedmeta.reports.rounds import lost_rounds
from fedmeta.storage.folder import RunFolder


def report(
    folders: Sequence[Path], out: Path | None, progress: Progress
) -> Iterator[Path | ComparedRuns]:
    """Yield the page of each run that is named itself, then the comparison if there is one."""
    folders = page.without_comparison_files(folders)
    runs = list(map(RunFolder, page.find_runs(folders)))
    if out is not None:
        page.require_room(out)
    named = [run for run in runs if run.path in folders]
    if len(runs) == len(named) == 1 and out is None:
        yield _redraw(named[0], progress)
        return
    finished = [run for run in named if run.finished]
    if len(finished) == len(runs) and out is None and all(r.manifest().deployment for r in runs):
        yield from (_redraw(run, progress) for run in runs)
        return
    yield from (_redraw(run, progress) for run in finished)
    yield page.compare(folders, out, progress)


def _redraw(folder: RunFolder, progress: Progress) -> Path:
    folder.require_no_links()
    manifest = folder.manifest()
    write = write_deployment_report if manifest.deployment else write_report
    config, summary = restore(manifest.config), folder.summary()
    if damage := folder.damage():
        progress.warn(damage)
    if lost := lost_rounds(folder, config):
        progress.warn(f"In {folder.path}, {lost}")
    with folder.kept_private(manifest.deployment or config.is_private):
        for warning in write_public(folder, config):
            progress.warn(warning)
        write(folder, manifest, config, summary)
    return folder.report
