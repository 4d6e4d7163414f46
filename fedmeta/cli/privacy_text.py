"""What `fedmeta privacy` prints."""

import math
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from fedmeta.core.errors import printable

if TYPE_CHECKING:
    from fedmeta.privacy import Balance, Entry

_BAR = 30


def _price(epsilon: float, delta: float) -> str:
    return f"epsilon {epsilon:.15g}" + (f", delta {delta:.15g}" if delta else "")


def balance(budget: "Balance") -> str:
    # In full, since a rounded remainder might be more than can be spent.
    left = f"Budget left: epsilon {budget.remaining_epsilon} of {budget.total_epsilon}"
    if budget.total_delta:
        left += f", delta {budget.remaining_delta} of {budget.total_delta}"
    return left


def entry(charge: "Entry") -> str:
    key = f" (key {printable(charge.key)})" if charge.key else ""
    price = _price(charge.epsilon, charge.delta)
    return f"{printable(charge.time)}  {price}  {printable(charge.purpose)}{key}"


def _rounded(value: float, error: float | None) -> str:
    """Format a noisy value, to the second significant digit of its expected error."""
    if isinstance(value, int):
        return f"{value:,}"
    places = 1 - math.floor(math.log10(error)) if error else 99
    return f"{value:,.{max(places, 0)}f}" if places < 12 and abs(value) < 1e15 else f"{value:,.10g}"


def _bars(found: dict[str, Any]) -> list[str]:
    if "edges" in found:
        edges = [f"{each:.15g}" for each in found["edges"]]
        names = [f"{low} to under {high}" for low, high in pairwise(edges)]
        names[0], names[-1] = f"under {edges[1]}", f"{edges[-2]} and over"
        names = names if len(names) > 1 else ["any number"]
        names.append("(missing)")
    else:
        names = [*(printable(each, 60) for each in found["categories"]), "(other or missing)"]
    counts = [_rounded(each, found["expected_error"]) for each in found["value"]]
    left, right, top = max(map(len, names)), max(map(len, counts)), max(*found["value"], 1)
    return [
        f"  {name:<{left}}  {count:>{right}}  {'#' * round(_BAR * value / top)}".rstrip()
        for name, count, value in zip(names, counts, found["value"], strict=True)
    ]


def _risk(risk: dict[str, float]) -> str:
    return (
        f"epsilon {risk['epsilon']:.4g} has published gamma {risk['gamma']:.4f}, exact probability "
        f"{risk['exact_probability']:.4f}, delta {risk['delta']:.4g}"
    )


def _noise(found: dict[str, Any]) -> list[str]:
    if (margin := found["margin"]) is None:
        return ["  Noise: depends on the data, so its size is not shown"]
    each = " on each count" if found["query"] == "histogram" else ""
    usual, most = (f"{float(f'{size:.3g}'):,.10g}" for size in (found["expected_error"], margin))
    lines = [f"  Noise{each}: {usual} on average, and at most {most} with 95% confidence"]
    if caveat := beyond_the_margin(found):
        lines.append(f"  Not in that: {caveat}")
    lower, upper = found.get("bounds", (0, found["rows"]))
    if 2 * margin >= upper - lower:
        lines.append("  Warning: the noise spans every possible answer, so this one says little")
    return lines


def beyond_the_margin(found: dict[str, Any]) -> str | None:
    """Say what else moves a mean. It depends on no cell, so it is said even if no cell does."""
    if found["query"] != "mean":
        return None
    if "present" in found:
        return "a value outside the bounds counts as the nearer bound"
    (lower, upper), fill = found["bounds"], float(found["missing"].removeprefix("count as "))
    return (
        f"each 1% of cells that are missing moves the mean towards {fill:.15g}, by up to "
        f"{max(fill - lower, upper - fill) / 100:.3g}; clipping moves it too"
    )


def answer(found: dict[str, Any], repeated: bool) -> str:
    question = printable(found["question"])
    heading = f"{question[:1].upper()}{question[1:]}:"
    if found["query"] == "histogram":
        lines = [heading, *_bars(found), ""]
    else:
        lines = [f"{heading} {_rounded(found['value'], found['expected_error'])}"]
    hardened = "" if found["hardened"] else " (not hardened against floating-point attacks)"
    clipped = " clipped to [{:.15g}, {:.15g}]".format(*found["bounds"]) if "bounds" in found else ""
    lines += [
        *_noise(found),
        f"  Privacy: {_price(found['epsilon'], found['delta'])} for each row, by the "
        f"{found['mechanism']} mechanism{hardened}",
        f"  Rows: {found['rows']:,}{clipped}; missing cells, if any, {found['missing']}",
    ]
    if "present" in found:
        lines.append(f"  Rows with a value: about {found['present']:,.0f}, by a noisy count")
    if "at_risk" in found:
        lines.append(f"  At risk: {_risk(found['at_risk'])}")
    if repeated:
        lines.append("  This is the stored answer. Nothing was spent.")
    return "\n".join(lines)


def _levels(interval: tuple[float, float] | None) -> str:
    return "none" if interval is None else "epsilon {:.4g} to {:.4g}".format(*interval)


def pricing(report: dict[str, Any]) -> str:
    lines = [
        f"With Laplace noise for epsilon {report['epsilon0']:.15g},",
        f"  {_risk(report['at_risk'])}",
    ]
    if price := report.get("cheapest"):
        rows: list[tuple[Any, ...]] = [
            ("Plain DP", report["epsilon0"], 1, price["plain_cost"]),
            ("Cheapest by the published gamma", price["epsilon"], price["gamma"], price["cost"]),
            (
                "Cheapest by the exact probability",
                *(price[f"exact_{name}"] for name in ("epsilon", "probability", "cost")),
            ),
        ]
        lines += ["", f"{'':<34}{'epsilon':>10}{'confidence':>12}{'cost':>16}"]
        lines += ["{:<34}{:>10.4g}{:>12.4f}{:>16,.2f}".format(*row) for row in rows]
    if levels := report.get("affordable"):
        lines += [
            "",
            f"Within the budget by the published gamma: {_levels(levels['published'])}",
            f"Within the budget by the exact probability: {_levels(levels['exact'])}",
        ]
    lines += [
        "",
        "The published gamma is not the probability that the stronger level holds.",
        f"A ledger is always charged epsilon {report['epsilon0']:.15g}.",
    ]
    return "\n".join(lines)
