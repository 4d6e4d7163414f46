"""Calling a defence on a client, and checking what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from fedmeta.core.plugins import Plugin
from fedmeta.federation.defenses.base import Defense


@dataclass(frozen=True)
class ClientHalf:
    """A round's defence, as one client has been asked to apply it."""

    defense: Defense = field(default_factory=Defense)
    plugin: Plugin | None = None
    received: Mapping[str, NDArray[Any]] = field(default_factory=dict)
