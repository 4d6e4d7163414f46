"""`fedmeta release`: private models."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmeta.cli import table_options
from fedmeta.cli.privacy_queries import LedgerPath, numbers
from fedmeta.cli.release_model_options import (
    Bandwidth,
    Cells,
    Delta,
    Epsilon,
    Features,
    Frequencies,
    Key,
    Out,
    Subjects,
    Target,
    bounded,
    publish,
)
from fedmeta.cli.table_options import TablePath
from fedmeta.errors import FedmetaError, printable

app = typer.Typer(rich_markup_mode=None)


def _kernel(
    epsilon: float, delta: float, bandwidth: str | None, frequencies: int
) -> dict[str, Any]:
    widths = None if bandwidth is None else numbers("--bandwidth", bandwidth)
    return {"epsilon": epsilon, "delta": delta, "bandwidth": widths, "frequencies": frequencies}


@app.command()
@table_options.reads_table
def regression(
    path: TablePath,
    target: Target,
    features: Features,
    epsilon: Epsilon,
    ledger: LedgerPath,
    out: Out,
    model: Annotated[
        str, typer.Option(metavar="NAME", help="Or linear, lasso or elastic-net.")
    ] = "ridge",
    method: Annotated[
        str, typer.Option(metavar="NAME", help="Or objective: more accurate, but not hardened.")
    ] = "functional",
    penalty: Annotated[float, typer.Option(help="On the weights. linear has none.")] = 0.001,
    l1_ratio: Annotated[float, typer.Option(help="The share of L1, for elastic-net.")] = 0.5,
    key: Key = None,
    **format: Any,
) -> None:
    """Release a linear model, with differential privacy."""
    from fedmeta.release.models.regression import plan_regression

    name, bounds = bounded("--target", target)
    table = table_options.read(path, **format)
    cells = Cells.of(table, "--feature", features, name)
    settings: dict[str, Any] = {"method": method, "penalty": penalty, "l1_ratio": l1_ratio}
    plan = plan_regression(
        cells.X,
        cells.y,
        kind=model,
        epsilon=epsilon,
        bounds_X=cells.bounds,
        bounds_y=bounds,
        **settings,
    )
    publish(plan, cells, ledger, out, key)


@app.command()
@table_options.reads_table
def histogram(
    path: TablePath,
    subjects: Subjects,
    epsilon: Epsilon,
    ledger: LedgerPath,
    out: Out,
    bins: Annotated[int, typer.Option(help="How many, of equal width.")] = 20,
    key: Key = None,
    **format: Any,
) -> None:
    """Release one column's histogram, with differential privacy."""
    from fedmeta.release.models.densities import plan_histogram

    table = table_options.read(path, **format)
    cells = Cells.of(table, "--column", subjects)
    plan = plan_histogram(cells.X, epsilon=epsilon, bounds_X=cells.bounds, bins=bins)
    publish(plan, cells, ledger, out, key)


@app.command()
@table_options.reads_table
def density(
    path: TablePath,
    subjects: Subjects,
    epsilon: Epsilon,
    ledger: LedgerPath,
    out: Out,
    delta: Annotated[float, typer.Option(help="Well under 1/rows. 0 takes more noise.")] = 0,
    bandwidth: Bandwidth = None,
    frequencies: Frequencies = 2048,
    key: Key = None,
    **format: Any,
) -> None:
    """Release a kernel density, with differential privacy."""
    from fedmeta.release.models.densities import plan_density

    kernel = _kernel(epsilon, delta, bandwidth, frequencies)
    table = table_options.read(path, **format)
    cells = Cells.of(table, "--column", subjects)
    publish(plan_density(cells.X, bounds_X=cells.bounds, **kernel), cells, ledger, out, key)


@app.command()
@table_options.reads_table
def gp(
    path: TablePath,
    target: Target,
    features: Features,
    epsilon: Epsilon,
    delta: Delta,
    ledger: LedgerPath,
    out: Out,
    method: Annotated[
        str, typer.Option(metavar="NAME", help="Or mean, or mean-labels-only for public inputs.")
    ] = "huber",
    alpha: Annotated[
        float | None, typer.Option(help="More is smoother. Default: from rows and epsilon.")
    ] = None,
    bandwidth: Bandwidth = None,
    frequencies: Frequencies = 256,
    key: Key = None,
    **format: Any,
) -> None:
    """Release a Gaussian process, with differential privacy."""
    from fedmeta.release.models.kernels import plan_gaussian_process

    name, bounds = bounded("--target", target)
    kernel = _kernel(epsilon, delta, bandwidth, frequencies)
    kernel.update(method=method, alpha=alpha)
    table = table_options.read(path, **format)
    cells = Cells.of(table, "--feature", features, name)
    plan = plan_gaussian_process(cells.X, cells.y, bounds_X=cells.bounds, bounds_y=bounds, **kernel)
    publish(plan, cells, ledger, out, key)


@app.command()
@table_options.reads_table
def svm(
    path: TablePath,
    target: Annotated[str, typer.Option(metavar="NAME", help="A column of yes and no.")],
    features: Features,
    epsilon: Epsilon,
    delta: Delta,
    ledger: LedgerPath,
    out: Out,
    positive: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The target's value that means yes.")
    ] = None,
    c: Annotated[
        float | None, typer.Option("--c", help="Less is smoother. Default: from rows and epsilon.")
    ] = None,
    bandwidth: Bandwidth = None,
    frequencies: Frequencies = 256,
    key: Key = None,
    **format: Any,
) -> None:
    """Release a kernel SVM, with differential privacy. It predicts 1 for yes and 0 for no."""
    from fedmeta.release.models.kernels import plan_svm

    kernel = _kernel(epsilon, delta, bandwidth, frequencies)
    table = table_options.read(path, **format)
    cells = Cells.of(table, "--feature", features, target, lambda each: each.decisions(positive))
    plan = plan_svm(cells.X, 2 * cells.y - 1, classes=[0, 1], bounds_X=cells.bounds, C=c, **kernel)
    # A key must tell the two ways round apart.
    named = cells if positive is None else replace(cells, target=f"{cells.target} = {positive}")
    publish(plan, named, ledger, out, key)


@app.command()
@table_options.reads_table
def predict(
    saved: Annotated[Path, typer.Argument(metavar="MODEL", help="A release's model.json.")],
    path: TablePath,
    **format: Any,
) -> None:
    """Print a released model's answer for each row. It is free. A missing cell gives ?."""
    import numpy as np

    from fedmeta.release import load
    from fedmeta.tables.export import as_csv

    model = load(saved)
    table = table_options.read(path, **format)
    names = model.columns or table.names
    if len(names) != len(model.bounds_X[0]):
        raise FedmetaError(
            f"{printable(saved)} names no columns, so the table must have just its "
            f"{len(model.bounds_X[0])}, in order."
        )
    X = np.column_stack([table.column(name).numbers() for name in names])
    values = model.values(np.nan_to_num(X)).tolist()
    if model.classes:
        labels = ([printable(each) if isinstance(each, str) else each] for each in model.classes)
        _, *cells = as_csv(["class"], labels).decode().splitlines()
        answers = [cells[each > 0] for each in values]
    else:
        answers = [f"{each:.10g}" for each in values]
    for row in np.flatnonzero(np.isnan(X).any(axis=1)):
        answers[row] = "?"
    typer.echo("\n".join(["prediction", *answers]))
