"""Cuts a model into parcels: boxes that each rank holds whole or not at all, before and after."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from redist.base.dtypes import ITEMSIZE
from redist.errors import RedistError
from redist.layout import Layout, rank_array
from redist.layout.overlap import Overlap, expand
from redist.layout.tiles import Tiles
from redist.model.groups import Group
from redist.model.moves import MAX_MOVES, Boxes, joined


class Claims(NamedTuple):
    """Which ranks hold, or want, which parcels."""

    parcel: np.ndarray
    rank: np.ndarray


class Parcels(NamedTuple):
    """A parcel is one box of all the tensors of a group. `boxes` has an entry for each group."""

    boxes: tuple[Boxes, ...]
    group: np.ndarray
    box: np.ndarray
    nbytes: np.ndarray
    held: Claims
    wanted: Claims

    @property
    def ranks(self) -> np.ndarray:
        return np.union1d(self.held.rank, self.wanted.rank)


def parcels_of(groups: Sequence[Group]) -> Parcels:
    grids: dict[Any, tuple[Boxes, Claims, Claims]] = {}  # stages and experts differ only in their ranks
    boxes, rows, held, wanted = [], [], [], []
    parcels = claims = 0
    for number, group in enumerate(groups):
        form = tuple((end.mesh.names, end.mesh.sizes, end._key[1:]) for end in (group.source, group.target))
        if form not in grids:
            grids[form] = _grid(group.source, group.target)
        cells, old, new = grids[form]
        _check_count(claims := claims + len(old.parcel) + len(new.parcel))
        count = len(cells.start)
        nbytes = cells.shape.prod(1) * len(group.names) * ITEMSIZE[group.dtype]
        boxes.append(cells)
        rows.append((np.full(count, number), np.arange(count), nbytes))
        held.append((old.parcel + parcels, rank_array(group.source.mesh)[old.rank]))
        wanted.append((new.parcel + parcels, rank_array(group.target.mesh)[new.rank]))
        parcels += count
    owner, box, nbytes = joined(rows, 3)
    return Parcels(tuple(boxes), owner, box, nbytes, Claims(*joined(held, 2)), Claims(*joined(wanted, 2)))


def _check_count(claims: int) -> None:
    if claims > MAX_MOVES:
        raise RedistError(
            f"the layouts cut the model into more than the limit of {MAX_MOVES:,} pieces; plan it in parts"
        )


def _grid(source: Layout, target: Layout) -> tuple[Boxes, Claims, Claims]:
    """The cells between the cut points of both layouts, and the positions that hold each in either."""
    overlap = Overlap(source, target)
    _check_count(int(overlap.fan.sum()))
    edges = [
        np.unique(np.concatenate([old.start, old.stop, new.start, new.stop], axis=None))
        for old, new in zip(overlap.old.blocks, overlap.new.blocks)
    ]
    counts = [len(points) - 1 for points in edges]
    start, shape = np.zeros((2, math.prod(counts), len(edges)), np.int64)
    for dim, cell in enumerate(np.indices(counts)):
        start[:, dim], shape[:, dim] = edges[dim][cell.ravel()], np.diff(edges[dim])[cell.ravel()]
    return Boxes(start, shape), _cells_held(overlap.old, edges), _cells_held(overlap.new, edges)


def _cells_held(tiles: Tiles, edges: Sequence[np.ndarray]) -> Claims:
    position = np.arange(len(tiles.ranks))
    cell = np.zeros_like(position)
    for blocks, block, points in zip(tiles.blocks, tiles.block, edges):
        first, last = (np.searchsorted(points, end[block[position]]) for end in (blocks.start, blocks.stop))
        _check_count(int((last - first).sum()))
        inner, interval = expand(first.ravel(), (last - first).ravel())
        row = interval // first.shape[1]
        position, cell = position[row], cell[row] * (len(points) - 1) + inner
    return Claims(cell, position)
