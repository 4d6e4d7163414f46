"""The private audit's figure."""

import numpy as np

from fedmeta.transparency.audit import Audit
from fedmeta.transparency.fidelity import bounds

_MOST_POINTS = 5000


def audit_figure(audit: Audit) -> bytes:
    """Draw the trade-off curve, and the announced rates against the true ones.

    It shows no text of the user's.
    """
    # Matplotlib is slow to load, and importing the package must not pay for it.
    from fedmeta.pages import style
    from fedmeta.pages.style import BLUE, GREY, VERMILION

    head, shown = audit.head, audit.announcement
    figure, (left, right) = style.panels(3.9, 2, across=2)

    curve = head["trade_off"]
    partial = curve["omits_single_record_groups"]
    style.tidy(left, "Least β" + (", without groups of a single record" if partial else ""))
    left.plot(curve["fidelity"], curve["beta"], color=BLUE, label="optimal rule")
    left.axhline(curve["beta"][0], color=GREY, linestyle=":", label="the counts alone")
    beta = head["beta_of_other_groups"] if partial else head["beta"]
    left.plot(shown.fidelity, beta, "o", color=VERMILION, label="this report")
    left.set(xlabel=f"fidelity ({shown.kind})", ylabel="maximum confidence", ylim=(0, 1.04))
    left.legend(frameon=False, loc="best")

    largest = np.argsort(-audit.true.mass, kind="stable")[:_MOST_POINTS]
    some = f", the {_MOST_POINTS:,} largest records" if len(largest) < len(audit.true) else ""
    style.tidy(right, f"Announced against true{some}")
    grid = np.linspace(0, 1, 201)
    allowed = bounds(grid, shown.fidelity, shown.kind)
    right.fill_between(grid, *allowed, color=BLUE, alpha=0.12, linewidth=0, label="allowed")
    right.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    true, announced = audit.true.rule[largest].ravel(), audit.announced[largest].ravel()
    right.scatter(true, announced, s=16, color=BLUE, alpha=0.7, linewidths=0, label="a record")
    right.set(xlabel="true rate", ylabel="announced rate")
    right.legend(frameon=False, loc="upper left")
    return style.stamped_png(figure, "Private audit: drawn from the true rule", VERMILION)
