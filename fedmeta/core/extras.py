"""Optional dependencies."""

from importlib.util import find_spec

from fedmeta.core.errors import ConfigError


def require(module: str, extra: str, purpose: str) -> None:
    """Refuse `purpose` unless `module`, which comes with `extra`, is installed."""
    if find_spec(module) is None:
        raise ConfigError(
            f"{purpose} needs {module}, which is not installed. "
            f"In fedmeta's clone, run: pip install '.[{extra}]'"
        )
