"""Time each server defence on a round of random updates: python scripts/bench_defenses.py 12 100"""

import sys
import time
from statistics import median

import numpy as np

from fedmeta.config.sections import DefenseConfig
from fedmeta.federation.defenses.base import DEFENSES, Updates, is_robust

PARAMETERS = 113_000


def milliseconds(rule: str, clients: int) -> float:
    rng = np.random.default_rng(0)
    common = rng.standard_normal(PARAMETERS, np.float32)
    updates = Updates(
        changes=0.01 * (common + 3 * rng.standard_normal((clients, PARAMETERS), np.float32)),
        clients=range(clients),
        examples=[1] * clients,
        weights=0.1 * rng.standard_normal(PARAMETERS, np.float32),
        round_number=1,
        rng=rng,
        memory={},
        server_update=lambda: common,
    )
    defense, times = DEFENSES.build(DefenseConfig(name=rule)), []
    for _ in range(max(3, 200 // clients)):
        start = time.process_time()
        defense.aggregate(updates)
        times.append(time.process_time() - start)
    return 1000 * median(times)


if __name__ == "__main__":
    counts = [int(argument) for argument in sys.argv[1:]] or [12]
    print(f"{'CPU ms a round':<18}", *(f"{count:>4} clients" for count in counts))
    for rule in (name for name, kind in DEFENSES.items() if is_robust(kind)):
        print(f"{rule:<18}", *(f"{milliseconds(rule, count):>12.0f}" for count in counts))
