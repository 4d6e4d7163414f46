"""Filling in a report's template. All text is escaped."""

import base64
from typing import Any

import jinja2

from fedmeta.files import write_atomically
from fedmeta.runs.folder import RunFolder


def write_page(folder: RunFolder, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedmeta.runs", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["png"] = lambda png: (
        "data:image/png;base64," + base64.b64encode(png).decode()
    )
    page = environment.get_template(template).render(values)
    # A path that is not valid Unicode must not cost the report.
    write_atomically(folder.report, page.encode(errors="replace"))
