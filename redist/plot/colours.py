"""Colours that colour-blind readers can tell apart. No picture leans on colour alone."""

from __future__ import annotations

import numpy as np

# Okabe and Ito's set, with grey for black.
DISTINCT = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#999999")
# From blue to yellow, ever lighter, so the order survives any loss of hue.
RAMP = ("#1B3A6B", "#3F6FA6", "#8FA6B2", "#D3C583", "#FCEB6B")
INK = "#222222"


def _rgb(colours: tuple[str, ...]) -> np.ndarray:
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours]) / 255


def rank_colours(count: int) -> np.ndarray:
    """A row of red, green and blue for each rank: distinct colours for a few, a ramp for many."""
    if count <= len(DISTINCT):
        return _rgb(DISTINCT)[:count]
    stops, places = np.linspace(0, 1, len(RAMP)), np.linspace(0, 1, count)
    return np.column_stack([np.interp(places, stops, channel) for channel in _rgb(RAMP).T])


def hex_colour(rgb: np.ndarray) -> str:
    return "#" + bytes(round(255 * channel) for channel in rgb).hex()


def ink_on(rgb: np.ndarray) -> str:
    """Black or white, whichever is easier to read on a colour."""
    return "#000000" if rgb**2.2 @ (0.2126, 0.7152, 0.0722) > 0.2 else "#ffffff"
