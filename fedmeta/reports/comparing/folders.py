"""From the folders that a user names to a comparison of their runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fedmeta.errors import RunError
from fedmeta.progress import Progress
from fedmeta.reports.comparing.observations import observe, runs_in
from fedmeta.reports.comparing.page import EXPORTS, holds_comparison, require_room, write_comparison
from fedmeta.result import Comparison
from fedmeta.storage.folder import RunFolder, dated_folder

_MOST_NAMED = 5


def without_comparison_files(folders: Sequence[Path]) -> list[Path]:
    """A shell's `sweep/*` names the sweep's page and exports too."""
    written = (EXPORTS, RunFolder(Path()).report.name)
    return [p for p in folders if not (p.name in written and holds_comparison(p.parent))]


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Return each run once, of folders that are runs or hold runs."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not (runs := runs_in(folder)):
            raise RunError(f"{folder} is not a run folder, with a run.json, and holds none.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    if not found:
        raise RunError("Name a sweep's folder, or the folders of the runs to compare.")
    return list(found.values())


def compare(
    folders: Sequence[Path],
    out: Path | None,
    progress: Progress,
    failed: Mapping[Path, str] | None = None,
) -> Comparison:
    """Write the page to `out`, or else into the one sweep named, or else to a new folder.

    `failed` tells of jobs that may have left no folder.
    """
    runs = find_runs(folders)
    if out is None and len(folders) == 1 and not RunFolder(folders[0]).started:
        out = folders[0]
    if out is not None:
        require_room(out)
    observations, left_out = observe(runs)
    left_out = {path: f"It failed: {why}" for path, why in (failed or {}).items()} | left_out
    reasons = [f"{path} is left out. {why}" for path, why in left_out.items()]
    if not observations:
        raise RunError("\n".join(["No run can be compared.", *reasons[:_MOST_NAMED]]))
    for reason in reasons:
        progress.warn(reason)
    return write_comparison(out or dated_folder("comparison"), observations, left_out)
