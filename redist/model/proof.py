"""Proves a model plan from its layouts, boxes and moves. It knows nothing of how they were chosen."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from redist.errors import WrongPlanError
from redist.layout.overlap import Overlap
from redist.model.groups import Group
from redist.model.moves import RANK_BITS, Boxes, Moves, staging, starts
from redist.verify.boxes import box_text, check_supplied, fault


def verify_moves(groups: Sequence[Group], boxes: Sequence[Boxes], moves: Moves, limit: int | None) -> None:
    """Raise WrongPlanError unless each target element arrives once, rightly, and within the limit."""
    for group, cells, own in zip(groups, boxes, moves.by_group(len(groups))):
        _GroupProof(group, cells, own).check()
    if limit is not None:
        staged = staging(moves, groups)
        for row in np.flatnonzero(staged.nbytes > limit):
            when, rank, nbytes = (int(column[row]) for column in staged)
            raise WrongPlanError(
                f"round {when + 1}: rank {rank} stages {nbytes} bytes, over the limit of {limit}",
                step=when + 1,
                rank=rank,
            )


class _GroupProof:
    """A delivery is all the moves of one box to one rank."""

    def __init__(self, group: Group, boxes: Boxes, moves: Moves) -> None:
        self.group, self.overlap = group, Overlap(group.source, group.target)
        self.moves = moves = moves.take(np.lexsort((moves.first, moves.receiver, moves.box)))
        self.boxes = boxes.take(moves.box)
        self.size = self.boxes.shape.prod(1)
        self.deliveries, self.heads = np.unique(moves.box << RANK_BITS | moves.receiver, return_index=True)

    def check(self) -> None:
        moves = self.moves
        for row in np.flatnonzero(~self.boxes.held_by(self.overlap.new, moves.receiver)):
            raise self._fault(row, moves.receiver[row], "is sent {}, which is not in its target")
        self._check_deliveries_are_whole()
        from_source = self.boxes.held_by(self.overlap.old, moves.sender)
        self._check_forwards(np.flatnonzero(~from_source))
        self._check_tiles_are_covered(from_source)

    def _fault(
        self, row: int | np.integer, rank: int, what: str, element: int | None = None
    ) -> WrongPlanError:
        """`what` a rank does with the box of a move, in the tensor that has the `element`."""
        element = self.moves.first[row] if element is None else element
        name = self.group.names[min(element // self.size[row], len(self.group.names) - 1)]
        start, when = self.boxes.start[row], int(self.moves.round[row]) + 1
        error = fault(rank, what.format(box_text(start, start + self.boxes.shape[row])))
        return WrongPlanError(f"round {when}: {name}: {error}", step=when, rank=error.rank)

    def _check_deliveries_are_whole(self) -> None:
        moves, whole = self.moves, self.size * len(self.group.names)
        stop = moves.first + moves.elements
        due = np.roll(stop, 1)
        due[self.heads] = 0
        for row in np.flatnonzero(stop > whole):
            raise self._fault(row, moves.receiver[row], "is sent more elements than {} has")
        for row in np.flatnonzero(moves.first != due):
            what = "lacks part of {}" if moves.first[row] > due[row] else "gets part of {} twice"
            raise self._fault(row, moves.receiver[row], what, min(moves.first[row], due[row]))
        tails = self.heads - 1
        for row in tails[stop[tails] < whole[tails]]:
            raise self._fault(row, moves.receiver[row], "lacks part of {}", stop[row])

    def _check_forwards(self, rows: np.ndarray) -> None:
        """Each of these moves sends only what its sender was sent in earlier rounds."""
        moves = self.moves
        key = moves.box[rows] << RANK_BITS | moves.sender[rows]
        delivery = np.searchsorted(self.deliveries, key).clip(max=len(self.deliveries) - 1)
        for row in rows[self.deliveries[delivery] != key]:
            raise self._fault(row, moves.sender[row], "sends {}, which it neither holds nor is sent")
        # Deliveries are whole and in order, so all their moves lie end to end on one line.
        line = starts(moves.elements)
        begin = line[self.heads[delivery]] + moves.first[rows]
        low = np.searchsorted(line, begin, side="right") - 1
        high = np.searchsorted(line, begin + moves.elements[rows])
        order = np.argsort(low)  # reduceat also walks the gaps between its ranges
        ranges = np.column_stack([low[order], high[order]]).ravel()
        arrived = np.maximum.reduceat(np.append(moves.round, 0), ranges)[::2]
        for row in rows[order][arrived >= moves.round[rows[order]]]:
            raise self._fault(row, moves.sender[row], "forwards part of {} before it has arrived")

    def _check_tiles_are_covered(self, from_source: np.ndarray) -> None:
        """With forwards followed back to the source, the deliveries are an exchange, checked as any other."""
        moves, overlap = self.moves, self.overlap
        origin = np.zeros(moves.box.max(initial=0) + 1, np.int64)
        origin[moves.box[from_source]] = overlap.old.positions(moves.sender[from_source])
        position = overlap.new.positions(moves.receiver[self.heads])
        order = np.argsort(position, kind="stable")
        by_position = np.split(
            self.heads[order], np.searchsorted(position[order], np.arange(1, len(overlap.own)))
        )
        proved = set()
        for at, rows in enumerate(by_position):
            case = (overlap.new.tile[at], moves.box[rows].tobytes())
            if case not in proved:
                start, shape = self.boxes.take(rows)
                try:
                    check_supplied(overlap, origin[moves.box[rows]], at, (start, start + shape))
                except WrongPlanError as error:
                    raise WrongPlanError(f"{self.group.names[0]}: {error}", rank=error.rank) from None
                proved.add(case)
