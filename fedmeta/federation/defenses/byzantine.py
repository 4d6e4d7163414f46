"""What the rules that need a certain number of clients have in common."""

from dataclasses import dataclass

from fedmeta.core.errors import ConfigError
from fedmeta.core.settings import setting
from fedmeta.federation.defenses.base import Defense


@dataclass
class ByzantineDefense(Defense):
    """A rule that is told how many hostile updates to withstand."""

    attackers: int = setting(1, "f, the hostile updates in a round to plan for.", (0, 1000))


def require_clients(rule: str, clients: int, least: int, cause: str | None = None) -> None:
    """Refuse fewer than `least` clients. `cause` is the `key=value` that asks for so many."""
    if clients < least:
        lower = f", or lower {cause.partition('=')[0]}" if cause else ""
        raise ConfigError(
            f"{rule}{f' with {cause}' if cause else ''} needs {least} or more clients in a round, "
            f"not {clients}. Raise federation.clients, .per_round or .min_replies{lower}."
        )
