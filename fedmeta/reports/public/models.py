"""What the public page says about the private models. It is given only what was released."""

import math

from matplotlib.figure import Figure

from fedmeta.files import Json
from fedmeta.pages.style import WIDTH, stamped_png, tidy
from fedmeta.release.models.figures import draw_curve
from fedmeta.release.models.model import ReleasedModel

WIDEST_MARGIN = 0.25  # of a figure's whole range; beyond it the figure says next to nothing
TITLES = {
    "accuracy_density": "Density of local accuracy",
    "accuracy_by_size": "Local accuracy against data size",
}
_MEANINGS = {
    "accuracy_density": (
        "A Gaussian kernel density. A client that shares no accuracy adds nothing, so the area is "
        "the share of those that do, less what the kernel spreads past 0 and 1."
    ),
    "accuracy_by_size": (
        "A least-squares line through the clients that share their accuracy. Its margin holds if "
        "all do, and their sizes are spread evenly up to the bound. Otherwise the noise is larger."
    ),
}


def described(documents: Json) -> Json:
    """Return `models` of `statistics.json`."""
    entries = {}
    for name, document in documents.items():
        model = ReleasedModel.from_document(document)
        entry: Json = {"meaning": _MEANINGS[name], "clients_needed": _clients_needed(model)}
        entry["too_noisy"] = model.rows < entry["clients_needed"]
        if model.bounds_y:
            slopes, intercept = model.line()
            entry |= {"slope": float(slopes[0]), "intercept": intercept}
        # The page's own guarantee replaces the model's, which lacks its condition.
        entries[name] = entry | {"model": {k: v for k, v in document.items() if k != "guarantee"}}
    return entries


def _clients_needed(model: ReleasedModel) -> int:
    # A density is at its highest if all clients are alike.
    span = 1 if model.bounds_y else 1 / math.sqrt(math.tau) / model.settings["bandwidth"][0]
    return math.ceil(model.rows * (model.margin or 0) / (WIDEST_MARGIN * span))


def warnings(clients: int, entries: Json) -> list[str]:
    return [
        f"Too few clients ({clients:,}) for the {TITLES[name].lower()} to mean anything. At this ε "
        f"it takes about {entry['clients_needed']:,}."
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
