"""`fedmeta release`: synthetic tables and trips."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmeta.cli import table_options
from fedmeta.core.errors import FedmetaError, printable

if TYPE_CHECKING:
    from fedmeta.release.output import Output
    from fedmeta.release.synthetic.report import Report

app = typer.Typer(rich_markup_mode=None)

Out = Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="A new folder.")]
Credit = Annotated[str, typer.Option(help="The real data's source, for the pages.")]
Seed = Annotated[
    int | None, typer.Option(help="For a repeatable result. It is not saved; keep it secret.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the private audit.json.")]


@app.command("table")
@table_options.reads_table
def table(
    path: table_options.TablePath,
    sensitive: Annotated[str, typer.Option(metavar="A,B", help="Replaced, in this order.")],
    out: Out,
    identifying: Annotated[
        str, typer.Option(metavar="A,B", help="Released with their real values.")
    ] = "",
    method: Annotated[str, typer.Option(metavar="linear|tree|forest|network")] = "tree",
    full: Annotated[bool, typer.Option("--full", help="Draw new rows.")] = False,
    copies: Annotated[int, typer.Option(help="From 2 to 100.")] = 5,
    where: Annotated[
        str | None, typer.Option(metavar="COLUMN[=VALUE]", help="Replace only these rows.")
    ] = None,
    frame: Annotated[
        Path | None,
        typer.Option(metavar="TABLE", help="With --full: a population to draw the rows from."),
    ] = None,
    rows: Annotated[int | None, typer.Option(help="With --full: the rows of a copy.")] = None,
    categorical: Annotated[str, typer.Option(metavar="A,B", help="Numbers that are codes.")] = "",
    keys: Annotated[
        str, typer.Option(metavar="A,B", help="What an intruder knows. Default: every column.")
    ] = "",
    tolerance: Annotated[
        list[str] | None, typer.Option(metavar="KEY=X", help="How far a key may be off.")
    ] = None,
    credit: Credit = "",
    seed: Seed = None,
    as_json: Json = False,
    **format: Any,
) -> None:
    """Write synthetic tables (not differentially private).

    A column that is neither sensitive nor identifying is left out. If an attack on the tables
    succeeds, nothing is published, and the command says what to change.
    """
    from fedmeta.cli import synthetic_inputs as inputs
    from fedmeta.release.output import claim
    from fedmeta.release.synthetic import synthesize
    from fedmeta.release.synthetic.audit import audit
    from fedmeta.release.synthetic.disclosure import sorting_column
    from fedmeta.release.synthetic.risk import check_keys
    from fedmeta.release.synthetic.variables import encode, generator

    if full and (keys or tolerance):
        raise FedmetaError("--full has no real rows to match. Leave out --keys and --tolerance.")
    with claim(out) as output:
        source = table_options.read(path, **format)
        kept, drawn, codes, known = (
            [source.column(name).name for name in table_options.names(option)]
            for option in (identifying, sensitive, categorical, keys)
        )
        real = {name: inputs.values(source.column(name), name in codes) for name in kept + drawn}
        widths = inputs.tolerances(source, tolerance or [])
        if drawn and set(known) <= set(real):  # otherwise `synthesize` says what is wrong
            check_keys(encode(real, [], known or real), widths)
        mask = None if where is None else inputs.selected(source, where)
        population = None
        if frame is not None:
            other = table_options.read(frame, **format | {"columns": None, "sheet": None})
            population = {n: inputs.values(other.column(n), real[n].dtype == object) for n in kept}
        inputs.tell_how_read(source, real)
        if kept and drawn and not full and (name := sorting_column(encode(real, [], drawn))):
            source.on_note(f"The rows are shuffled, since their order shows '{printable(name)}'.")
            order = generator(seed).permutation(len(source))
            real = {name: values[order] for name, values in real.items()}
            mask = None if mask is None else mask[order]
        made = synthesize(
            real,
            sensitive=drawn,
            identifying=kept,
            method=method,
            full=full,
            copies=copies,
            where=mask,
            frame=population,
            rows=rows,
            categorical=codes,
            keys=known,
            seed=seed,
        )
        replaced = made.real_rows if mask is None else int(mask.sum())
        framed = frame is not None
        report = audit(real, made, known or list(real), widths, replaced=replaced, framed=framed)
        files = {f"synthetic-{number}.csv": copy for number, copy in enumerate(made.copies, 1)}
        report.write(output, files, credit)
    _announce(report, output, as_json)


@app.command("trips")
@table_options.reads_table
def trips(
    path: table_options.TablePath,
    id_: Annotated[str, typer.Option("--id", metavar="COLUMN", help="Who made the trip.")],
    origin: Annotated[str, typer.Option(metavar="COLUMN", help="The station where it starts.")],
    destination: Annotated[str, typer.Option(metavar="COLUMN", help="The one where it ends.")],
    start: Annotated[str, typer.Option(metavar="COLUMN", help="Its local date and time.")],
    communities: Annotated[int, typer.Option(help="How many groups of travellers to find.")],
    out: Out,
    end: Annotated[str | None, typer.Option(metavar="COLUMN", help="Default: --start.")] = None,
    model: Annotated[
        str, typer.Option(metavar="spatial|temporal|spatio-temporal")
    ] = "spatio-temporal",
    walkers: Annotated[int, typer.Option(help="Synthetic travellers in each community.")] = 1000,
    min_ids: Annotated[int, typer.Option(help="Leave out rarer routes and hours.")] = 5,
    restarts: Annotated[int, typer.Option(help="Fits to choose the likeliest from.")] = 8,
    dates: table_options.Dates = None,
    credit: Credit = "",
    seed: Seed = None,
    as_json: Json = False,
    **format: Any,
) -> None:
    """Write synthetic trips (not differentially private).

    Travellers are grouped into communities, and walkers roam each community's graph of trips.
    """
    from fedmeta.cli.synthetic_inputs import labels
    from fedmeta.release.output import claim
    from fedmeta.release.trips import synthesize
    from fedmeta.release.trips.audit import audit

    with claim(out) as output:
        source = table_options.read(path, **format)
        made = synthesize(
            ids=labels(source.column(id_)),
            origins=labels(source.column(origin)),
            destinations=labels(source.column(destination)),
            starts=source.column(start).times(dates),
            ends=None if end is None else source.column(end).times(dates),
            communities=communities,
            model=model,
            walkers=walkers,
            min_ids=min_ids,
            restarts=restarts,
            seed=seed,
        )
        report = audit(made, min_ids)
        report.write(output, {"synthetic-trips.csv": made.trips}, credit)
    _announce(report, output, as_json)


def _announce(report: "Report", output: "Output", as_json: bool) -> None:
    from fedmeta.release.synthetic.notice import STAMP

    for warning in report.warnings:
        typer.echo(printable(f"Warning: {warning}", 1000), err=True)
    typer.echo(f"{STAMP}.", err=as_json)
    typer.echo(report.audit_json() if as_json else report.text(), nl=not as_json)
    if report.verdict.publishable:
        typer.echo(printable(f"To publish:   {output.path / 'public'}", 5000), err=as_json)
    typer.echo(printable(f"Keep private: {output.path / 'private'}", 5000), err=as_json)
    for disclosure in report.verdict.disclosures:
        typer.echo(printable(f"Withheld: {disclosure}", 2000), err=True)
