"""The control for the sanitizer: a client that ignores the federation."""

from dataclasses import asdict, replace
from typing import Self

from fedmeta.adapters.sanitizer import Sanitizer


class LocalOnly(Sanitizer):
    name = "local_only"
    about = "trains a fresh matching network on the client's own labels, with no shared model"
    subject = "A client that trains alone on its own data, with no federation,"
    is_control = True

    @classmethod
    def configured(cls, evaluation: object) -> Self:
        return replace(cls(**asdict(Sanitizer.configured(evaluation))), trust=0, keep=0)
