"""Writing the `public` folder from a run's stored release. Nothing here draws noise."""

import json
import math
from itertools import pairwise

from matplotlib.figure import Figure

from fedmeta.config.schema import Config
from fedmeta.core.files import Json, numbered, write_atomically
from fedmeta.federation.server.reporting import ClientRow
from fedmeta.pages.html import render
from fedmeta.pages.style import BLUE, DRAWING, WIDTH, stamped_png, tidy
from fedmeta.reports import guarantees
from fedmeta.reports.public import models as public_models
from fedmeta.reports.public.decisions import write_decisions
from fedmeta.reports.public.models import WIDEST_MARGIN
from fedmeta.storage.folder import RunFolder

FORMAT = 2

_TITLES = {
    "participation": "Participation",
    "mean_accuracy": "Mean local accuracy",
    "accuracy_histogram": "Histogram of local accuracy",
    "mean_update_norm": "Mean update norm",
}
_MEANINGS = {
    "participation": "The share of the rounds in which a client sent an update, admitted or not.",
    "mean_accuracy": (
        "The final model's accuracy after fine-tuning, on a client's own held-out images."
    ),
    "accuracy_histogram": "Clients in each bin. The last count is of those that share none.",
    "mean_update_norm": (
        "The mean L2 norm of a client's updates before screening and clipping, cut off at the "
        "upper bound."
    ),
}
# What a client with no value counted as, in the answers of format 1 that runs have stored.
_FILLS = {"mean_accuracy": 0.5, "mean_update_norm": 0}
_OVERSTATED = "This run gave some images to several clients, so its ε does not hold for them."


def write_public(folder: RunFolder, config: Config) -> list[str]:
    """Return warnings for the operator. They depend on raw values, so no DP page has them."""
    if (record := folder.reporting()) is None:
        return []
    document = _document(record["statistics"], record["training"], record["budget"])
    if config.overstates_privacy:
        document["warnings"].insert(0, _OVERSTATED)
    rows, decisions = [ClientRow(**row) for row in record["clients"]], folder.decisions
    if (earlier := folder.public / decisions.name).exists():  # formats up to 4 kept it there
        earlier.rename(next(each for each in numbered(decisions) if not each.exists()))
    with DRAWING:
        warnings = write_decisions(config, rows, decisions, folder.audit)
        histogram = _histogram(document)
        curves = public_models.figure(document["models"]) if document["models"] else None
    page = render(
        "reports/public/page.html.j2",
        document=document,
        titles=_TITLES | public_models.TITLES,
        curves=curves,
        histogram=histogram,
        bins=_bins(document["statistics"]["accuracy_histogram"]),
    )
    text = json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False)
    write_atomically(folder.public / "statistics.json", f"{text}\n")
    write_atomically(folder.public / "index.html", page)
    return [f"The report in {decisions}: {warning}" for warning in warnings]


def _document(statistics: Json, training: Json | None, budget: Json) -> Json:
    """It is given no raw value and no config, so it can print none."""
    answers = {
        name: {"meaning": _meaning(name, answer), **answer, "too_noisy": _noisiness(answer) > 1}
        for name, answer in statistics["answers"].items()
    }
    clients, models = statistics["clients"], public_models.described(statistics.get("models", {}))
    return {
        "format": FORMAT,
        "guarantee": guarantees.of_statistics(statistics, training),
        "warnings": [*_warnings(clients, answers), *public_models.warnings(clients, models)],
        **{key: statistics[key] for key in ("epsilon", "delta", "clients")},
        "training": training and {"guarantee": guarantees.of_training(training), **training},
        "total": guarantees.total(statistics, training),
        "ledger": budget,
        "statistics": answers,
        "models": models,
    }


def _meaning(name: str, answer: Json) -> str:
    if name not in _FILLS:
        return _MEANINGS[name]
    lacking = "is left out" if "present" in answer else f"counts as {_FILLS[name]:g}"
    return f"{_MEANINGS[name]} A client that has none {lacking}."


def _noisiness(answer: Json) -> float:
    """Compare the noise with what is tolerable. Both are public, so the verdict is too."""
    low, high = answer.get("bounds", (0, answer["rows"]))
    return float(answer["margin"] / (WIDEST_MARGIN * (high - low)))


def _warnings(clients: int, answers: Json) -> list[str]:
    warnings = []
    if noisy := [_TITLES[name].lower() for name, each in answers.items() if each["too_noisy"]]:
        # The histogram needs the most clients, as long as they share their values.
        needed = math.ceil(clients * _noisiness(answers["accuracy_histogram"]))
        advice = f" At this ε it takes about {needed:,}." if needed > clients else ""
        which = "any of these figures" if len(noisy) == len(answers) else ", ".join(noisy)
        warnings.append(
            f"Too few clients ({clients:,}) give values for {which} to mean anything: the noise "
            f"can exceed {WIDEST_MARGIN:.0%} of the possible range.{advice}"
        )
    histogram = answers["accuracy_histogram"]
    if (unshared := histogram["value"][-1]) > 2 * histogram["margin"]:
        warnings.append(f"About {unshared:,.0f} clients shared no accuracy.")
    return warnings


def _bins(histogram: Json) -> list[str]:
    ranges = pairwise(histogram["edges"])
    return [*(f"{100 * low:g} to {100 * high:g}%" for low, high in ranges), "not shared"]


def _histogram(document: Json) -> bytes:
    answer, clients = document["statistics"]["accuracy_histogram"], document["clients"]
    counts, margin, bins = answer["value"], answer["margin"], _bins(answer)
    below, above = [min(margin, c) for c in counts], [min(margin, clients - c) for c in counts]
    figure = Figure(figsize=(WIDTH, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(bins)), counts, yerr=[below, above], color=BLUE, capsize=3)
    axes.set_xticks(range(len(bins)), bins, rotation=90 if len(bins) > 10 else 0)
    tidy(axes, "Clients by local accuracy, with the noise's 95% margin")
    stamp = (
        f"Differentially private given the global model: ε = {answer['epsilon']:.3g}, "
        f"δ = {answer['delta']:.3g} for each client"
    )
    return stamped_png(figure, stamp)
