"""Help that lists the components. They are loaded only when this help is asked for."""

import click
from typer.core import TyperCommand


def listing(*keys: str) -> type[TyperCommand]:
    """Return a class of command whose help ends with the choices of each of `keys`."""

    class Listing(TyperCommand):
        def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
            from fedmeta.config.overrides import SETTINGS, written_options

            def choices(key: str) -> str:
                known = SETTINGS[key][1].choices if key in SETTINGS else written_options(key)
                return ", ".join(map(str, known or ()))

            with formatter.section("Choices"):
                formatter.write_dl([(f"{key}=", choices(key)) for key in keys])

    return Listing
