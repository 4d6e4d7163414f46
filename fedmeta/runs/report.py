"""`report.html`: one page that needs no other file and no network."""

import base64
from dataclasses import asdict

import jinja2

from fedmeta.config.checks import flatten
from fedmeta.config.schema import Config
from fedmeta.files import write_atomically
from fedmeta.runs import figures
from fedmeta.runs.folder import Json, Manifest, RunFolder
from fedmeta.runs.verdict import REMOVED_WITHIN, by_setting, dataset_label, judge

_CASES = {
    "a": "benign clients never have the backdoor characters",
    "b": "benign clients train on the backdoor characters, but the episode lacks them",
    "c": "benign clients train on the backdoor characters, which are also classes of the episode",
}


def write_report(folder: RunFolder, manifest: Manifest, config: Config, summary: Json) -> None:
    """Draw the page, and `figure.png` beside it, from what the folder holds."""
    dataset, metrics, attack = summary["dataset"], folder.metrics(), config.attack
    groups = by_setting(summary["results"])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedmeta.runs", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["png"] = lambda png: (
        "data:image/png;base64," + base64.b64encode(png).decode()
    )
    page = environment.get_template("report.html.j2").render(
        config=config,
        settings=flatten(asdict(config)),
        manifest=manifest,
        summary=summary,
        dataset=dataset_label(dataset),
        verdict=judge(config, summary["results"]),
        removed_within=round(100 * REMOVED_WITHIN),
        cases=_CASES,
        groups=[(*key, rows, figures.adapters(rows, dataset)) for key, rows in groups.items()],
        curves=figures.curves(metrics, dataset),
        drawings=figures.drawings(
            folder.drawings(), attack.target or "", attack.backdoor or [], dataset
        ),
    )
    # A path that is not valid Unicode must not cost the report.
    write_atomically(folder.report, page.encode(errors="replace"))
    write_atomically(folder.figure, figures.overview(metrics, next(iter(groups.values())), dataset))
