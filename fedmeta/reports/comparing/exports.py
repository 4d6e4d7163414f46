"""A comparison as files: tidy rows for CSV and Python, with shares from 0 to 1, and LaTeX."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from fedmeta.files import Json
from fedmeta.reports.comparing.grids import Cell, Grid
from fedmeta.reports.comparing.labels import differing, text_of
from fedmeta.reports.comparing.observations import SHARES
from fedmeta.reports.comparing.survival import Survival
from fedmeta.reports.comparing.tables import DASH, Entry, Table, tables_of
from fedmeta.tables.export import as_csv, for_excel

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


def run_rows(cells: Sequence[Cell]) -> list[Json]:
    """Return a row for each run, case and number of shots."""
    return [
        {
            **keys,
            "seed": each.config.seed,
            **{key: each.row[key] for key in ("adapter", "case", "shots")},
            "judged": each.row["model"],
            **each.shares,
            "planted": each.planted,
            **_bounds(each.survival, "survival_least", "survival_most"),
            "folder": str(each.run.folder),
        }
        for cell, keys in zip(cells, _keys(cells), strict=True)
        for each in cell.seeds
    ]


def cell_rows(cells: Sequence[Cell]) -> list[Json]:
    """Return a row for each cell and each measure that applies to it."""
    rows = []
    for cell, keys in zip(cells, _keys(cells), strict=True):
        for measure in SHARES:
            if mean := cell.mean(measure):
                low, high = mean.interval or (None, None)
                figures = {"value": mean.value, "low": low, "high": high}
                rows.append(keys | {"measure": measure, "n": mean.seeds} | figures)
        if cell.followed:
            planted = len(cell.survivals)
            figures = {"value": planted / cell.followed, "low": None, "high": None}
            rows.append(keys | {"measure": "planted", "n": cell.followed} | figures)
        if rounds := cell.survival:
            exact = rounds.least if rounds.least == rounds.most else None
            figures = {"value": exact, **_bounds(rounds, "low", "high")}
            rows.append(keys | {"measure": "survival", "n": len(cell.survivals)} | figures)
    return rows


def csv_of(rows: Sequence[Json]) -> bytes:
    return for_excel(as_csv(list(rows[0]), [list(row.values()) for row in rows]))


def _keys(cells: Sequence[Cell]) -> list[Json]:
    """Return what identifies each cell: its attack, its defence, and every setting that varies."""
    runs = [cell.seeds[0].settings for cell in cells]
    keys = dict.fromkeys(["attack", "defense", *differing(runs)])
    return [
        {k: text_of(run, k) if isinstance(run.get(k), list) else run.get(k) for k in keys}
        for run in runs
    ]


def _bounds(rounds: Survival | None, least: str, most: str) -> Json:
    return {
        least: rounds and rounds.least,
        most: None if not rounds or rounds.censored else rounds.most,
    }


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
