"""Federated meta-learning under attack, on Flower.

The public Python interface is what this module exports. Everything else may change.
"""

import os
from collections.abc import Sequence

from fedmeta.errors import FedmetaError
from fedmeta.result import Result

__all__ = ["FedmetaError", "Result", "run"]
__version__ = "0.1.0"

# Flower reads these when it is imported. A user's own setting wins.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")


def run(overrides: Sequence[str] = (), *, quiet: bool = False) -> Result:
    """Run one experiment, as `fedmeta run` does.

    Example:
        >>> result = fedmeta.run(["experiment=smoke", "seed=1"])
        >>> result.results[0]["accuracy"]

    Args:
        overrides: `key=value` strings, as on the command line.
        quiet: Show no progress. Warnings still go to the `fedmeta` logger.

    Raises:
        FedmetaError: A setting, the data or the output folder cannot be used.
    """
    from fedmeta.cli.terminal import TerminalProgress
    from fedmeta.config.compose import compose_job
    from fedmeta.progress import Progress
    from fedmeta.runtime.jobs import start

    job = compose_job([overrides] if isinstance(overrides, str) else overrides)
    return start(job, Progress() if quiet else TerminalProgress())
