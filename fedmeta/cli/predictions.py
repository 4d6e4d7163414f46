"""Predictions as CSV."""

import csv
import io
import re
from collections.abc import Sequence

from fedmeta.result import Prediction

_FORMULA = re.compile(r" *[-+=@\t\r].*", re.DOTALL)
_HARMLESS = re.compile(r"[-+=@]|-[0-9]+")  # a lone symbol or a number is a likely label


def as_csv(predictions: Sequence[Prediction]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image", "label", "confidence"])
    for each in predictions:
        writer.writerow([_as_text(str(each.image)), _as_text(each.label), f"{each.confidence:.4f}"])
    return text.getvalue().encode(errors="surrogateescape")


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if _FORMULA.fullmatch(cell) and not _HARMLESS.fullmatch(cell) else cell
