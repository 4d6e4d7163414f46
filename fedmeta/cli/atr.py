"""`fedmeta atr`: an algorithmic transparency report from a table of decisions."""

import json
import math
import os
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmeta.cli import table_options
from fedmeta.core.errors import FedmetaError, printable
from fedmeta.core.files import claim_folder, numbered, write_atomically

if TYPE_CHECKING:
    from fedmeta.transparency import Report

app = typer.Typer(rich_markup_mode=None)
MOST_BINS = 1000


@app.command()
@table_options.reads_table
def atr(
    table: table_options.TablePath,
    private: Annotated[str, typer.Option(metavar="A,B", help="What must stay uncertain.")],
    decision: Annotated[
        str, typer.Option(metavar="COLUMN", help="Each row's outcome, or its rate from 0 to 1.")
    ],
    public: Annotated[
        str, typer.Option(metavar="A,B", help="What anyone may know about a person.")
    ] = "",
    fidelity: Annotated[
        float | None, typer.Option(help="From 0 (any rule) to 1 (the true rule).")
    ] = None,
    beta: Annotated[
        float | None, typer.Option(help="In place of --fidelity: the most confidence to allow.")
    ] = None,
    alpha: Annotated[
        bool, typer.Option("--alpha", help="Fidelity bounds ratios, and not differences.")
    ] = False,
    count: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Each row's weight. The least size still counts rows."),
    ] = None,
    people: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The number of people in each row. Default: one."),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The favourable outcome.")
    ] = None,
    all_outcomes: Annotated[
        bool, typer.Option("--all-outcomes", help="Each value of the decision is an outcome.")
    ] = False,
    bins: Annotated[
        list[str] | None,
        typer.Option(metavar="[COLUMN=]N|none", help="Bins for numbers and dates. Default: 4."),
    ] = None,
    edges: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=X,Y", help="A column's own bin edges.")
    ] = None,
    dates: table_options.Dates = None,
    min_people: Annotated[
        int, typer.Option(min=3, help="Records of fewer people are pooled before publishing.")
    ] = 5,
    protected: Annotated[
        str | None, typer.Option(metavar="A,B", help="Measure fairness by. Default: --public.")
    ] = None,
    given: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Conditional parity's strata. Default: --private."),
    ] = None,
    title: Annotated[str, typer.Option(help="The report's heading.")] = "Transparency report",
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="DIR", help="A new folder for what may be published."),
    ] = None,
    audit: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder for the audit. Default: OUT-PRIVATE."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print report.json.")] = False,
    **format: Any,
) -> None:
    """Audit a transparency report on decisions, and write it if it passes.

    The report announces the rule, within the fidelity, that gives a reader the least confidence
    about anyone's private attributes. This bounds confidence. It is not differential privacy.
    """
    from fedmeta.transparency import inputs, publish, reading, write_report

    if (fidelity is None) == (beta is None):
        raise FedmetaError("Give either --fidelity, such as 0.9, or --beta, and not both.")
    for name, share in (("--fidelity", fidelity), ("--beta", beta)):
        if share is not None:
            inputs.checked_share(share, name)
    require_unused(out, audit or (out and audit_beside(out)))
    counts = {
        name.strip(): bin_count(text)
        for name, _, text in (option.rpartition("=") for option in bins or [])
    }
    layout = reading.Layout(
        public=table_options.names(public),
        private=table_options.names(private),
        decision=decision,
        count=count,
        people=people,
        positive=positive,
        all_outcomes=all_outcomes,
        few_values=counts.get("") or reading.FEW_VALUES,
        default_bins=counts.pop("", reading.DEFAULT_BINS),
        bins={**counts, **dict(map(bin_edges, edges or []))},
        dates=dates,
    )
    source = table_options.read(table, **format)
    records = reading.read_records(source, layout, _note)

    def spelled(option: str | None) -> list[str] | None:
        if option is None:
            return None
        return [source.column(name).name for name in table_options.names(option)]

    folder = out or new_report_folder()
    audit = audit or audit_beside(folder)
    try:
        report = write_report(
            records,
            fidelity=fidelity,
            beta=beta,
            kind="alpha" if alpha else "delta",
            public=folder,
            audit=audit,
            title=title,
            protected=spelled(protected),
            given=spelled(given),
            min_people=min_people,
        )
    finally:
        if out is None:
            with suppress(OSError):  # a folder with a report in it stays
                folder.rmdir()
    document = b"null\n"
    if report.published:
        document = (folder / "report.json").read_bytes()
        write_atomically(folder / publish.RULE_FILE, publish.rule_csv(json.loads(document)))

    if as_json:
        typer.echo(document, nl=False)
    lines = [report.audit.headline(), *([] if as_json else _summary(report))]
    if report.published:
        for warning in report.warnings:
            _note(f"Warning: {warning}")
        lines.append(f"To publish:   {folder}")
    else:
        lines += ["Withheld: the report does not pass its audit."]
        lines += [f"  {warning}" for warning in report.warnings]
    for line in [*lines, f"Keep private: {audit}"]:
        typer.echo(printable(line, 5000), err=as_json)


def _note(text: str) -> None:
    typer.echo(printable(text, 1000), err=True)


def _summary(report: "Report") -> list[str]:
    from fedmeta.transparency.announcement import stated_beta

    head, records = report.audit.head, report.audit.true
    return [
        f"Records: {len(records):,}. Groups: {records.groups.count:,}.",
        f"Maximum confidence at {head['fidelity_kind']}-fidelity {report.fidelity}:",
        f"  announced rule (beta)  {report.beta:g}",
        f"  true rule (private)    {stated_beta(head['unprotected_beta']):g}",
        f"  the counts alone       {stated_beta(head['prior_beta']):g}",
        "The surest guess is really right in "
        f"{head['attacks']['surrogate']['after']['hit_rate']:.1%} of cases (private).",
        "This bounds confidence. It is not differential privacy.",
    ]


def bin_count(text: str) -> int | None:
    if text.strip().lower() == "none":
        return None
    if text.strip().isdecimal() and len(text) < 10 and 2 <= int(text) <= MOST_BINS:
        return int(text)
    raise FedmetaError(
        f"--bins takes a number from 2 to {MOST_BINS:,}, or none, and not '{printable(text)}'. "
        "For edges of your own, give --edges COLUMN=30,50."
    )


def bin_edges(option: str) -> tuple[str, list[float]]:
    name, _, text = option.rpartition("=")
    try:
        edges = [_edge(each) for each in text.split(",")]
    except ValueError:
        edges = [math.nan]
    rising = all(map(math.isfinite, edges)) and all(a < b for a, b in pairwise(edges))
    if not name or not rising or len(edges) >= MOST_BINS:
        raise FedmetaError(
            f"Cannot use --edges '{printable(option)}'. Give a column and fewer than "
            f"{MOST_BINS:,} rising numbers or dates, such as age=30,45.5 or day=2024-07-01."
        )
    return name.strip(), edges


def _edge(text: str) -> float:
    from fedmeta.transparency.binning import Date

    try:
        return float(text)
    except ValueError:
        return Date(f"{datetime.fromisoformat(text.strip()):%Y%m%d%H%M}")


def require_unused(*folders: Path | None) -> None:
    for folder in folders:
        if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise FedmetaError(
                f"{folder} is in use, and is never overwritten. Name a new or empty folder."
            )


def audit_beside(out: Path) -> Path:
    # `.` and `..` have no name of their own.
    named = Path(os.path.abspath(out)) if out.name in ("", "..") else out
    return named.parent / f"{named.name}-PRIVATE"


def new_report_folder() -> Path:
    names = numbered(Path("outputs") / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_atr")
    return claim_folder(name for name in names if not audit_beside(name).exists())
