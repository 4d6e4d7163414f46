"""The texts that mean a missing value, an error or a decision, and how texts are compared."""

import unicodedata

UNCALCULATED = "#UNCALCULATED!"  # stands for a workbook's formula that has no stored value
MERGED = "#MERGED!"  # stands for a workbook's cell that is merged with the one above it
ERRORS = frozenset(
    {"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", UNCALCULATED}
)
BLANKS = frozenset({"", "?", "#n/a", "<na>"})  # missing in any column
# These mean missing among numbers or dates, but among texts NA may be Namibia, and Null a name.
# "None" and "-" are not listed, since among numbers they may mean 0.
MISSING_WORDS = frozenset({"na", "n/a", "n.a.", "nan", "null"})
MINUS_SIGNS = "-\N{MINUS SIGN}\N{EN DASH}"

_YES = ("yes", "y", "true", "t", "1", "+")
_NO = ("no", "n", "false", "f", "0", *MINUS_SIGNS)
DECISIONS = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
# A letter or a sign may mean something else, as F does among sexes. These words do not.
TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


def tidy(text: str) -> str:
    """Normalise to NFC, drop zero-width characters, and make no-break spaces plain."""
    if text.isascii():
        return text
    text = text.replace("\ufeff", "").replace("\N{ZERO WIDTH SPACE}", "")
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " "))


def folded(text: str) -> str:
    """Return a key that is equal for texts that differ only in case, spacing or letter width."""
    return " ".join(unicodedata.normalize("NFKC", tidy(text)).casefold().split())


def is_missing(text: str) -> bool:
    """Tell whether a cell may stand for a missing value. Its column decides whether it does."""
    return text.lower() in BLANKS or text.lower() in MISSING_WORDS
