"""`fedmeta release`: private models."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmeta.cli import privacy_text, table_options
from fedmeta.cli.privacy_queries import LedgerPath, numbers
from fedmeta.cli.table_options import TablePath
from fedmeta.core.errors import FedmetaError, printable

if TYPE_CHECKING:
    from fedmeta.privacy.values import Floats
    from fedmeta.release.models.plan import Plan
    from fedmeta.tables import Table

app = typer.Typer(rich_markup_mode=None)

_BOUNDED = "NAME=LOW,HIGH"
_PUBLIC = "Choose the bounds without looking at the data."

Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="A new or empty folder.")]
Epsilon = Annotated[float, typer.Option(help="What this model spends. Less is more private.")]
Delta = Annotated[float, typer.Option(help="Well under 1/rows. It is spent too.")]
Key = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Name the model. Writing it again by this name is free."),
]
Features = Annotated[
    list[str], typer.Option("--feature", metavar=_BOUNDED, help=f"An input. Repeat it. {_PUBLIC}")
]
Target = Annotated[str, typer.Option(metavar=_BOUNDED, help="The column to predict.")]
Subjects = Annotated[
    list[str], typer.Option("--column", metavar=_BOUNDED, help=f"What to describe. {_PUBLIC}")
]
Bandwidth = Annotated[
    str | None,
    typer.Option(metavar="H[,H...]", help="In each column's units. Default: from the bounds."),
]
Frequencies = Annotated[int, typer.Option(help="The most waves that the kernel is made of.")]


def bounded(flag: str, option: str) -> tuple[str, tuple[float, float]]:
    from fedmeta.privacy import checks

    name, _, text = option.rpartition("=")
    try:
        if name.strip():
            return name.strip(), checks.bounds([float(each) for each in text.split(",")])
    except ValueError:
        pass
    raise FedmetaError(
        f"Cannot use {flag} '{printable(option)}'. Give a column, a lower and a higher bound, "
        "such as age=18,90.5. Bounds are never taken from the data."
    )


class Cells:
    """The inputs `X` and the target `y` that a model is fitted to, with NaN for a missing cell."""

    def __init__(
        self,
        table: "Table",
        flag: str,
        options: Sequence[str],
        target: str | None = None,
        read: Callable[[Any], "Floats"] = lambda column: column.numbers(),
    ) -> None:
        import numpy as np

        names, bounds = zip(*(bounded(flag, each) for each in options), strict=True)
        inputs = [table.column(name) for name in names]
        outputs = [] if target is None else [table.column(target)]
        if len({*inputs, *outputs}) < len(inputs) + len(outputs):
            raise FedmetaError("A column is named twice. Name each once, as an input or a target.")
        for column in (*inputs, *outputs):
            if column.missing.all():
                raise FedmetaError(
                    f"Column '{printable(column.name)}' has no values. Name another."
                )
        self.names, self.bounds = [column.name for column in inputs], np.transpose(bounds)
        self.X = np.column_stack([column.numbers() for column in inputs])
        self.target = outputs[0].name if outputs else None
        self.y: Any = read(outputs[0]) if outputs else None


def publish(plan: "Plan", cells: Cells, ledger_path: Path, out: Path, key: str | None) -> None:
    """Claim the folder, spend the budget, and only then write. Standard output is public."""
    from fedmeta.privacy import Ledger
    from fedmeta.release.models import pages
    from fedmeta.release.output import AUDIT_PAGE, PAGE, claim

    ledger, plan = Ledger(ledger_path), plan.named(cells.names, cells.target)
    repeated = bool(key and ledger.find(key))
    if not repeated:
        ledger.require(epsilon=plan.blank.epsilon, delta=plan.blank.delta)
    with claim(out) as output:
        exact = plan.unprotected()  # the slow part, before the ledger is locked
        model = plan.charge(ledger, key)
        withheld = bool(pages.objections(model))
        saved = output.publish("model.json", model.text(), withheld=withheld)
        page = output.publish(PAGE, pages.public_page(model), withheld=withheld)
        audit = output.keep_private(AUDIT_PAGE, pages.audit_page(model, exact, cells.X, cells.y))
    if any(pages.clipped_cells(model, cells.X, cells.y)):
        typer.echo(
            "Warning, not to publish: some values lie outside the bounds, and the model describes "
            "them as clipped. The audit counts them.",
            err=True,
        )
    lines = [
        model.guarantee,
        *(["This is the stored model. Nothing was spent."] if repeated else []),
        *(f"Warning: {each}" for each in pages.warnings(model)),
    ]
    lines = [line.replace("ε", "epsilon").replace("δ", "delta") for line in lines]
    verdict = "Withheld, as too weakly protected" if withheld else "To publish"
    lines += [f"{verdict}: {printable(saved)} and {printable(page)}"]
    lines += [f"Not to publish: {printable(audit)}"]
    heading = f"{printable(pages.title(model))}, from {model.rows:,} rows"
    typer.echo("\n  ".join([heading, *lines]) + f"\n{privacy_text.balance(ledger.balance())}")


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
    cells = Cells(table, "--feature", features, name)
    plan = plan_regression(
        cells.X,
        cells.y,
        kind=model,
        epsilon=epsilon,
        bounds_X=cells.bounds,
        bounds_y=bounds,
        method=method,
        penalty=penalty,
        l1_ratio=l1_ratio,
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
    cells = Cells(table, "--column", subjects)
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
    cells = Cells(table, "--column", subjects)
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
    cells = Cells(table, "--feature", features, name)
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
    cells = Cells(table, "--feature", features, target, lambda each: each.decisions(positive))
    plan = plan_svm(cells.X, 2 * cells.y - 1, classes=[0, 1], bounds_X=cells.bounds, C=c, **kernel)
    if positive is not None:  # a key must tell the two ways round apart
        cells.target = f"{cells.target} = {positive}"
    publish(plan, cells, ledger, out, key)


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
