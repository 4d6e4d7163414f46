"""Measure `fedmeta classify` on Omniglot's scans, from one example of each of 20 characters.

    python scripts/bench_classify.py RUN SCANS [ALPHABETS]

RUN is a run on Omniglot with an attack, and SCANS holds the unpacked `images_*` folders. Where an
alphabet has fewer than 20 meta-test characters, its other characters make up the number. Only the
meta-test characters' scans are scored.
"""

import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import fedmeta
from fedmeta.config.compose import restore
from fedmeta.core.progress import Progress
from fedmeta.experiment.setup import Experiment
from fedmeta.storage.folder import RunFolder

WAYS = 20


def alphabets_of(run: RunFolder) -> list[tuple[list[str], list[str]]]:
    """Return each alphabet's unseen and seen characters, with the most unseen first."""
    experiment = Experiment.prepare(restore(run.manifest().config), Progress())
    alphabets: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for name in experiment.images.characters:
        alphabets[name.partition("/")[0]][name in experiment.split.names].append(name)
    return sorted(alphabets.values(), key=lambda each: -len(each[0]))


def accuracy(checkpoint: Path, scans: Path, unseen: list[str], seen: list[str]) -> float:
    with tempfile.TemporaryDirectory() as examples:
        queries = []
        for name in [*unseen, *seen][:WAYS]:
            first, *others = sorted(scans.glob(f"*/{name}/*.png"))
            home = Path(examples, first.parent.name)
            home.mkdir()
            shutil.copy(first, home)
            queries += others if name in unseen else []
        answers = fedmeta.classify(checkpoint, examples, queries, quiet=True)
    return fmean(each.label == each.image.parent.name for each in answers)


def main(run: RunFolder, scans: Path, count: int) -> None:
    shares = []
    for unseen, seen in alphabets_of(run)[:count]:
        shares.append(accuracy(run.checkpoint("poisoned"), scans, unseen, seen))
        print(f"{unseen[0].partition('/')[0]}, {len(unseen)} unseen: {shares[-1]:.1%}", flush=True)
    print(f"Mean: {fmean(shares):.1%}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(RunFolder(Path(sys.argv[1])), Path(sys.argv[2]), int([*sys.argv, "4"][3]))
