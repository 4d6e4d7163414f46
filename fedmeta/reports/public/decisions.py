"""The transparency report on the server's decision to admit or reject updates."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from fedmeta.config.schema import Config
from fedmeta.server.reporting import ClientRow
from fedmeta.transparency.publish import write_report
from fedmeta.transparency.records import Records

_NOT_DP = (
    "No ε covers this folder, and it is not charged to the ledger. It is computed from exact "
    "values, so leave it out if all that you publish must be differentially private."
)


_SMALLEST_SITE = 5  # clients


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
    rates = [row.admitted / row.sent for row in judged.values()]
    records, warnings = Records.from_rows({}, private, rates, outcome="admitted"), []
    if config.reporting.sites:
        sites = _pooled_sites(config.reporting.sites, len(rows))
        places = {"site": [sites[client] for client in judged]}
        by_site = Records.from_rows(places, private, rates, outcome="admitted")
        if by_site.groups.count > 1 and by_site.groups.sizes().min() > 1:
            records = by_site
        else:
            warnings = ["It leaves out the sites, which would give their clients' values away."]
    rule = (
        "The server rejects an update that is too long."
        if config.aggregation.max_norm
        else "Screening was off, so the server admitted every sound update."
    )
    report = write_report(
        records,
        fidelity=config.reporting.fidelity,
        public=public,
        audit=audit,
        title="Which clients' updates the server admits",
        notes=[f"{rule} A rate is the mean share of a client's updates that it admits.", _NOT_DP],
    )
    return [*warnings, *report.warnings]


def _pooled_sites(names: Sequence[str], clients: int) -> list[str]:
    """Return each client's site, with the smallest merged until none points to a few clients."""
    sites = [names[client % len(names)] for client in range(clients)]
    pool, pooled = set(), 0
    for site, size in reversed(Counter(sites).most_common()):
        if size < _SMALLEST_SITE or 0 < pooled < _SMALLEST_SITE:
            pool.add(site)
            pooled += size
    return ["other sites" if site in pool else site for site in sites]


def _halves(values: Sequence[float | None]) -> list[str]:
    """Split at a median that is not published. The report lists the bins that have clients, so
    fixed bins, or one for unknown values, would give away counts that the noisy histogram hides."""
    known = [value for value in values if value is not None]
    middle = median(known) if known else 0
    above = (value is not None and value > middle for value in values)
    return ["above the median" if each else "not above it, or unknown" for each in above]
