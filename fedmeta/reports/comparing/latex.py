"""The tables for a paper."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from fedmeta.reports.comparing.grids import Grid
from fedmeta.reports.comparing.tables import DASH, Entry, Table, tables_of

_ESCAPES = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        # After a row's end, these would be read as its argument.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "≥": r"$\geq$",
        DASH: "--",
    }
)
# Shrink a table to the line, and never enlarge it.
_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def escaped(text: str) -> str:
    parts = "".join(c if c.isprintable() else " " for c in text).split("--")
    return "-{}-{}".join(part.translate(_ESCAPES) for part in parts)


def latex_of(grids: Sequence[Grid]) -> str:
    tables = [
        _table(table, grid, f"tab:fedmeta-{number}-{table.name.replace('_', '-')}")
        for number, grid in enumerate(grids, 1)
        for table in tables_of(grid)
    ]
    return "\n".join([r"% Needs \usepackage{booktabs,graphicx}.", *tables])


def _table(table: Table, grid: Grid, label: str) -> str:
    title = f"{table.title} ({grid.title})" if grid.title else table.title
    caption = f"{title}. {table.note} Data: {grid.dataset}."
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escaped(caption)}}}",
        rf"\label{{{label}}}",
        _FIT,
        rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}",
        r"\toprule",
        _row(["Attack", *map(escaped, table.columns)]),
        r"\midrule",
        *(line for name, entries in table.rows.items() for line in _rows(name, entries)),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _rows(name: str, entries: Sequence[Entry]) -> Iterator[str]:
    """Notes go beneath their figures, so that many columns fit a page."""
    yield _row([escaped(name), *(escaped(entry.text) for entry in entries)])
    for notes in zip_longest(*(entry.notes for entry in entries)):
        yield _row(["", *(rf"\scriptsize {escaped(note)}" if note else "" for note in notes)])
