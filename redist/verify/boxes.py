"""Finds and names the region that one rank lacks or gets twice."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import SupportsInt

import numpy as np

from redist.errors import WrongPlanError
from redist.layout.overlap import Overlap
from redist.layout.tiles import Tiles

_SHOWN_INTERVALS = 3


def fault(rank: SupportsInt, what: str) -> WrongPlanError:
    return WrongPlanError(f"rank {int(rank)} {what}", rank=int(rank))


def box_text(start: Iterable[int], stop: Iterable[int]) -> str:
    return f"[{', '.join(f'{a}:{b}' for a, b in zip(start, stop))}]"


def tile_text(tiles: Tiles, position: int | np.integer) -> str:
    sides = []
    for blocks, block in zip(tiles.blocks, tiles.block):
        intervals = [f"{a}:{b}" for a, b in blocks.intervals(block[position])] or ["0:0"]
        sides.append("+".join(intervals[:_SHOWN_INTERVALS] + ["..."] * (len(intervals) > _SHOWN_INTERVALS)))
    return f"[{', '.join(sides)}]"


def check_supplied(
    overlap: Overlap,
    old: np.ndarray,
    position: int | np.integer,
    boxes: tuple[np.ndarray, np.ndarray] | None = None,
) -> None:
    """Raise unless a new position gets each element of its tile exactly once from the positions `old`.

    They send all that they share with it, or else one each of `boxes`, which lie inside the tile.
    """
    rank, offered = overlap.new.ranks[position], old[old >= 0]
    shares_heads = any(blocks.shares_heads for blocks in overlap.old.blocks)
    if boxes is None:
        old = old[overlap.shared(old, np.full_like(old, position)) > 0]
        tiles = overlap.old.tile[old]
        pair, start, shape = overlap.boxes(old, np.full_like(old, position))
        old, stop, may_clash = old[pair], start + shape, len(np.unique(tiles)) < len(tiles)
    else:
        (start, stop), may_clash = boxes, True
    if shares_heads:  # copies of a head are the same values
        distinct = np.unique(np.hstack([start, stop]), axis=0, return_index=True)[1]
        old, start, stop = old[distinct], start[distinct], stop[distinct]
    for a, b in _clashes(start, stop) if may_clash else ():
        region = box_text(np.maximum(start[a], start[b]), np.minimum(stop[a], stop[b]))
        senders = " and ".join(map(str, overlap.old.ranks[old[[a, b]]]))
        raise fault(rank, f"gets {region} twice, from ranks {senders}")
    if (stop - start).prod(1).sum() < overlap.new.elements[position]:
        has = ", ".join(f"{tile_text(overlap.old, p)} of rank {overlap.old.ranks[p]}" for p in offered[:3])
        instead = f"another region instead: {has}{', ...' * (len(offered) > 3)}" if has else "nothing"
        raise fault(rank, f"lacks {_gap(overlap.new, position, start, stop)}; it has {instead}")


def _clashes(start: np.ndarray, stop: np.ndarray) -> Iterator[np.ndarray]:
    """Pairs of boxes that overlap, found a few rows at a time to bound the memory."""
    for first in range(0, len(start), 256):
        rows = np.arange(first, min(first + 256, len(start)))
        clash = rows[:, None] < np.arange(len(start))
        for low, high in zip(start.T, stop.T):
            clash &= np.maximum(low[rows, None], low) < np.minimum(high[rows, None], high)
        yield from np.argwhere(clash) + np.array([first, 0])


def _gap(tiles: Tiles, position: int | np.integer, start: np.ndarray, stop: np.ndarray) -> str:
    """A box of a tile that none of some disjoint boxes touches, found by halving."""

    def is_short(low: np.ndarray, high: np.ndarray) -> tuple[bool, bool]:
        covered = (np.minimum(stop, high) - np.maximum(start, low)).clip(0).prod(1).sum()
        return covered < (high - low).prod(), covered == 0

    pieces = itertools.product(
        *(blocks.intervals(b[position]) for blocks, b in zip(tiles.blocks, tiles.block))
    )
    low, high = next(box for piece in pieces if is_short(*(box := np.array(piece).reshape(-1, 2).T))[0])
    while not is_short(low, high)[1]:
        edges = np.vstack([start, stop])
        row, dim = np.argwhere((low < edges) & (edges < high))[0]
        below = np.where(np.arange(len(low)) == dim, edges[row], high)
        if is_short(low, below)[0]:
            high = below
        else:
            low = np.where(np.arange(len(low)) == dim, edges[row], low)
    return box_text(low, high)
