"""The report on a synthetic table."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedmeta.core.errors import printable
from fedmeta.pages.style import BLUE, GREY, drawing, panels, tidy
from fedmeta.release.page import Listing, Plot
from fedmeta.release.synthetic.notice import NOTICE
from fedmeta.release.synthetic.report import Report, png
from fedmeta.release.synthetic.risk import copied_rows, match_risk
from fedmeta.release.synthetic.synthesis import SyntheticTable
from fedmeta.release.synthetic.usefulness import Utility, utility
from fedmeta.release.synthetic.variables import Columns
from fedmeta.tables.errors import listed

_PANELS = 6


def audit(
    table: Columns,
    made: SyntheticTable,
    keys: Sequence[str],
    tolerance: Mapping[str, float],
    *,
    replaced: int,
    framed: bool,
) -> Report:
    """Measure utility and risk.

    Args:
        replaced: How many of the real rows were replaced.
        framed: Whether the identifying values come from a frame.
    """
    names = [*made.identifying, *made.sensitive]
    useful = utility(table, made)
    copied, own = (copied_rows(table, copies, names) for copies in (made.copies, [table]))
    scores: dict[str, object] = {"utility": useful, "copied_rows": copied}
    risks: list[tuple[str, float | None, float | None]] = [
        ("Rows equal to a real row", copied.any_row, own.any_row),
        ("Rows equal to a unique real row", copied.unique_row, own.unique_row),
    ]
    note = "Fully synthetic rows belong to nobody, so there are no match rates."
    if not made.full:
        risk, unaltered = (match_risk(table, c, keys, tolerance) for c in (made.copies, [table]))
        scores.update(match=risk, match_unaltered=unaltered, keys=keys, tolerance=tolerance)
        risks.append(("True match rate", risk.true_rate, unaltered.true_rate))
        risks.append(("False match rate", risk.false_rate, unaltered.false_rate))
        known = ", ".join(f"{k} ± {tolerance[k]:g}" if k in tolerance else k for k in keys)
        note = (
            f"The intruder knows {known} for {risk.targets:,} targets, and picks the one likeliest "
            "row for each. True matches are a share of the targets, and false ones of the picks. "
            "A low true rate and a high false rate are safer. Other keys give other rates."
        )
    listings = [
        Listing(
            "Utility",
            ["Column", "Interval overlap", "KL score", "Worst pair", "With"],
            [[n, u.overlap, u.kl_score, u.pair_score, u.pair] for n, u in useful.items()],
            "1 is best. The overlap is of the 95% intervals of the mean, or of the categories' "
            "shares. The KL score compares the column's distribution with the real one, and the "
            "worst pair is its lowest score jointly with another column.",
        ),
        Listing("Risk", ["Measure", "Synthetic", "Unaltered"], risks, note),
    ]
    caption = "Shares of rows, averaged over the copies. Numbers are cut at the real deciles."
    if len(useful) > _PANELS:
        caption += f" These are the {_PANELS} with the lowest KL score."
    figures = [
        Plot("Sensitive columns", _distributions_figure(useful), caption),
        Plot("Risk, against releasing the real columns", _risks_figure(risks)),
    ]
    settings = {
        "method": made.method,
        "full": made.full,
        "copies": len(made.copies),
        "rows": len(made.copies[0][made.sensitive[0]]),
        "real_rows": made.real_rows,
        "identifying": made.identifying,
        "sensitive": made.sensitive,
        "every_row_replaced": replaced == made.real_rows,
    }
    warnings = []
    if adjusted := [name for name, each in useful.items() if each.adjusted]:
        warnings.append(
            f"For {listed(adjusted)}, the full combining rule gave a variance of 0 or less, and "
            "the copies' own variance stands in. More copies make that rarer."
        )
    about = _about(made, replaced, framed)
    return Report("table", settings, about, scores, listings, figures, warnings, made.verdict)


def _about(made: SyntheticTable, replaced: int, framed: bool) -> list[tuple[str, object]]:
    if not made.full:
        origin, rule = "Real values, in the real rows' order", "u + b / m"
    else:
        origin = "Sampled from a frame" if framed else "Real combinations, resampled"
        rule = "(1 + 1/m) b - u"
    some = "" if replaced == made.real_rows else " in some rows, and real in the rest"
    rows = len(made.copies[0][made.sensitive[0]])
    return [
        ("Synthesis", f"{'Full' if made.full else 'Partial'}, by the {made.method} method"),
        ("Copies", f"{len(made.copies)} of {rows:,} rows, from {made.real_rows:,} real rows"),
        (f"Synthetic{some}", ", ".join(made.sensitive)),
        (origin, ", ".join(made.identifying) or "No column"),
        ("Files", f"synthetic-1.csv and so on. The last column of each says: {NOTICE}."),
        (
            "Analysis",
            "Run it on each of the m copies, and do not stack them. Report the mean estimate, with "
            f"the variance {rule}, where u is the mean squared standard error and b the variance "
            "of the estimates.",
        ),
    ]


@drawing()
def _distributions_figure(scores: Mapping[str, Utility]) -> bytes:
    worst = sorted(scores, key=lambda name: scores[name].kl_score)[:_PANELS]
    names = [name for name in scores if name in worst]
    figure, grid = panels(3.4, len(names), across=2)
    for axes, name in zip(grid, names, strict=True):
        score = scores[name]
        places = np.arange(len(score.bins))
        axes.bar(places - 0.2, score.real_shares, 0.4, color=GREY, label="real")
        axes.bar(places + 0.2, score.synthetic_shares, 0.4, color=BLUE, label="synthetic")
        labels = [printable(each, 18) for each in score.bins]
        axes.set_xticks(places, labels, rotation=45, ha="right", rotation_mode="anchor", size=8)
        axes.yaxis.set_major_formatter("{x:.0%}")
        tidy(axes, printable(name, 40))
    handles = grid[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper right", ncols=2, frameon=False)
    return png(figure)


def _risks_figure(measures: Sequence[tuple[str, float | None, float | None]]) -> bytes:
    figure, (axes,) = panels(3.2)
    names, synthetic, unaltered = zip(*measures, strict=True)
    places = np.arange(len(names))
    series = ((-0.2, unaltered, GREY, "unaltered"), (0.2, synthetic, BLUE, "synthetic"))
    for shift, shares, colour, label in series:
        heights = [share or 0 for share in shares]
        bars = axes.bar(places + shift, heights, 0.4, color=colour, label=label)
        axes.bar_label(bars, ["no picks" if s is None else f"{s:.1%}" for s in shares], size=9)
    axes.set_xticks(places, names)
    axes.set_ylim(0, 1.1)
    axes.yaxis.set_major_formatter("{x:.0%}")
    tidy(axes, "")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return png(figure)
