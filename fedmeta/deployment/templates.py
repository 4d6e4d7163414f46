"""The files of `server/` and `clients/`, which kits are made from."""

from pathlib import Path
from typing import Any

import jinja2

# The wheel carries both folders here; a checkout has them at its top.
_SHIPPED = Path(__file__).parent / "files"
FILES = _SHIPPED if _SHIPPED.is_dir() else Path(__file__).parents[2]


def render(name: str, **values: Any) -> str:
    """Nothing is escaped, so each value must have passed a kit's checks."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FILES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(f"{name}.j2").render(values)
