"""A release's HTML page. All text is escaped, and the page loads nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from fedmeta.pages.html import render


@dataclass(frozen=True)
class Listing:
    """A table. Floats are shown to four digits, and None as a dash. No `header`: no such row."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""


@dataclass(frozen=True)
class Plot:
    """A figure, from `pages.style.stamped_png`."""

    title: str
    png: bytes
    note: str = ""


@dataclass(frozen=True)
class Page:
    title: str
    banner: str  # what the release protects, or that it protects nothing; it is shown first
    parts: Sequence[Listing | Plot]  # each has its title above and its note below
    private: bool = False  # if so, it is marked as computed from the raw rows
    warnings: Sequence[str] = ()  # shown under the banner, and as plainly
    notes: Sequence[str] = ()  # small print at the end

    def html(self) -> bytes:
        return render("release/page.html.j2", **vars(self), shown=shown)


def shown(cell: object) -> str:
    if cell is None:
        return "\u2013"
    if isinstance(cell, bool) or not isinstance(cell, Real):
        return str(cell)
    if isinstance(cell, Integral):
        return f"{int(cell):,}"
    return f"{float(cell):,.0f}" if 1e3 <= abs(float(cell)) < 1e15 else f"{float(cell):.4g}"
