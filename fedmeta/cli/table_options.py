"""The argument and options of every command that reads a table."""

import csv
import inspect
from collections.abc import Callable
from functools import partial, wraps
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmeta.core.errors import FedmetaError, printable

if TYPE_CHECKING:
    from fedmeta.tables import Table

TablePath = Annotated[
    Path, typer.Argument(metavar="TABLE", help="A CSV or xlsx file, or - for standard input.")
]
Dates = Annotated[str | None, typer.Option(metavar="day-first|month-first", help="For 01/02/2024.")]

_OPTIONS = {
    "columns": ("A,B,...", "Name the columns, if there is no header."),
    "sheet": ("NAME", "A workbook's sheet, by name or number."),
    "delimiter": ("CHAR", "A character, tab or space. Detected if left out."),
    "decimal": ("point|comma", "The decimal mark. Detected if left out."),
    "encoding": ("NAME", "Such as cp1252. Detected if left out."),
    "missing": ("A,B,...", "What means missing. Default: NA and the like, but not among texts."),
    "century": ("YEAR", "The first year that two digits can mean, such as 1900 or 1930."),
}


def reads_table(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `read`. It receives them as its `**format`.

    A command that has a `ledger` promises differential privacy, so its format is strict.
    """
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    for name, (metavar, about) in _OPTIONS.items():
        option = typer.Option(f"--{name}", metavar=metavar, help=about)
        kind = Annotated[int | None, option] if name == "century" else Annotated[str | None, option]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind))

    @wraps(command)
    def with_format(**arguments: Any) -> None:
        command(**arguments, strict="ledger" in signature.parameters)

    vars(with_format)["__signature__"] = signature.replace(parameters=parameters)
    return with_format


def names(option: str) -> list[str]:
    """Split `A,B` into names. One that holds a comma is quoted as in CSV."""
    try:
        (row,) = csv.reader([option], skipinitialspace=True, strict=True)
    except csv.Error:
        raise FedmetaError(
            f"Cannot split '{printable(option)}' into names. Write them as a,b,\"c, d\"."
        ) from None
    return [name.strip() for name in row]


def read(
    path: Path, columns: str | None = None, missing: str | None = None, **others: Any
) -> "Table":
    """Read a command's table, and say on standard error what was skipped or guessed."""
    from fedmeta.tables import TableFormat, read_table

    format = TableFormat(
        columns=None if columns is None else names(columns),
        missing=None if missing is None else names(missing),
        **others,
    )
    table = read_table("/dev/stdin" if str(path) == "-" else path, format)
    table.on_note = partial(typer.echo, err=True)
    for note in table.notes:
        table.on_note(note)
    return table
