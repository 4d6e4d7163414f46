"""A deployment's `report.html`: who took part, and what the clients chose to send."""

from collections import Counter

from fedmeta.config.schema import Config
from fedmeta.files import Json, write_atomically
from fedmeta.pages.html import render
from fedmeta.reports.guarantees import of_training
from fedmeta.storage.folder import Manifest, RunFolder


def write_deployment_report(
    folder: RunFolder, manifest: Manifest, config: Config, summary: Json
) -> None:
    lines = folder.metrics()
    incidents = [
        (line["round"], client, reason)
        for line in lines
        for kind in ("rejected", "capped")
        for client, reason in line.get(kind, {}).items()
    ]
    page = render(
        "reports/deployment_report.html.j2",
        config=config,
        manifest=manifest,
        summary=summary,
        training=of_training(summary["dp"]) if "dp" in summary else None,
        published=folder.public.exists(),
        taken=Counter(client for line in lines for client in line["clients"]),
        left_out=Counter(int(client) for line in lines for client in line["rejected"]),
        incidents=incidents,
    )
    write_atomically(folder.report, page)
