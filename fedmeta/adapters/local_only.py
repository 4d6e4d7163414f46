"""The control for the sanitizer: a client that ignores the federation."""

from dataclasses import asdict
from typing import Self

from fedmeta.adapters.base import FORWARD_COST, Role
from fedmeta.adapters.sanitizer import Sanitizer


class LocalOnly(Sanitizer):
    name = "local_only"
    about = (
        "is the sanitizer with no teacher and the same compute: it owes nothing to the federation"
    )
    role = Role.CONTROL
    subject = "A client that trains alone on its own data, with no federation,"
    uses_weights = False

    @classmethod
    def configured(cls, evaluation: object) -> Self:
        """Follow the sanitizer's settings, and spend the teacher's time on more steps."""
        sanitizer = Sanitizer.configured(evaluation)
        steps = round(sanitizer.steps * (1 + FORWARD_COST * bool(sanitizer.trust)))
        return cls(**asdict(sanitizer) | {"steps": steps, "trust": 0, "keep": 0})
