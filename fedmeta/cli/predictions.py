"""Predictions as CSV."""

import csv
import io
from collections.abc import Sequence

from fedmeta.result import Prediction

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_csv(predictions: Sequence[Prediction]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image", "label", "confidence"])
    for each in predictions:
        writer.writerow([_as_text(str(each.image)), _as_text(each.label), f"{each.confidence:.4f}"])
    return text.getvalue().encode(errors="surrogateescape")


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
