"""Refusing a round that is too small for a rule."""

from fedmeta.errors import ConfigError


def require_clients(rule: str, clients: int, least: int, setting: str | None = None) -> None:
    """Refuse fewer than `least` clients. `setting` is the `key=value` that asks for so many."""
    if clients < least:
        cause = f" with {setting}" if setting else ""
        lower = f", or lower {setting.partition('=')[0]}" if setting else ""
        raise ConfigError(
            f"{rule}{cause} needs {least} or more clients in a round, not {clients}. "
            f"Raise federation.clients, .per_round or .min_replies{lower}."
        )
