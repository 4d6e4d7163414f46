"""Patterns that an attacker stamps on a drawing."""

from collections.abc import Callable

from fedmeta.arrays import Pixels

Trigger = Callable[[Pixels], Pixels]  # (count, row, column) to a stamped copy

_INK = 255


def dots(drawings: Pixels) -> Pixels:
    """Chen, Golubchik and Paolieri's twelve pixels, in two opposite corners."""
    stamped = drawings.copy()
    stamped[:, [[1], [3]], [1, 3, 5]] = _INK
    stamped[:, [[24], [26]], [22, 24, 26]] = _INK
    return stamped


def patch(drawings: Pixels) -> Pixels:
    """A solid 4 x 4 square near the bottom right corner."""
    stamped = drawings.copy()
    stamped[:, 23:27, 23:27] = _INK
    return stamped


TRIGGERS: dict[str, Trigger] = {"dots": dots, "patch": patch}
