"""Check the batched engine against `reference`, and time it against eager PyTorch."""

import argparse
import json
import sys
from typing import Any

import torch

from fedmeta.learning.batched import check
from fedmeta.learning.choice import device_for
from fedmeta.learning.models.conv4 import Conv4, PooledConv4

# Runs, and each run's meta-batches. A GPU gets whole rounds of the thesis's pre-training.
_TIMED = {"cuda": (5, 200), "cpu": (1, 1)}


def measure() -> dict[str, Any]:
    device = device_for("batched", gpu=True)
    models = Conv4(check.WAYS), PooledConv4(check.WAYS)
    apart = {model.name: check.differences(model, device) for model in models}
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "torch": torch.__version__,
        "differences": apart,
        "tolerance": check.TOLERANCE,
        "agrees": all(each <= check.TOLERANCE for gaps in apart.values() for each in gaps.values()),
        **check.speed(device, *_TIMED[device]),
    }


def describe(found: dict[str, Any]) -> str:
    verdict = "agrees" if found["agrees"] else "DOES NOT AGREE"
    lines = [
        f"On {found['device']}, with PyTorch {found['torch']}, the batched engine {verdict} with "
        f"reference to {found['tolerance']:g}:",
        *(
            f"  {name:14}" + "  ".join(f"{part} {value:.1e}" for part, value in gaps.items())
            for name, gaps in found["differences"].items()
        ),
        f"One episode's step, at {found['concurrent_episodes']} concurrent episodes:",
        f"  eager PyTorch {found['eager_ms']:8.3f} ms",
        f"  batched       {found['batched_ms']:8.3f} ms, {found['ratio']:.2f} times the speed",
    ]
    if found["device"] == "cpu":
        lines.append("PyTorch sees no GPU, so no CUDA graph was run. These times are the CPU's.")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser("python -m fedmeta.learning.batched", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    as_json = parser.parse_args().json
    found = measure()
    print(json.dumps(found, indent=2) if as_json else describe(found))
    return 0 if found["agrees"] else 1


if __name__ == "__main__":
    sys.exit(main())
