"""Filling in a page's template. All text is escaped."""

import base64
from functools import cache
from typing import Any

import jinja2


def render(template: str, **values: Any) -> bytes:
    """Fill in a template, named by its path in the package, such as `reports/report.html.j2`."""
    # A path that is not valid Unicode must not cost the page.
    return _environment().get_template(template).render(values).encode(errors="replace")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedmeta", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["png"] = lambda png: (
        "data:image/png;base64," + base64.b64encode(png).decode()
    )
    return environment
