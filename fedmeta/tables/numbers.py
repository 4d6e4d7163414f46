"""Numbers as people write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from fedmeta.tables.cells import MINUS_SIGNS

MARKS = ".,"
_CURRENCIES = "$€£¥₹"
_SPACES = " \N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_SPACERS = _SPACES + "'\N{RIGHT SINGLE QUOTATION MARK}"


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    sign, unit, gap = f"[{MINUS_SIGNS}+]", f"[{_CURRENCIES}]", f"[{_SPACES}]?"
    # Groups of two are India's lakhs and crores.
    grouped = rf"[1-9][0-9]{{0,2}}(?P<by>[{other}{_SPACERS}])(?:[0-9]{{2,3}}(?P=by))*[0-9]{{3}}"
    digits = rf"(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    return re.compile(
        rf"(?:{sign}?(?:{unit}{gap})?|{unit}{gap}{sign}){digits}"
        rf"(?:[eE]{sign}?[0-9]{{1,4}})?(?:{gap}[%{_CURRENCIES}])?"
    )


def _translation(mark: str, other: str) -> dict[int, str | None]:
    table: dict[str, str | None] = dict.fromkeys(other + _SPACERS + _CURRENCIES)
    return str.maketrans(table | dict.fromkeys(MINUS_SIGNS, "-") | {mark: "."})


_PATTERNS = {mark: _pattern(mark, other) for mark, other in permutations(MARKS, 2)}
_TRANSLATIONS = {mark: _translation(mark, other) for mark, other in permutations(MARKS, 2)}


def fits(text: str, mark: str) -> bool:
    """Tell whether `text` is a number when `mark` is the decimal mark."""
    return _PATTERNS[mark].fullmatch(text) is not None


def is_number(text: str) -> bool:
    return fits(text, ".") or fits(text, ",")


def fitting_marks(texts: Sequence[str]) -> str:
    """Return the decimal marks under which every text is a number."""
    return "".join(mark for mark in MARKS if all(map(_PATTERNS[mark].fullmatch, texts)))


def units_in(texts: Sequence[str]) -> str:
    joined = "".join(texts)
    return "".join(symbol for symbol in "%" + _CURRENCIES if symbol in joined)


def values_of(texts: Sequence[str], mark: str) -> NDArray[np.float64]:
    """Convert texts that fit `mark`. A percentage becomes a fraction."""
    joined = "\0".join(texts).translate(_TRANSLATIONS[mark])
    plain = joined.split("\0") if texts else []
    return np.fromiter(map(_fraction if "%" in joined else float, plain), np.float64, len(texts))


def _fraction(text: str) -> float:
    if not text.endswith("%"):
        return float(text)
    # Moving the exponent rounds once, so that 7.1% equals 0.071, which 7.1 / 100 does not.
    digits, _, exponent = text[:-1].lower().partition("e")
    return float(f"{digits}e{int(exponent or 0) - 2}")
