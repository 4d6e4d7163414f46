"""Time to accuracy: the whole command that takes `small_clients` to 90%, on two cores.

Every contender trains the same clients on the same batches, in whichever precision is faster for
it. The number of rounds was chosen on another seed.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from fedmeta.learning.precision import PRECISIONS

from .eager import make_module, train_client
from .jobs import CORES, Finished, require_peers, run_fedmeta, run_flower, run_pfl, workload_of
from .stages import open_bench, prepare
from .table import Row, ratio
from .timing import alternate, pinned, time_in_turn
from .workload import Workload

_GOAL, _TEST_EPISODES = 90, 300
_SETTINGS = ["experiment=small_clients", "data=omniglot", "attack=none", "engine=cpu"]
_SETTINGS += ["eval.episodes=1", "eval.every=0", "eval.adapters=[class_means]"]


def _in_its_faster_precision(work: Workload) -> Workload:
    def one_client(precision: str) -> float:
        module = make_module(work.model, work.weights, tuned=True)
        train_client(module, replace(work, precision=precision), 0, 1)
        return 1

    times = time_in_turn({each: partial(one_client, each) for each in PRECISIONS}, 7)
    return replace(work, precision=min(PRECISIONS, key=lambda each: median(times[each])))


def _race(rounds: int, repeats: int, pfl: Path) -> tuple[str, dict[str, list[Finished]]]:
    overrides = [*_SETTINGS, f"pretrain.rounds={rounds}"]
    work = _in_its_faster_precision(workload_of(prepare(overrides), tuned=True))
    contenders = {
        "Flower": partial(run_flower, work),
        # Where the CPU lacks the instructions, this falls back.
        "fedmeta": partial(run_fedmeta, [*overrides, "precision=bfloat16"], work),
        "pfl": partial(run_pfl, pfl, work),
    }
    return work.precision, alternate(contenders, repeats)


def measure(rounds: int, repeats: int, pfl: Path) -> Iterator[Row]:
    require_peers(pfl)
    with pinned(CORES):
        _race(1, 1, pfl)  # untimed: it fills everyone's caches of files and compiled code
        precision, runs = _race(rounds, repeats, pfl)
    seconds = {name: [run.seconds for run in each] for name, each in runs.items()}
    with open_bench(prepare(_SETTINGS), CORES) as bench:
        for name, each in runs.items():
            reached = bench.accuracy(each[-1].weights, _TEST_EPISODES, "class_means").mean
            yield Row(f"Whole command: {name}", seconds[name], "s")
            yield Row(f"Accuracy: {name}", [100 * reached], "%", ("≥", _GOAL))
    ours = seconds.pop("fedmeta")
    for name, theirs in seconds.items():
        yield ratio(f"Speed against {name} in {precision}", theirs, ours)
    yield ratio("Speed against the faster peer", min(seconds.values(), key=median), ours, ("≥", 4))
