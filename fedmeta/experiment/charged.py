"""What a privacy guarantee for each client asks of a simulation's data.

The accountant assumes that replacing one client's data changes that client's update and no other.
"""

from fedmeta.config.schema import Config
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress
from fedmeta.data.layouts import some_of
from fedmeta.data.split import Split
from fedmeta.learning.algorithms.base import ALGORITHMS


def require_true_epsilon(config: Config) -> None:
    """Refuse to release more from a stored run whose ε does not hold for real people."""
    if config.overstates_privacy:
        raise RunError(
            "This run gave some images to several clients, so its stated ε does not hold for them. "
            "To go on from its weights, start a new run with init=RUN/checkpoints/NAME.safetensors."
        )


def require_isolation(config: Config, split: Split, progress: Progress) -> None:
    """Refuse what would make one client's update depend on another's images."""
    if not config.data.isolated:
        return
    why = "In a charged run, or with data.isolated, no client may depend on another's folder."
    if ALGORITHMS[config.algorithm.name].global_labels:
        raise ConfigError(
            f"algorithm={config.algorithm.label} numbers the classes of all the folders. {why} "
            "Choose an algorithm that trains on episodes, such as reptile."
        )
    if config.attacked and len(config.attackers) > 1:
        raise ConfigError(
            f"attack.attackers={len(config.attackers)} would share the attack's images. {why} Set "
            "attack.attackers=1, or study this attack with dp=seeded."
        )
    held = {label for client in split.benign for label in split.clients[client].labels}
    shared = [each.name for each in split.backdoor if each.label in held]
    if shared and "a" in (config.attack.case, *config.eval_cases):
        raise ConfigError(
            "In case a no benign client trains on a backdoor class, and one of them has "
            f"{some_of(shared)}. {why} Name other classes in attack.backdoor, or set attack.case=b."
        )
    progress.note(
        "No image leaves its client. The attack's classes are the last client's, and a benign "
        "client trains on them only if its own folder has them."
    )
