"""What one rank does in each round of a model plan: the form that back ends run."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from redist.base.dtypes import ITEMSIZE
from redist.layout.tiles import Tiles
from redist.model.groups import Group
from redist.model.moves import Boxes, Moves

Index = tuple[slice, ...]


@dataclass(frozen=True, slots=True)
class Part:
    """`tensor[index]` of the rank's own source or target tensor `name`; `side` says which."""

    side: str
    name: str
    index: Index
    nbytes: int


class Message(NamedTuple):
    """The bytes of its parts, end to end."""

    peer: int
    parts: tuple[Part, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class Round(NamedTuple):
    """At most one message to and one from each peer, and local copies as (from, to)."""

    sends: tuple[Message, ...]
    receives: tuple[Message, ...]
    copies: tuple[tuple[Part, Part], ...]


def rank_program(
    groups: Sequence[Group], boxes: Sequence[Boxes], moves: Moves, rounds: int, rank: int
) -> tuple[Round, ...]:
    sends, receives = ([defaultdict[int, list[Part]](list) for _ in range(rounds)] for _ in range(2))
    mine = moves.take((moves.sender == rank) | (moves.receiver == rank))
    for group, cells, own in zip(groups, boxes, mine.by_group(len(groups))):
        if not len(own.box):
            continue
        cells = cells.take(own.box)
        tiles = {"source": Tiles(group.source), "target": Tiles(group.target)}
        from_source = cells.held_by(tiles["source"], own.sender).tolist()
        corner = {side: _corners(tiles[side], rank, cells) for side in tiles}
        rows = zip(np.column_stack(own[2:]).tolist(), cells.shape.tolist())
        for row, ((first, elements, when, sender, receiver), shape) in enumerate(rows):
            span = (shape, first, first + elements)
            if sender == rank:
                side = "source" if from_source[row] else "target"
                sends[when][receiver] += _parts(group, side, corner[side][row], *span)
            if receiver == rank:
                receives[when][sender] += _parts(group, "target", corner["target"][row], *span)
    program = []
    for out, into in zip(sends, receives):
        copies = tuple(zip(out.pop(rank, ()), into.pop(rank, ())))
        program.append(Round(_messages(out), _messages(into), copies))
    return tuple(program)


def _messages(parts: dict[int, list[Part]]) -> tuple[Message, ...]:
    return tuple(Message(peer, tuple(parts[peer])) for peer in sorted(parts))


def _corners(tiles: Tiles, rank: int, boxes: Boxes) -> list[list[int]]:
    """Where each box begins in a rank's buffer, if the rank holds it."""
    position, corners = tiles.positions(np.array(rank)), np.zeros_like(boxes.start)
    for dim, (blocks, block) in enumerate(zip(tiles.blocks, tiles.block)):
        corners[:, dim] = blocks.held_below(block[position], boxes.start[:, dim])
    return corners.tolist()


def _parts(
    group: Group, side: str, corner: list[int], shape: list[int], first: int, stop: int
) -> Iterator[Part]:
    for tensors, *sides in _runs([0, *corner], [len(group.names), *shape], first, stop):
        index = tuple(sides)
        nbytes = math.prod(run.stop - run.start for run in index) * ITEMSIZE[group.dtype]
        for name in group.names[tensors]:
            yield Part(side, name, index, nbytes)


def _runs(corner: list[int], shape: list[int], first: int, stop: int) -> Iterator[Index]:
    """The elements `first:stop` of a box, counted row by row, as a few boxes in that order."""
    inner = math.prod(shape[1:])
    while first < stop:
        row, offset = divmod(first, inner)
        at = corner[0] + row
        if rows := 0 if offset else (stop - first) // inner:
            yield (
                slice(at, at + rows),
                *(slice(low, low + size) for low, size in zip(corner[1:], shape[1:])),
            )
            first += rows * inner
        else:
            for index in _runs(corner[1:], shape[1:], offset, min(inner, stop - row * inner)):
                yield (slice(at, at + 1), *index)
            first = (row + 1) * inner
