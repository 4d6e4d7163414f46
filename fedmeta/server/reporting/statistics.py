"""The noisy statistics over clients. A client is one row, and the number of clients is public."""

import math
from collections.abc import Sequence
from fractions import Fraction

from fedmeta.files import Json
from fedmeta.privacy import queries
from fedmeta.server.reporting import models
from fedmeta.server.reporting.clients import ClientRow
from fedmeta.server.settings import ReportingConfig

# Leaving a client out would make the number of rows depend on it, so it gets a public value.
UNSHARED_ACCURACY = 0.5
UNSEEN_NORM = 0.0


def price_of(settings: ReportingConfig) -> tuple[float, float]:
    """Return the epsilon and delta of all the statistics and models together."""
    return settings.epsilon, settings.delta if settings.mechanism == "gaussian" else 0.0


def draw_statistics(
    settings: ReportingConfig, rows: Sequence[ClientRow], rounds: int, *, sees_updates: bool
) -> Json:
    """Draw the noise. Only a ledger's `spend` may call this."""
    epsilon, delta = price_of(settings)
    parts = 3 + sees_updates + models.COUNT * settings.models
    # The regression spends no delta.
    price = {"epsilon": _part(epsilon, parts), "delta": _part(delta, parts - settings.models)}
    terms: Json = price | {"mechanism": settings.mechanism}

    def filled(values: list[float | None], default: float) -> list[float]:
        return [default if value is None else value for value in values]

    accuracy = [row.accuracy for row in rows]
    asked = {
        "participation": queries.mean([row.sent / rounds for row in rows], bounds=(0, 1), **terms),
        "mean_accuracy": queries.mean(filled(accuracy, UNSHARED_ACCURACY), bounds=(0, 1), **terms),
        "accuracy_histogram": queries.histogram(
            filled(accuracy, math.nan), edges=settings.accuracy_edges, rest=True, **terms
        ),
    }
    if sees_updates:
        norms = filled([row.norm for row in rows], UNSEEN_NORM)
        asked["mean_update_norm"] = queries.mean(norms, bounds=(0, settings.norm_bound), **terms)
    answers = {name: query.answer() for name, query in asked.items()}
    release = {"epsilon": epsilon, "delta": delta, "clients": len(rows), "answers": answers}
    if settings.models:
        release["models"] = models.draw_models(rows, settings.size_bound, **price)
    return release


def _part(whole: float, parts: int) -> float:
    """Divide, rounding down."""
    part = whole / parts
    return part if Fraction(part) * parts <= Fraction(whole) else math.nextafter(part, 0)
