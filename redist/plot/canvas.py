"""Figures that need no pyplot, and text that stays text."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.figure import Figure

from redist.base.text import printable
from redist.plot.colours import INK

_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "figure.titlesize": 10,
    "axes.edgecolor": INK,
    "axes.grid": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a $ in a user's name is a dollar sign
    "text.usetex": False,
}


class Picture(Figure):
    """A figure that Jupyter shows once, whether or not pyplot is in use."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", metadata={"Software": None})
        return file.getvalue()


@contextmanager
def picture(width: float, height: float) -> Iterator[Picture]:
    """A figure of this many inches. What is drawn inside the block takes redist's style."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield Picture(figsize=(width, height), dpi=110, layout="constrained")


def wrapped(text: str, inches: float, most_lines: int = 3) -> str:
    """Users' text, broken into lines of about this width."""
    return textwrap.fill(printable(text), max(12, int(inches * 13)), max_lines=most_lines, placeholder="…")
