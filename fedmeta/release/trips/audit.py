"""The report on synthetic trips."""

import numpy as np

from fedmeta.pages.style import BLUE, GREY, panels, tidy
from fedmeta.release.page import Listing, Plot
from fedmeta.release.synthetic.notice import NOTICE
from fedmeta.release.synthetic.report import Report, png
from fedmeta.release.trips.records import FEWEST_TRIPS
from fedmeta.release.trips.synthesis import CHECKED, Community, SyntheticTrips

_SCORES = {
    "members": "Members",
    "edges": "Edges",
    "accuracy": "Accuracy",
    "jaccard": "Jaccard",
    "real_jaccard": "Real Jaccard",
    "identical": "Identical",
    "real_identical": "Real identical",
}
_PANELS = 6


def audit(made: SyntheticTrips, min_ids: int) -> Report:
    count, trips = len(made.communities), len(made.trips["walker"])
    walkers = int(made.trips["walker"][-1]) // count
    rows = [{name: getattr(each, name) for name in _SCORES} for each in made.communities]
    listing = Listing(
        "Communities",
        ["No.", *_SCORES.values()],
        [[number, *row.values()] for number, row in enumerate(rows, 1)],
        "Accuracy is the share of walkers that the model assigns to their own community. Jaccard "
        "is the mean of each walker's highest similarity with a real id's set of stations, and "
        "Identical is the share with a similarity of 1. The real figures compare each member "
        f"with the other real ids. Up to {CHECKED:,} walkers and members are checked in each.",
    )
    shown = made.communities[:_PANELS]
    largest = f" These are the {_PANELS} largest communities." if count > _PANELS else ""
    figures = [
        Plot(
            "Utility: visits to stations",
            _figure(shown, risk=False),
            f"A dot is a station. On the line, walkers visit it as often as members do.{largest}",
        ),
        Plot(
            "Risk: the nearest real id",
            _figure(shown, risk=True),
            f"Further right is nearer to a real id. Members are compared with the others.{largest}",
        ),
    ]
    edges = f"Pairs of stations that {min_ids:,} or more real ids travelled between"
    about: list[tuple[str, object]] = [
        ("Communities", f"{count}, found by {made.model} latent Dirichlet allocation"),
        ("Walkers", f"{walkers:,} in each community, whatever its real size; {trips:,} trips"),
        ("Edges", edges),
        ("Times", "The kind of day and the hour of each start, drawn apart from the stations"),
        ("File", f"synthetic-trips.csv. Its last column says: {NOTICE}."),
    ]
    settings = {"model": made.model, "walkers": walkers, "trips": trips, "min_ids": min_ids}
    scores = {"communities": rows, "incomplete_trips": made.incomplete, "rare_ids": made.rare_ids}
    left_out = {
        "Trips left out for a missing value": made.incomplete,
        f"Ids left out for having fewer than {FEWEST_TRIPS} trips": made.rare_ids,
    }
    warnings = [f"{what}: {number:,}." for what, number in left_out.items() if number]
    return Report("trips", settings, about, scores, [listing], figures, warnings, made.verdict)


def _figure(communities: list[Community], *, risk: bool) -> bytes:
    figure, grid = panels(3.3, len(communities), across=3)
    for number, (axes, each) in enumerate(zip(grid, communities, strict=True), 1):
        if risk:
            series = (
                (each.real_similarities, GREY, "members"),
                (each.similarities, BLUE, "walkers"),
            )
            for values, colour, label in series:
                counts, edges = np.histogram(values, np.linspace(0, 1, 21))
                axes.stairs(counts / len(values), edges, color=colour, label=label, linewidth=1.8)
            axes.set(xlabel="highest Jaccard similarity", ylabel="share")
            axes.legend(loc="upper left", frameon=False)
        else:
            seen = each.real_stations > 0
            axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
            axes.scatter(each.real_stations[seen], each.stations[seen], 14, color=BLUE)
            axes.set(xlabel="share of members' visits", ylabel="share of walkers' visits")
        tidy(axes, f"Community {number} ({each.members:,} ids)")
    return png(figure)
