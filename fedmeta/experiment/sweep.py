"""Several runs from one command. Started again on the same folder, a sweep goes on."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from fedmeta.config.compose import RunSpec, restore
from fedmeta.config.overrides import is_among, key_of
from fedmeta.config.schema import Config
from fedmeta.config.sweeps import compose_sweep
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.errors import FedmetaError, RunError
from fedmeta.experiment.budget import require_budget
from fedmeta.experiment.recorder import require_extras
from fedmeta.experiment.setup import Experiment
from fedmeta.experiment.simulation import MACHINE_KEYS, new_output_folder, resume, start
from fedmeta.files import Json, user_path, write_atomically
from fedmeta.progress import Progress
from fedmeta.reports.comparing.observations import runs_in
from fedmeta.reports.comparing.page import compare, require_room
from fedmeta.result import Comparison, Result
from fedmeta.runtime.launch import cluster_for
from fedmeta.runtime.machine import Cluster
from fedmeta.storage.fingerprint import is_hash, outcome
from fedmeta.storage.folder import RunFolder, holding
from fedmeta.storage.migrations import as_asked_in_format_2

_MOST_AT_ONCE = 64  # each job holds its data, some 50 MB
_FREE_KEYS = (*MACHINE_KEYS, "timeout.*", "tensorboard")


@dataclass(frozen=True)
class Planned:
    job: RunSpec
    folder: RunFolder
    is_new: bool  # otherwise its folder holds it, finished or not


@dataclass(frozen=True)
class _Settled:
    config: Config
    dataset_sha256: str
    trigger: list[str] | None


def plan_sweep(arguments: Sequence[str], progress: Progress) -> list[Planned]:
    """Give each job a folder, and check all of them before the first one trains."""
    jobs = compose_sweep(arguments)
    for job in jobs:
        require_extras(job.config)
    settled = list(_settle([job.config for job in jobs], progress))
    default = None if jobs[0].config.out else new_output_folder(jobs[0].config)
    homes: dict[Path, _SweepFolder] = {}
    plan = []
    for job, ready in zip(jobs, settled, strict=True):
        parent = default or user_path(str(job.config.out))
        if parent not in homes:
            homes[parent] = _SweepFolder(parent, progress)
        folder = homes[parent].place(outcome(ready.config, ready.dataset_sha256, ready.trigger))
        job.config.out = str(folder.path)
        plan.append(Planned(job, folder, not folder.started))
    require_budget([ready.config for each, ready in zip(plan, settled, strict=True) if each.is_new])
    return plan


class _SweepFolder:
    """A sweep's folder. Its jobs are known by their settings, whatever their numbers."""

    def __init__(self, path: Path, progress: Progress) -> None:
        require_room(path)
        self._progress = progress
        self._free = filter(_is_free, (RunFolder(path / str(number)) for number in count()))
        self._jobs: dict[str, list[tuple[Json, RunFolder]]] = defaultdict(list)
        renamed = False
        for folder in map(RunFolder, runs_in(path)):
            try:
                manifest = folder.manifest()
                if manifest.deployment or manifest.evaluation:
                    continue
                config = restore(manifest.config)
            except FedmetaError as error:
                raise RunError(f"{error} Move {folder.path} out of the sweep's folder.") from error
            stored = outcome(config, manifest.dataset_sha256, manifest.trigger)
            if folder.stored_format() == 2 and (asked := as_asked_in_format_2(stored)) != stored:
                stored, renamed = asked, True  # so that the sweep's own command finds it
            self._jobs[_without_hashes(stored)].append((stored, folder))
        if renamed:
            progress.warn(
                "An earlier fedmeta began this sweep. Its jobs keep their sanitizer, which is now "
                "called attention_distil. Any new jobs use today's sanitize."
            )

    def place(self, wanted: Json) -> RunFolder:
        """Return this job's existing run folder, or a new one. No folder is given to two jobs."""
        alike = self._jobs[_without_hashes(wanted)]
        for index, (stored, folder) in enumerate(alike):
            if stored == wanted:
                del alike[index]
                return folder
        if alike:
            changed = [_input(key) for key, value in alike[-1][0].items() if wanted[key] != value]
            self._progress.warn(
                f"Since this sweep last ran, {' and '.join(changed)} changed, so those jobs run "
                "again in new folders. The comparison tells old and new apart by their sha256; "
                "to drop the old ones, delete their folders."
            )
        return next(self._free)


def _settle(configs: list[Config], progress: Progress) -> Iterator[_Settled]:
    """Prepare each config once for all its seeds, fixing `data=auto` in place for all jobs."""
    sources: dict[str | None, tuple[str, str | None]] = {}
    known: dict[str, _Settled] = {}
    for config in configs:
        key = repr(replace(config, seed=0))
        data, is_auto, asked = config.data, DATA_SETS[config.data.name].alias, config.data.root
        if is_auto and asked in sources:
            data.name, data.root = sources[asked]
        if key not in known:
            made = Experiment.prepare(config, progress)
            known[key] = _Settled(made.config, made.images.sha256, made.trigger_rows)
        ready = known[key]
        if is_auto:
            data.name, data.root = sources[asked] = ready.config.data.name, ready.config.data.root
        yield replace(ready, config=replace(ready.config, seed=config.seed))


def _is_free(folder: RunFolder) -> bool:
    try:
        folder.require_unused()
    except RunError:
        return False
    return True


def _without_hashes(settings: Json) -> str:
    return json.dumps({k: v for k, v in settings.items() if not is_hash(k)}, sort_keys=True)


def _input(key: str) -> str:
    named = {"data.images.sha256": "the images", "attack.trigger.sha256": "the trigger's picture"}
    return named.get(key) or f"the code of the {key.partition('.')[0]}"


def run_sweep(
    plan: Sequence[Planned],
    progress: Progress,
    show: Callable[[Result | Comparison], None] = lambda _: None,
) -> Comparison:
    """Finish the jobs, and compare all runs in the sweep's folder. `show` gets each as it ends.

    Raises:
        RunError: A job failed. The others have run, and are compared.
    """
    homes = list(dict.fromkeys(each.folder.path.parent for each in plan))
    failed = {}
    with ExitStack() as stack:
        for home in homes:  # a second sweep would take the same free numbers
            stack.enter_context(holding(home))
        for number, end in _run_jobs(plan, progress):
            if isinstance(end, FedmetaError):
                progress.warn(f"Job {number} failed. {end}")
                failed[plan[number - 1].folder.path] = str(end)
            else:
                show(end)
        try:
            comparison = compare(list(filter(runs_in, homes)), homes[0], progress, failed)
        except RunError as error:  # no job has a row to judge by; their own reports stand
            progress.warn(str(error))
            runs = [Result(e.folder.path, e.folder.summary()) for e in plan if e.folder.finished]
            comparison = Comparison(homes[0], runs, [], [], {r.folder: str(error) for r in runs})
        else:
            show(comparison)
    if failed:
        raise RunError(f"{len(failed)} of {len(plan)} jobs failed: {', '.join(map(str, failed))}.")
    return comparison


def _run_jobs(
    plan: Sequence[Planned], progress: Progress
) -> Iterator[tuple[int, Result | FedmetaError]]:
    """Yield each job's number, from 1, and its end. Jobs that share a cluster run at once."""
    common = set.intersection(*(set(each.job.overrides) for each in plan))

    def run(
        number: int, reporter: Progress, cluster: Cluster | None
    ) -> tuple[int, Result | FedmetaError]:
        planned = plan[number - 1]
        settings = " ".join(each for each in planned.job.overrides if each not in common)
        progress.note(f"\nJob {number} of {len(plan)}: {settings}")
        try:
            return number, _run_job(planned, reporter, cluster)
        except FedmetaError as error:
            if planned.folder.started and not planned.folder.finished:
                with suppress(OSError):
                    write_atomically(planned.folder.failure, str(error).encode(errors="replace"))
            return number, error

    numbers = [n for n, each in enumerate(plan, 1) if each.is_new or not each.folder.finished]
    if skipped := len(plan) - len(numbers):
        progress.note(f"Already finished: {skipped} of {len(plan)} jobs.")
    left, first = [plan[number - 1].job.config for number in numbers], plan[0].job.config
    alike = all((c.runtime, c.workers) == (first.runtime, first.workers) for c in left)
    with cluster_for(left if alike else [], progress) as cluster:
        if cluster is None:
            yield from (run(number, progress, None) for number in numbers)
            return
        # A thread only steers its job, so the run folders stay here and need no shared disk.
        threads = ThreadPoolExecutor(min(cluster.workers + 1, _MOST_AT_ONCE), "fedmeta-job")
        try:
            ends = [threads.submit(run, n, progress.beside(f"Job {n}"), cluster) for n in numbers]
            yield from (end.result() for end in as_completed(ends))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def _run_job(planned: Planned, progress: Progress, cluster: Cluster | None) -> Result:
    """Start a job, or finish it. Drawing would take longer than many a job, so none is drawn."""
    job = planned.job
    if planned.is_new:
        return start(job, progress, cluster, drawn=False)
    free = [each for each in job.overrides if is_among(key_of(each), _FREE_KEYS)]
    arguments = [f"runtime={job.config.runtime.name}", *free]
    return resume(planned.folder.path, arguments, progress, cluster, drawn=False)
