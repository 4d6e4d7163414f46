"""The transparency report on the server's decision to admit or reject updates."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

from fedmeta.config.schema import Config
from fedmeta.federation.server.reporting import ClientRow
from fedmeta.transparency.pooling import MIN_PEOPLE, pooled
from fedmeta.transparency.publish import write_files
from fedmeta.transparency.records import Records
from fedmeta.transparency.verdict import Terms, judge

_LEAST_SIZES = (MIN_PEOPLE, 10, 20, 50)
_REMEDY = "It needs more clients, a lower reporting.fidelity or fewer reporting.sites."
_NOT_DP = (
    "No ε covers this folder, and it is not charged to the ledger. It is computed from exact "
    "values, so do not publish it if all that you publish must be differentially private."
)


def write_decisions(
    config: Config, rows: Sequence[ClientRow], public: Path, audit: Path
) -> Sequence[str]:
    """Return what the operator should read before publishing the report."""
    judged = {client: row for client, row in enumerate(rows) if row.sent}
    if not judged:
        return []
    private = {
        "data size": _halves([row.examples for row in judged.values()]),
        "local accuracy": _halves([row.accuracy for row in judged.values()]),
    }
    private = {name: bins for name, bins in private.items() if len(set(bins)) > 1} or private
    rates = [row.admitted / row.sent for row in judged.values()]
    records, warnings = Records.from_rows({}, private, rates, outcome="admitted"), []
    listed = pooled(records, MIN_PEOPLE)
    if names := config.reporting.sites:
        places = {"site": [names[client % len(names)] for client in judged]}
        by_site = Records.from_rows(places, private, rates, outcome="admitted")
        found = pooled(by_site, MIN_PEOPLE)
        if found and found.groups.count > 1 and found.groups.sizes().min() > 1:
            records, listed = by_site, found
        else:
            warnings = ["It leaves out the sites, which would give their clients' values away."]
    rule = (
        "The server rejects an update that is too long."
        if config.aggregation.max_norm
        else "Screening was off, so the server admitted every sound update."
    )
    title = "Which clients' updates the server admits"
    notes = f"{rule} A rate is the mean share of a client's updates that it admits.", _NOT_DP
    terms = Terms(config.reporting.fidelity, None, "delta", title, notes)
    for least in _LEAST_SIZES:  # a run has no setting for this remedy, so it is tried here
        larger, stricter = pooled(records, least), replace(terms, min_people=least)
        if larger and judge(records, larger, stricter).passed:
            listed, terms = larger, stricter
            break
    report = write_files(records, listed, terms, public, audit)
    if report.published:
        return [*warnings, *report.warnings]
    with suppress(OSError):
        public.rmdir()  # an earlier report's
    return [f"It is left out. {report.warnings[0]} {_REMEDY}"]


def _halves(values: Sequence[float | None]) -> list[str]:
    """Split at a median that is not published. The report lists the bins that have clients, so
    fixed bins, or one for unknown values, would give away counts that the noisy histogram hides."""
    known = [value for value in values if value is not None]
    middle = median(known) if known else 0
    above = (value is not None and value > middle for value in values)
    return ["above the median" if each else "not above it, or unknown" for each in above]
