"""The commands of `fedmeta privacy` that ask about a table."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmeta.cli import privacy_text, table_options
from fedmeta.cli.table_options import TablePath
from fedmeta.core.errors import FedmetaError, printable

if TYPE_CHECKING:
    from fedmeta.privacy.queries import Query

app = typer.Typer(rich_markup_mode=None)

_LEFT_OUT = "are left out"

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
LedgerPath = Annotated[
    Path, typer.Option("--ledger", metavar="FILE", help="The budget, from `fedmeta privacy init`.")
]
Epsilon = Annotated[float, typer.Option(help="What this answer spends. Less is more private.")]
Delta = Annotated[float, typer.Option(help="Needed by gaussian, and optional for smooth.")]
Name = Annotated[str, typer.Option("--column", metavar="NAME", help="The column to ask about.")]
Key = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Name the answer. Asking again by this name is free."),
]
Additive = Annotated[
    str, typer.Option(metavar="NAME", help="geometric, laplace, staircase or gaussian.")
]


def numbers(option: str, text: str) -> list[float]:
    try:
        return [float(each) for each in text.split(",")]
    except ValueError:
        raise FedmetaError(
            f"{option} takes numbers with commas between them, not '{printable(text)}'."
        ) from None


def _charge(
    query: "Query", path: Path, key: str | None, as_json: bool, question: str, missing: str
) -> None:
    """Spend the budget, and only then print the answer."""
    from fedmeta.privacy import Ledger

    ledger, asked = Ledger(path), {"question": question, "missing": missing}
    drawn: dict[str, Any] = {}

    def draw() -> dict[str, Any]:
        drawn.update(query.answer() | asked)
        return drawn

    answer = ledger.spend(
        epsilon=query.epsilon, delta=query.delta, purpose=question, key=key, draw=draw
    )
    if not drawn and not (query.matches(answer) and _was_asked(answer, question, missing)):
        raise FedmetaError(
            f"The key '{printable(key)}' names the answer to another question. Nothing was spent. "
            "Use a new key."
        )
    balance = ledger.balance()
    if as_json:
        beside = {"repeated": not drawn, "balance": asdict(balance)}
        if caveat := privacy_text.beyond_the_margin(answer):
            beside["beyond_margin"] = caveat
        typer.echo(json.dumps(answer | beside))
    else:
        typer.echo(f"{privacy_text.answer(answer, not drawn)}\n{privacy_text.balance(balance)}")


def _was_asked(answer: dict[str, Any], question: str, missing: str) -> bool:
    """Tell whether a stored answer came from this same command line."""
    if answer.get("format") == 1 and missing == _LEFT_OUT:
        # In format 1, a statistic with no --fill had a default one.
        lower, upper = answer["bounds"]
        fill = lower if answer["query"] == "maximum" else lower + (upper - lower) / 2
        missing = f"count as {fill:.15g}"
    return (answer.get("question"), answer.get("missing")) == (question, missing)


@app.command()
@table_options.reads_table
def count(
    path: TablePath,
    where: Annotated[
        list[str],
        typer.Option(metavar="TEST", help="Such as 'age>=65' or 'city=Oslo'. Repeat it for 'and'."),
    ],
    epsilon: Epsilon,
    ledger: LedgerPath,
    mechanism: Additive = "geometric",
    delta: Delta = 0,
    dates: table_options.Dates = None,
    key: Key = None,
    as_json: AsJson = False,
    **format: Any,
) -> None:
    """Count the rows that meet every condition. A missing cell meets only 'NAME=?'."""
    import numpy as np

    from fedmeta.privacy import queries, rows

    table = table_options.read(path, **format)
    flags = np.all([rows.meeting(table, each, dates) for each in where], axis=0)
    query = queries.count(flags, epsilon=epsilon, mechanism=mechanism, delta=delta)
    question = f"count of {' and '.join(where)}"
    _charge(query, ledger, key, as_json, question, missing="meet no condition but =?")


def _statistic(name: str, default: str, others: str) -> Callable[..., None]:
    @table_options.reads_table
    def command(
        path: TablePath,
        column: Name,
        bounds: Annotated[
            str,
            typer.Option(
                metavar="LOW,HIGH",
                help="Chosen without looking at the data. It is clipped to them.",
            ),
        ],
        epsilon: Epsilon,
        ledger: LedgerPath,
        mechanism: Annotated[str, typer.Option(metavar="NAME", help=f"Or {others}.")] = default,
        delta: Delta = 0,
        fill: Annotated[
            float | None,
            typer.Option(help="What a missing cell counts as. By default it is left out."),
        ] = None,
        key: Key = None,
        as_json: AsJson = False,
        **format: Any,
    ) -> None:
        import numpy as np

        from fedmeta.privacy import checks, queries

        lower, upper = checks.bounds(numbers("--bounds", bounds))
        if fill is not None and not lower <= fill <= upper:
            raise checks.refusal("--fill", "within the bounds", fill)
        cells = table_options.read(path, **format).column(column)
        values, missing = cells.numbers(), _LEFT_OUT
        settings = {"epsilon": epsilon, "mechanism": mechanism, "delta": delta}
        if fill is not None:
            values, missing = np.where(np.isnan(values), fill, values), f"count as {fill:.15g}"
            if name == "mean":
                settings["complete"] = True
        query = getattr(queries, name)(values, bounds=(lower, upper), **settings)
        _charge(query, ledger, key, as_json, f"{name} of {cells.name}", missing)
        if ((values < lower) | (values > upper)).any():
            typer.echo(
                "Warning, not to publish: some values lie outside the bounds, and were clipped.",
                err=True,
            )

    return command


app.command("mean", help="Find a column's mean.")(
    _statistic("mean", "laplace", "geometric, staircase or gaussian")
)
app.command("median", help="Find a column's median.")(
    _statistic("median", "exponential", "smooth, which is not hardened")
)
app.command("maximum", help="Find a column's maximum. No private answer to this is sharp.")(
    _statistic("maximum", "exponential", "laplace, geometric, staircase or gaussian")
)


@app.command()
@table_options.reads_table
def histogram(
    path: TablePath,
    column: Name,
    epsilon: Epsilon,
    ledger: LedgerPath,
    edges: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="Rising numbers. The end bins take what is beyond."),
    ] = None,
    categories: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="In place of --edges: the values to count."),
    ] = None,
    mechanism: Additive = "geometric",
    delta: Delta = 0,
    key: Key = None,
    as_json: AsJson = False,
    **format: Any,
) -> None:
    """Count the rows in each bin. Choose the bins without looking at the data."""
    from fedmeta.privacy import queries, rows

    if (edges is None) == (categories is None):
        raise FedmetaError("Give either --edges or --categories. Bins are never taken from data.")
    cells = table_options.read(path, **format).column(column)
    bins: dict[str, Any]
    if edges is not None:
        bins = {"values": cells.numbers(), "edges": numbers("--edges", edges)}
    else:
        names = table_options.names(categories or "")
        if not names or not all(names):
            raise FedmetaError("--categories has an empty name. Missing cells have their own bin.")
        labels = [*names, None]
        bins = {"values": [labels[each] for each in rows.places(cells, names)], "categories": names}
    query = queries.histogram(**bins, rest=True, epsilon=epsilon, mechanism=mechanism, delta=delta)
    question = f"histogram of {cells.name}"
    _charge(query, ledger, key, as_json, question, missing="are in the last count")
