"""`fedmeta privacy`: the ledger, privacy at risk and the plots. See also `privacy_queries`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fedmeta.cli import privacy_queries, privacy_text
from fedmeta.cli.parts import group
from fedmeta.cli.privacy_queries import AsJson
from fedmeta.core.errors import FedmetaError

app = group("Answer queries on a table, with differential privacy.")

LedgerFile = Annotated[Path, typer.Argument(metavar="LEDGER", help="The ledger's file.")]


@app.command()
def init(
    path: LedgerFile,
    epsilon: Annotated[float, typer.Option(help="The total that all answers may spend.")],
    delta: Annotated[float, typer.Option(help="The total delta, which gaussian noise needs.")] = 0,
) -> None:
    """Start a ledger, which holds the budget for one set of people."""
    from fedmeta.privacy import Ledger

    ledger = Ledger.create(path, epsilon=epsilon, delta=delta)
    typer.echo(privacy_text.balance(ledger.balance()))


@app.command()
def ledger(path: LedgerFile, as_json: AsJson = False) -> None:
    """Show a ledger's charges, and what is left. JSON includes the stored answers."""
    from fedmeta.privacy import Ledger

    book = Ledger(path)
    entries, balance = book.entries(), book.balance()
    if as_json:
        listed = [asdict(each) for each in entries]
        typer.echo(json.dumps({"format": 1, "balance": asdict(balance), "entries": listed}))
    else:
        typer.echo("\n".join([*map(privacy_text.entry, entries), privacy_text.balance(balance)]))


app.add_typer(privacy_queries.app)


@app.command("at-risk")
def at_risk(
    epsilon0: Annotated[
        float, typer.Option(help="The epsilon that the Laplace noise is made for.")
    ],
    compensation: Annotated[
        float | None, typer.Option(help="What a person is owed for a breach with no privacy.")
    ] = None,
    people: Annotated[int, typer.Option(help="How many people are owed it.")] = 1,
    budget: Annotated[
        float | None, typer.Option(help="Money for all of them: show the levels that it buys.")
    ] = None,
    epsilon: Annotated[
        float | None, typer.Option(help="A stronger level to weigh. Default: the cheapest.")
    ] = None,
    rate: Annotated[float, typer.Option(help="c in the compensation E*exp(-c/epsilon).")] = 1,
    outputs: Annotated[int, typer.Option(help="How many numbers get noise.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Weigh and price a stronger epsilon. It gives the published and the exact confidence."""
    from fedmeta.privacy.at_risk import CostModel, from_noise

    if budget is not None and compensation is None:
        raise FedmetaError("--budget is money, so it needs --compensation too.")
    owed = 1 if compensation is None else compensation
    model = CostModel(
        epsilon0=epsilon0, compensation=owed, people=people, rate=rate, outputs=outputs
    )
    price = model.cheapest()
    level = price.epsilon if epsilon is None else epsilon
    risk = from_noise(epsilon=level, epsilon0=epsilon0, outputs=outputs)
    report = {"format": 1, "epsilon0": epsilon0, "at_risk": asdict(risk)}
    if compensation is not None:
        report["cheapest"] = asdict(price)
    if budget is not None:
        report["affordable"] = {
            "published": model.affordable(budget=budget),
            "exact": model.affordable(budget=budget, exact=True),
        }
    typer.echo(json.dumps(report) if as_json else privacy_text.pricing(report))


@app.command()
def plot(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder for three PNG files.")],
    epsilon: Annotated[
        float | None, typer.Option(help="For the noise and collusion. Default: 0.5, and ln 5.")
    ] = None,
) -> None:
    """Draw the noise, error against privacy, and collusion."""
    from fedmeta.core.files import write_atomically
    from fedmeta.privacy import plots

    paths = [folder / f"privacy-{name}.png" for name in ("noise", "tradeoff", "collusion")]
    for path in paths:
        if path.exists():
            raise FedmetaError(f"{path} exists, and is never overwritten. Name another folder.")
    chosen = {} if epsilon is None else {"epsilon": epsilon}
    figures = plots.densities(**chosen), plots.tradeoffs(), plots.collusion_losses(**chosen)
    for path, figure in zip(paths, figures, strict=True):
        write_atomically(path, figure)
        typer.echo(path)
