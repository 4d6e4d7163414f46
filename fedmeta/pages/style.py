"""The look that all figures share."""

import io
import math
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedmeta.core.files import write_atomically

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, VERMILION, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#e69f00", "#009e73", "#777777"
PURPLE, SKY = "#cc79a7", "#56b4e9"
WIDTH = 10
DRAWING = threading.Lock()  # Matplotlib is not thread-safe, and a sweep's jobs may be threads


@dataclass(frozen=True)
class Picture:
    png: bytes
    pdf: bytes

    def write(self, folder: Path, name: str) -> None:
        name = re.sub(r"[/\\]", "-", name)  # it may come from the files of somebody else's run
        write_atomically(folder / f"{name}.png", self.png)
        write_atomically(folder / f"{name}.pdf", self.pdf)


@contextmanager
def drawing() -> Iterator[None]:
    """Draw figures that hold users' names, which are never formulas and may be in any script."""
    with DRAWING, rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def panels(height: float, count: int = 1, across: int = 1) -> tuple[Figure, list[Axes]]:
    """Return a figure as wide as the page, and its panels. `height` is a row's, in inches."""
    down, across = math.ceil(count / across), min(count, across)
    figure = Figure((WIDTH, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]


def tidy(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e8e8e8")
    axes.set_axisbelow(True)


def stamped_png(figure: Figure, stamp: str, colour: str = GREY) -> bytes:
    """Draw a figure with a line that says what it shows, so that it can travel alone."""
    figure.supxlabel(stamp, x=0.995, ha="right", fontsize=9, color=colour, parse_math=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, metadata={"Description": stamp})
    return buffer.getvalue()


def as_pdf(figure: Figure, subject: str) -> bytes:
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse Matplotlib's Type 3 fonts
        figure.savefig(buffer, format="pdf", metadata={"Subject": subject, "CreationDate": None})
    return buffer.getvalue()
