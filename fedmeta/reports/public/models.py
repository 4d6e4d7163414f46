"""What the public page says about the private models. It is given only what was released."""

import math

from matplotlib.figure import Figure

from fedmeta.core.files import Json
from fedmeta.pages.style import WIDTH, stamped_png, tidy
from fedmeta.privacy import Gaussian, Laplace
from fedmeta.release.models.figures import draw_curve
from fedmeta.release.models.model import ReleasedModel

WIDEST_MARGIN = 0.25  # of a figure's whole range; beyond it the figure says next to nothing
TITLES = {
    "accuracy_density": "Density of local accuracy",
    "accuracy_by_size": "Local accuracy against data size",
}
_MEANINGS = {
    "accuracy_density": (
        "A Gaussian kernel density over the clients that share their accuracy. A part of its area "
        "lies past 0 and 1."
    ),
    "accuracy_by_size": (
        "A least-squares line through the clients that share their accuracy. It has no margin, "
        "since its noise depends on how their sizes are spread, which is private."
    ),
}


def described(documents: Json) -> Json:
    """Return `models` of `statistics.json`."""
    entries = {}
    for name, document in documents.items():
        model = ReleasedModel.from_document(document)
        entry: Json = {"meaning": _MEANINGS[name]}
        if model.bounds_y:
            slopes, intercept = model.line()
            entry |= {"slope": float(slopes[0]), "intercept": intercept}
            entry["clients_needed"], is_too_wide = _needed_for_line(model), False
            document = document | {"margin": None}  # format 1 stored a best case as the margin
        else:
            # A density is at its highest if all clients are alike.
            widest = WIDEST_MARGIN / math.sqrt(math.tau) / model.settings["bandwidth"][0]
            entry["clients_needed"] = math.ceil(_density_noise(model) / widest)
            is_too_wide = (model.margin or 0) > widest
        entry["too_noisy"] = is_too_wide or model.rows < entry["clients_needed"]
        # The page's own guarantee replaces the model's, which lacks its condition.
        entries[name] = entry | {"model": {k: v for k, v in document.items() if k != "guarantee"}}
    return entries


def _density_noise(model: ReleasedModel) -> float:
    """Return the 95% margin of the noise on the sum of the clients' kernels."""
    terms = {"epsilon": model.epsilon, "sensitivity": model.settings["sensitivity"] * model.rows}
    return (Gaussian(delta=model.delta, **terms) if model.delta else Laplace(**terms)).margin()


def _needed_for_line(model: ReleasedModel) -> int:
    """Return the clients needed in the best case, which has sizes spread evenly up to the bound.

    XᵀX is then diag(n/3, n), and the noise on Xᵀy alone gives the line's ends a deviation of
    √5·scale/n. The noise on XᵀX makes that about √8 for a line near the top of the range.
    Accuracy's range is half as wide as the fit's.
    """
    scale: float = model.settings["sensitivity"] / model.epsilon
    return math.ceil(2.12 * math.sqrt(8) * scale / 2 / WIDEST_MARGIN)


def warnings(clients: int, entries: Json) -> list[str]:
    return [
        f"Too few clients ({clients:,}) for the {TITLES[name].lower()} to mean anything. At this ε "
        f"it takes at least {entry['clients_needed']:,}."
        for name, entry in entries.items()
        if entry["too_noisy"]
    ]


def figure(entries: Json) -> bytes:
    drawing = Figure(figsize=(WIDTH, 3.4), layout="constrained")
    for axes, (name, entry) in zip(drawing.subplots(1, len(entries)), entries.items(), strict=True):
        model = ReleasedModel.from_document(entry["model"])
        draw_curve(axes, model)
        axes.set_ylabel(model.target or "density")
        tidy(axes, TITLES[name] + (": mostly noise" if entry["too_noisy"] else ""))
    epsilon, delta = (
        sum(e["model"][key] for e in entries.values()) for key in ("epsilon", "delta")
    )
    price = f"ε = {epsilon:.3g}, δ = {delta:.3g} for each client"
    return stamped_png(drawing, f"Differentially private given the global model: {price}")
