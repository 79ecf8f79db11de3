"""What one rank does in each round of a model plan: the form that back ends run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from redist.base.dtypes import ITEMSIZE
from redist.layout.tiles import Tiles
from redist.model.groups import Group
from redist.model.moves import Boxes, Moves
from redist.ops.shared import box_parts
from redist.program import Buffer, Builder, Program, point_to_point
from redist.program.parts import run_boxes, unravel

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
) -> Program:
    buffers = {
        f"{side}/{name}": Buffer(layout.local_shape(rank), group.dtype)
        for group in groups
        for side, layout in (("source", group.source), ("target", group.target))
        if rank in layout.mesh.ranks
        for name in group.names
    }
    builder = Builder(buffers)
    mine = moves.take((moves.sender == rank) | (moves.receiver == rank))
    for group, cells, own in zip(groups, boxes, mine.by_group(len(groups))):
        cells = cells.take(own.box)
        tiles = {"source": Tiles(group.source), "target": Tiles(group.target)}
        from_source = cells.held_by(tiles["source"], own.sender).tolist()
        held = {s: box_parts(t, int(t.positions(np.array(rank))), s, *cells) for s, t in tiles.items()}
        for row, (first, elements, when, sender, receiver) in enumerate(np.column_stack(own[2:]).tolist()):
            ends = [(builder.sends, receiver, "source" if from_source[row] else "target")] * (sender == rank)
            for bag, peer, side in ends + [(builder.receives, sender, "target")] * (receiver == rank):
                box = held[side][row]
                for (at, *start), (count, *shape) in run_boxes(
                    [len(group.names), *box.shape], first, first + elements
                ):
                    for name in group.names[at : at + count]:
                        bag.add(when, peer, box.box(start, shape)._replace(buffer=f"{side}/{name}"))
    return builder.program(rounds)


def indexed_rounds(program: Program, rank: int) -> tuple[Round, ...]:
    def indexed(part: Any) -> Part:
        side, _, name = part.buffer.partition("/")
        index = tuple(slice(at, at + n) for at, n in zip(unravel(part.offset, part.strides), part.shape))
        return Part(side, name, index, part.elements * ITEMSIZE[program.buffers[part.buffer].dtype])

    return tuple(
        Round(
            tuple(Message(m.peer, tuple(map(indexed, m.parts))) for m in round_.sends),
            tuple(Message(m.peer, tuple(map(indexed, m.parts))) for m in round_.receives),
            tuple((indexed(copy[0]), indexed(copy.target)) for copy in round_.work),
        )
        for round_ in point_to_point(program, rank).rounds
    )
