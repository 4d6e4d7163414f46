"""The real command's time and memory, as the population grows and as rounds pass."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from fedmeta.core.errors import RunError

from .table import Row, ratio
from .timing import FEDMETA, LEAST_EVALUATION, Usage, alternate, pinned, run_command, scratch_folder

_SMOKE = [*FEDMETA, "run", "experiment=smoke", "data=glyphs", "cache=false", "engine=cpu"]
_GROWTH = 10

# What it means in figures that cost follows the participants, memory is flat and help is prompt.
_MOST_FOR_GROWTH = 1.25
_MOST_FOR_ROUNDS = 1.05
_MOST_HELP_SECONDS = 0.5


def _smoke(clients: int, per_round: int) -> Usage:
    with scratch_folder() as folder:
        federation = [f"federation.clients={clients}", f"federation.per_round={per_round}"]
        return run_command([*_SMOKE, *federation, f"out={folder / 'run'}"])


def _growth(repeats: int, clients: int, per_round: int) -> Iterator[Row]:
    sizes = [clients, _GROWTH * clients]
    runs = alternate({size: partial(_smoke, size, per_round) for size in sizes}, repeats)
    seconds = [[usage.seconds for usage in runs[size]] for size in sizes]
    peaks = [[usage.peak_megabytes for usage in runs[size]] for size in sizes]
    for size, time, peak in zip(sizes, seconds, peaks, strict=True):
        name = f"{size:,} clients, {per_round} a round"
        yield Row(f"{name}: time", time, "s")
        yield Row(f"{name}: peak memory", peak, "MB", ("<", 2000))
    for name, (few, many) in {"time": seconds, "peak memory": peaks}.items():
        yield ratio(f"{sizes[1]:,} against {clients:,}: {name}", many, few, ("≤", _MOST_FOR_GROWTH))


def _resident(clients: int, rounds: int) -> list[tuple[int, float]]:
    """Watch a run of short rounds. Return pairs of the rounds done and the resident megabytes."""
    samples = []
    with scratch_folder() as folder:
        metrics = folder / "run" / "metrics.jsonl"

        def watch(process: int) -> None:
            # Memory first: if the last round is not over after that, the report has not begun.
            pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
            done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
            samples.append((done, pages * os.sysconf("SC_PAGE_SIZE") / 1e6))

        federation = [f"federation.clients={clients}", "federation.per_round=4", "attack=none"]
        size = [f"pretrain.rounds={rounds}", "pretrain.episodes=2", *LEAST_EVALUATION]
        run_command([*_SMOKE, *federation, *size, f"out={metrics.parent}"], watch)
    return samples


def _flatness(clients: int, rounds: int) -> Iterator[Row]:
    samples, tenth, medians = _resident(clients, rounds), rounds // 10, []
    for first in (tenth, rounds - tenth):  # the first tenth is left to warm up
        window = [size for done, size in samples if first <= done < first + tenth]
        if not window:
            raise RunError("The rounds passed too quickly to be watched. Raise --rounds.")
        medians.append([median(window)])
        yield Row(
            f"Resident memory, 4 clients a round, rounds {first + 1:,} to {first + tenth:,}",
            window,
            "MB",
        )
    early, late = medians
    yield ratio("Resident memory, late against early", late, early, ("≤", _MOST_FOR_ROUNDS))


def measure(repeats: int, clients: int, per_round: int, rounds: int) -> Iterator[Row]:
    with pinned(2):
        _smoke(4, 4)  # untimed: it compiles the kernels
        yield from _growth(repeats, clients, per_round)
        yield from _flatness(clients, rounds)
        seconds = [run_command([*FEDMETA, "--help"]).seconds for _ in range(3 * repeats)]
        yield Row("`fedmeta --help`", seconds, "s", ("<", _MOST_HELP_SECONDS))
