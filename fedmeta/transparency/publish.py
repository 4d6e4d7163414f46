"""Writing the publishable report and the private audit, each into its own folder."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from fedmeta.core.files import Json, write_atomically, write_privately
from fedmeta.pages.html import render
from fedmeta.tables.export import as_csv, for_excel
from fedmeta.transparency.audit import ATTACKS, PRIVATE, Audit
from fedmeta.transparency.fidelity import Kind
from fedmeta.transparency.figure import audit_figure
from fedmeta.transparency.inputs import TransparencyError
from fedmeta.transparency.pooling import LEAST_MIN_PEOPLE, MIN_PEOPLE, pooled, refuse_near_unique
from fedmeta.transparency.records import Records
from fedmeta.transparency.rounding import rounded_up
from fedmeta.transparency.verdict import Terms, Verdict, judge

FORMAT = 2
PAGE_ROWS = 200
PUBLIC_FILES = ("report.html", "report.json")
RULE_FILE = "rule.csv"
AUDIT, POOLED_AUDIT = "PRIVATE-audit", "PRIVATE-pooled-audit"
AUDIT_FILES = [f"{stem}.{suffix}" for stem in (AUDIT, POOLED_AUDIT) for suffix in ("html", "json")]

_DOMINATED = "So are records in which one row has most of the weight. "
_UNPOOLED = (
    "This audit is of every record, with the rule that would be announced without pooling. "
    f"{POOLED_AUDIT}.html is of the report that was judged."
)
# Every file opens with its format and its name, so that a later call can recognise it.
_OPENING = re.compile(rb'"format": (\d{1,9}),\s+"document": "fedmeta transparency ')


@dataclass(frozen=True, eq=False)
class Report:
    """What `write_report` wrote.

    Attributes:
        beta: The maximum confidence that the report states: the announced rule's, rounded up.
        fidelity: The fidelity that the report states.
        warnings: Why the report is withheld and what would make it pass, and what was pooled.
        published: The verdict. If False, only the audit was written.
        recovered: The share of people whose true rate the best attack recovers. Keep it private.
    """

    beta: float
    fidelity: float
    warnings: tuple[str, ...]
    audit: Audit = field(repr=False)  # for the command; not a stable interface
    published: bool
    recovered: float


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
    min_people: int = MIN_PEOPLE,
) -> Report:
    """Optimize the rule, write a private audit, and write the report if it passes that audit.

    The same input gives the same bytes. Files of an earlier call are replaced, or removed if this
    report is withheld. No other file is touched.

    Args:
        records: The true decisions.
        fidelity: The fidelity to keep. Give this or `beta`.
        beta: The maximum confidence to stay within, at the greatest fidelity that passes.
        kind: `delta` or `alpha`.
        public: The folder for `report.html` and `report.json`.
        audit: The folder for the audit, outside `public`.
        title: The heading of both.
        notes: Sentences to print in both.
        protected: The attributes whose fairness is measured. Default: the public ones.
        given: The attributes that conditional parity holds fixed. Default: the private ones.
        min_people: The fewest people in a published record, 3 or more. Smaller ones are pooled.

    Raises:
        TransparencyError: Before anything is written, if a setting or a folder cannot be used.
    """
    if not isinstance(min_people, Integral) or min_people < LEAST_MIN_PEOPLE:
        raise TransparencyError(f"min_people must be a whole number, {LEAST_MIN_PEOPLE} or more.")
    terms = Terms(fidelity, beta, kind, title, tuple(notes), protected, given, int(min_people))
    records.named([*(protected or ()), *(given or ())])
    refuse_near_unique(records, terms.min_people)
    listed = pooled(records, terms.min_people)
    return write_files(records, listed, terms, Path(public), Path(audit))


def write_files(
    records: Records, listed: Records | None, terms: Terms, public: Path, audit: Path
) -> Report:
    """Audit `listed`, which are the `records` once pooled, and publish them if they pass."""
    _check_folders(public, audit)
    verdict = judge(records, listed, terms)
    review, shown = verdict.review, verdict.review.announcement
    warnings = list(verdict.faults)
    if listed is None or listed is records:
        private = _audit_files(AUDIT, review, verdict)
    else:
        notes = (_UNPOOLED, *terms.notes)
        whole = replace(terms, fidelity=shown.fidelity, beta=None, notes=notes).review(records)
        private = _audit_files(AUDIT, whole, verdict) | _audit_files(POOLED_AUDIT, review, verdict)
        warnings.append(
            f"Records of fewer than {terms.min_people:,} people, and groups that would give a "
            f"private value away, are pooled. {_DOMINATED if records.weighted else ''}That leaves "
            f"{len(listed):,} of {len(records):,} records. The private audit has them all."
        )

    published = {}
    had_rule_file = _has_our_rule_file(public)
    if verdict.passed:
        head, rows = shown.head(), shown.rows(slice(None))
        published["report.html"] = _page("report", head, rows=rows[:PAGE_ROWS])
        published["report.json"] = _json("report", head, rows)
        if had_rule_file:
            published[RULE_FILE] = rule_csv(head | {"rule": rows})

    # The earlier report goes first, so that no failure leaves it beside a newer audit.
    for name in (RULE_FILE, *PUBLIC_FILES) if had_rule_file else PUBLIC_FILES:
        (public / name).unlink(missing_ok=True)
    _write_private(audit, private)
    for name, content in published.items():
        write_atomically(public / name, content)
    found = (*warnings, *verdict.remedies, *shown.warnings())
    return Report(shown.beta, shown.fidelity, found, review, verdict.passed, review.recovered)


def rule_csv(report: Json) -> bytes:
    """Return the announced rule of a `report.json` as a table."""
    rates = [f"announced {outcome}" for outcome in report["outcomes"]]
    rows = ([*row["public"], *row["private"], *row["announced"]] for row in report["rule"])
    return for_excel(as_csv([*report["public"], *report["private"], *rates], rows))


def _has_our_rule_file(public: Path) -> bool:
    """Tell the command's `rule.csv` from a user's file. It has no mark, but matches its report."""
    try:
        table = (public / RULE_FILE).read_bytes()
        return table == rule_csv(json.loads((public / "report.json").read_bytes()))
    except (OSError, ValueError, KeyError):
        return False


def _audit_files(stem: str, review: Audit, verdict: Verdict) -> dict[str, bytes]:
    judged = {
        "published": verdict.passed,
        "best_attack": verdict.review.headline(),
        "faults": verdict.faults,
        "remedies": verdict.remedies,
    }
    head = {"marking": PRIVATE, "verdict": judged} | review.head
    page = _page(
        "audit",
        head,
        attack_names=ATTACKS,
        rows=review.rows(review.most_exposed(PAGE_ROWS)),
        report=review.announcement.head(),
        figure=audit_figure(review),
    )
    return {f"{stem}.html": page, f"{stem}.json": _json("audit", head, review.rows(slice(None)))}


def _check_folders(public: Path, audit: Path) -> None:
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


def _write_private(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Replace an earlier audit with files that only their owner can read."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in AUDIT_FILES:
        (folder / name).unlink(missing_ok=True)
    # A folder that holds the user's own files keeps its mode.
    if {path.name for path in folder.iterdir()} <= {".gitignore"}:
        folder.chmod(0o700)
        if not (folder / ".gitignore").exists():
            contents = {".gitignore": b"*\n", **contents}
    for name, content in contents.items():
        write_privately(folder / name, content)


def _page(name: str, head: dict[str, Any], **values: Any) -> bytes:
    template = f"transparency/{name}.html.j2"
    return render(template, format=FORMAT, rounded_up=rounded_up, **head, **values)


def _json(name: str, head: dict[str, Any], rows: list[dict[str, Any]]) -> bytes:
    """Return a JSON document with one line a record. Indenting them would be slow and long."""
    opening = {"format": FORMAT, "document": f"fedmeta transparency {name}"}
    start = json.dumps(opening | head, indent=2, allow_nan=False).removesuffix("\n}")
    lines = ",\n    ".join(map(json.dumps, rows))
    return f'{start},\n  "rule": [\n    {lines}\n  ]\n}}\n'.encode()
