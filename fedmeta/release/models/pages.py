"""A released model's two pages: one for publication, and an audit of its fit to the raw rows."""

import numpy as np

from fedmeta.privacy.values import Floats
from fedmeta.release.models import figures
from fedmeta.release.models.model import DENSITIES, LINEAR, ReleasedModel
from fedmeta.release.page import Listing, Page, Plot, shown

_MOST_EPSILON = 10
_WIDEST_MARGIN = 0.25  # of the output's range; beyond it the model says next to nothing
_TITLES = {
    "linear": "Linear regression",
    "ridge": "Ridge regression",
    "lasso": "LASSO regression",
    "elastic-net": "Elastic-net regression",
    "histogram": "Histogram",
    "density": "Kernel density",
    "gaussian-process": "Gaussian-process regression",
    "svm": "Kernel SVM",
}


def title(model: ReleasedModel) -> str:
    return f"{_TITLES[model.kind]} of {model.target or ', '.join(model.columns or [])}"


def objections(model: ReleasedModel) -> list[str]:
    """Return why the guarantee is too weak for the model to be marked "To publish", if it is."""
    found = []
    if model.epsilon > _MOST_EPSILON:
        found.append(
            f"With ε above {_MOST_EPSILON}, the guarantee does not stop an attacker from telling "
            f"whether a row was used. Give --epsilon {_MOST_EPSILON} or less."
        )
    if model.delta * model.rows >= 1:
        found.append(
            "δ is not below one over the number of rows, so it allows rows to leak whole. "
            f"Give a --delta well under {1 / model.rows:.1g}."
        )
    return found


def warnings(model: ReleasedModel) -> list[str]:
    """Return warnings that follow from the released model alone, and so may be published."""
    found = objections(model)
    if _mostly_noise(model):
        found.append(
            "Too few rows with values for this ε: the noise, or the damping that holds it down, "
            "decides much of this model."
        )
    if not model.hardened:
        found.append("This method's noise is not hardened against floating-point attacks.")
    if model.kind == "density" and model.settings["features"] == "random":
        found.append(
            "The kernel is made of random features, which give a rough density. Fewer columns or "
            "a wider bandwidth give a sharp one."
        )
    return found


def _mostly_noise(model: ReleasedModel) -> bool:
    if model.kind in LINEAR:  # a column that is spread evenly between its bounds weighs n/3
        return bool(model.settings["damping"] > model.rows / 3)
    if model.kind == "histogram":
        span = max(model.weights) * len(model.weights) / model.box.width[0]
    elif model.kind == "density":
        span = np.prod(1 / np.sqrt(2 * np.pi) / np.array(model.settings["bandwidth"])) / 4
    else:
        span = 2 if model.classes else model.target_box.width[0]
        ridge = model.settings["alpha"] if "alpha" in model.settings else 1 / model.settings["C"]
        if ridge > model.rows / 3:
            return True
    return bool((model.margin or 0) > _WIDEST_MARGIN * span)


def public_page(model: ReleasedModel) -> bytes:
    """Return the page for publication. It is made from the model alone, so it shows no row."""
    found = figures.most_found(np.array([0.05]), model.epsilon, model.delta)[0]
    subject = "a row's label" if model.protects == "labels" else "whether a given row was used"
    risk = (
        f"An attacker who knows every other row tests {subject}. With 5% false positives, it "
        f"finds {found:.1%} of the true ones at most. This follows from ε and δ alone."
    )
    settings = [["rows", model.rows]]
    settings += [[k.replace("_", " "), v] for k, v in model.settings.items() if k != "bandwidth"]
    parts: list[Listing | Plot] = [
        Plot("The model and its noise", figures.model_figure(model), _caption(model)),
        Plot("Risk", figures.risk_figure(model), risk),
        _columns(model),
        Listing("Settings", [], settings),
    ]
    notes = [
        "Neighbouring tables differ by replacing one row, and the number of rows is public. A "
        "person with several rows is protected less. Values are clipped to the bounds. The model "
        "describes the rows that have no missing cell.",
        "model.json holds the model. Use it with: fedmeta release predict model.json TABLE",
    ]
    return Page(title(model), model.guarantee, parts, warnings=warnings(model), notes=notes).html()


def _caption(model: ReleasedModel) -> str:
    count = len(model.bounds_X[0])
    if model.kind in LINEAR:
        some = f" The first {figures.MOST_BARS} are shown." if count > figures.MOST_BARS else ""
        return f"Each has noise, which is largest where a column fills little of its bounds.{some}"
    caption = f"At any one point, the noise is within ±{shown(model.margin)} with 95% confidence."
    if count > (2 if model.kind == "density" else 1):
        caption += " Each panel holds the other columns at the middle of their bounds."
    if count > figures.MOST_PANELS:
        caption += f" The first {figures.MOST_PANELS} columns are shown."
    return caption


def _columns(model: ReleasedModel) -> Listing:
    header, note = ["Column", "Lower bound", "Upper bound"], ""
    parts = [model.columns or [], *model.bounds_X]
    if "bandwidth" in model.settings:
        header, parts = [*header, "Bandwidth"], [*parts, model.settings["bandwidth"]]
    if model.bounds_y:
        note = "The target's bounds are {:g} and {:g}.".format(*np.ravel(model.bounds_y))
    if model.kind in LINEAR:
        slopes, intercept = model.line()
        header, parts = [*header, "Coefficient"], [*parts, slopes.tolist()]
        note += f" The intercept is {intercept:.6g}."
    return Listing("Columns", header, list(zip(*parts, strict=True)), note)


def clipped_cells(model: ReleasedModel, X: Floats, y: Floats | None) -> list[int]:
    """Count each column's values that lie outside its bounds. The counts are private."""
    cells = X if y is None else np.column_stack([X, y])
    limits = np.hstack([model.bounds_X, model.bounds_y or [[0], [1]]])[:, : cells.shape[1]]
    return list(((cells < limits[0]) | (cells > limits[1])).sum(axis=0))


def audit_page(model: ReleasedModel, exact: ReleasedModel, X: Floats, y: Floats | None) -> bytes:
    """Return the private audit. A missing cell is NaN, and an SVM's classes are 0 and 1."""
    cells = X if y is None else np.column_stack([X, y])
    complete = ~np.isnan(cells).any(axis=1)
    names = [*(model.columns or []), model.target][: cells.shape[1]]
    counts = list(zip(names, clipped_cells(model, X, y), np.isnan(cells).sum(axis=0), strict=True))
    note = f"{complete.sum():,} of {len(cells):,} rows are complete."
    parts: list[Listing | Plot] = [Listing("Cells", ["Column", "Clipped", "Missing"], counts, note)]
    if complete.any():
        kept = X[complete]
        parts[:0] = [
            _utility(model, exact, kept, None if y is None else y[complete]),
            Plot("What privacy changed", figures.audit_figure(model, exact, kept)),
        ]
    banner = (
        "Settings that you choose by this page depend on the data, and no ε covers that choice."
    )
    return Page(title(model), banner, parts, private=True, warnings=warnings(model)).html()


def _utility(model: ReleasedModel, exact: ReleasedModel, X: Floats, y: Floats | None) -> Listing:
    released, true = model.predict(X), exact.predict(X)
    rows: list[tuple[str, object]]
    if model.kind in DENSITIES or y is None:
        measure = "Mean over the rows"
        rows = [
            ("Density without privacy", true.mean()),
            ("Absolute error of the released density", np.abs(released - true).mean()),
        ]
    else:
        measure = "Accuracy" if model.classes else "RMSE"
        constant = round(y.mean()) if model.classes else y.mean()
        guesses = {"Released": released, "Without privacy": true, "The best constant": constant}
        rows = [
            (name, np.mean(each == y) if model.classes else np.sqrt(np.mean(np.square(each - y))))
            for name, each in guesses.items()
        ]
    note = "On the rows that were fitted. The fit without privacy has the same settings."
    return Listing("Utility", ["", measure], rows, note)
