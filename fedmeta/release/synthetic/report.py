"""What is said about a synthetic release: a public description, and a private audit."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from matplotlib.figure import Figure

from fedmeta.core.errors import printable
from fedmeta.pages.style import VERMILION, stamped_png
from fedmeta.release.output import AUDIT_PAGE, PAGE, Output
from fedmeta.release.page import Listing, Page, Plot, shown
from fedmeta.release.synthetic.disclosure import Verdict
from fedmeta.release.synthetic.notice import STAMP, SyntheticColumns

FORMAT = 2
BANNER = (
    f"{STAMP}. It is made from real records, may repeat some of them, and has no formal "
    "guarantee of privacy."
)


@dataclass(frozen=True)
class Report:
    """What a release's pages and JSON files say.

    Attributes:
        settings: How the data was made. It is published, so it holds no seed and no score.
        about: The same in words.
        scores: The measures that come from the real rows, by name. Each may hold dataclasses.
        listings, plots: The same for the audit's page. The terminal shows the listings too.
    """

    kind: str
    settings: dict[str, Any]
    about: list[tuple[str, object]]
    scores: dict[str, Any] = field(repr=False)
    listings: list[Listing] = field(repr=False)
    plots: list[Plot] = field(repr=False)
    warnings: Sequence[str]
    verdict: Verdict

    def audit_json(self) -> str:
        verdict = {"publishable": self.verdict.publishable, "disclosures": self.verdict.disclosures}
        return self._json(verdict | self.scores | {"warnings": list(self.warnings)})

    def text(self) -> str:
        lines = []
        for listing in self.listings:
            rows = [[printable(shown(c), 40) for c in r] for r in (listing.header, *listing.rows)]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        return "\n".join([*lines, ""])

    def write(self, output: Output, data: Mapping[str, SyntheticColumns], credit: str) -> None:
        """Write the audit, and `data` by file name. It is public only if the verdict allows."""
        title, notes = f"Synthetic {self.kind}", [f"Source: {credit}"] if credit else []
        about = Listing("How it was made", [], self.about)
        parts: list[Listing | Plot] = [*self.listings, *self.plots, about]
        warnings = [*(f"Withheld: {each}" for each in self.verdict.disclosures), *self.warnings]
        audit = Page(title, BANNER, parts, private=True, warnings=warnings, notes=notes).html()
        output.keep_private(AUDIT_PAGE, audit)
        output.keep_private("audit.json", self.audit_json())
        for name, columns in data.items():
            output.publish(name, columns.to_csv(), withheld=not self.verdict.publishable)
        if self.verdict.publishable:
            output.publish(PAGE, Page(title, BANNER, [about], notes=notes).html())
            output.publish("synthetic.json", self._json({"credit": credit or None}))

    def _json(self, more: dict[str, Any]) -> str:
        head = {"format": FORMAT, "notice": STAMP, "differentially_private": False}
        content = head | {"kind": self.kind} | self.settings | more
        return json.dumps(content, indent=1, allow_nan=False, default=asdict) + "\n"


def png(figure: Figure) -> bytes:
    return stamped_png(figure, f"{STAMP}. This figure also shows the real data.", VERMILION)
