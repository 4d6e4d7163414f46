"""Writing the publishable report and the private audit, each into its own folder."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedmeta.files import write_atomically
from fedmeta.pages.html import render
from fedmeta.transparency.announcement import Announcement, rounded_up
from fedmeta.transparency.audit import Audit, audit_figure
from fedmeta.transparency.fidelity import Kind
from fedmeta.transparency.inputs import Reals, TransparencyError
from fedmeta.transparency.optimizer import greatest_fidelity, optimal_rule
from fedmeta.transparency.records import Records

FORMAT = 1
PAGE_ROWS = 200
PUBLIC_FILES = ("report.html", "report.json")
AUDIT_FILES = ("PRIVATE-audit.html", "PRIVATE-audit.json")

# Every file opens with its format and its name, so that a later call can recognise it.
_OPENING = re.compile(rb'"format": (\d{1,9}),\s+"document": "fedmeta transparency ')


@dataclass(frozen=True, eq=False)
class Report:
    """What `write_report` wrote.

    Attributes:
        beta: The maximum confidence under the announced rule.
        fidelity: The fidelity that the report states.
        warnings: What to read before publishing, such as why β is 1.
    """

    beta: float
    fidelity: float
    warnings: tuple[str, ...]
    audit: Audit = field(repr=False)  # for the command; not a stable interface


def write_report(
    records: Records,
    *,
    fidelity: float | None = None,
    beta: float | None = None,
    kind: Kind = "delta",
    public: Path,
    audit: Path,
    title: str,
    notes: Sequence[str] = (),
    protected: Sequence[str] | None = None,
    given: Sequence[str] | None = None,
) -> Report:
    """Optimize the rule, and write a publishable report and a private audit.

    The same input gives the same bytes. Files of an earlier call are replaced, and no others.

    Args:
        records: The true decisions.
        fidelity: The fidelity to keep. Give this or `beta`.
        beta: The maximum confidence to stay within, at the greatest fidelity.
        kind: `delta` or `alpha`.
        public: The folder for `report.html` and `report.json`.
        audit: The folder for the audit, outside `public`.
        title: The heading of both.
        notes: Sentences to print in both.
        protected: The attributes whose fairness is measured. Default: the public ones.
        given: The attributes that conditional parity holds fixed. Default: the private ones.

    Raises:
        TransparencyError: Before anything is written, if a setting or a folder cannot be used.
    """
    public, audit = Path(public), Path(audit)
    check_folders(public, audit)
    sides = records.public if protected is None else records.named(protected)
    strata = records.private if given is None else records.named(given)
    rule, level, known = _optimize(records, fidelity, beta, kind)
    announced = replace(records, rule=rule)
    shown = Announcement(announced, level, kind, sides, strata, title, tuple(notes))
    review = Audit(records, shown, known)

    report, every = shown.head(), slice(None)
    page = _page("report", report, rows=shown.rows(slice(PAGE_ROWS)))
    audit_page = _page(
        "audit",
        review.head,
        rows=review.rows(review.most_exposed(PAGE_ROWS)),
        report=report,
        figure=audit_figure(review),
    )
    _write_audit(audit, [audit_page, _json("audit", review.head, review.rows(every))])
    contents = [page, _json("report", report, shown.rows(every))]
    for name, content in zip(PUBLIC_FILES, contents, strict=True):
        write_atomically(public / name, content)
    return Report(shown.beta, level, tuple(shown.warnings()), review)


def _optimize(
    records: Records, fidelity: float | None, beta: float | None, kind: Kind
) -> tuple[Reals, float, float | Reals]:
    """Return the rule to announce, the fidelity to state, and the one an attacker may know."""
    mass, rule, groups = records.mass, records.rule, records.groups.codes
    if fidelity is not None and beta is None:
        best = optimal_rule(mass, rule, fidelity, kind=kind, groups=groups)
        return best.rule, best.fidelity, best.fidelity
    if beta is not None and fidelity is None:
        best = greatest_fidelity(mass, rule, beta=beta, kind=kind, groups=groups)
        # The exact fidelity is a point of the true rule's trade-off curve, so it is rounded down.
        stated = math.floor(best.fidelity * 100 + 1e-8) / 100
        # Each group moves as far as its own fidelity lets it, and a reader can search for that.
        return best.rule, stated, best.group_fidelities[groups, None]
    raise TransparencyError("Give either a fidelity to keep or a beta to reach, and not both.")


def check_folders(public: Path, audit: Path) -> None:
    if audit.resolve().is_relative_to(public.resolve()):
        raise TransparencyError(
            f"The audit's folder {audit} is inside {public}, and would be published with it. "
            "Choose a folder outside."
        )
    for folder, names in ((public, PUBLIC_FILES), (audit, AUDIT_FILES)):
        if folder.exists() and not folder.is_dir():
            raise TransparencyError(f"{folder} is a file. Choose a folder.")
        for path in (folder / name for name in names):
            if path.exists():
                _check_replaceable(path)
    for path in (public / name for name in AUDIT_FILES):
        if path.exists():
            raise TransparencyError(f"{path} would be published with the report. Move it away.")


def _check_replaceable(path: Path) -> None:
    with path.open("rb") as file:
        opening = _OPENING.search(file.read(200))
    if not opening:
        raise TransparencyError(
            f"{path} is not a transparency report, and is never overwritten. Choose another folder."
        )
    if int(opening[1]) > FORMAT:
        raise TransparencyError(
            f"{path} has format {int(opening[1])}, and this fedmeta writes format {FORMAT}. "
            "Upgrade fedmeta, or choose another folder."
        )


def _write_audit(folder: Path, contents: Sequence[bytes]) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        folder.chmod(0o700)
        write_atomically(folder / ".gitignore", "*\n")
    for name, content in zip(AUDIT_FILES, contents, strict=True):
        write_atomically(folder / name, content)
        (folder / name).chmod(0o600)


def _page(name: str, head: dict[str, Any], **values: Any) -> bytes:
    template = f"transparency/{name}.html.j2"
    return render(template, format=FORMAT, rounded_up=rounded_up, **head, **values)


def _json(name: str, head: dict[str, Any], rows: list[dict[str, Any]]) -> bytes:
    """Return a JSON document with one line a record. Indenting them would be slow and long."""
    opening = {"format": FORMAT, "document": f"fedmeta transparency {name}"}
    start = json.dumps(opening | head, indent=2, allow_nan=False).removesuffix("\n}")
    lines = ",\n    ".join(map(json.dumps, rows))
    return f'{start},\n  "rule": [\n    {lines}\n  ]\n}}\n'.encode()
