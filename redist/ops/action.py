"""What one rank does in one step: the form that the simulator and the back ends run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from redist.layout.overlap import Overlap, expand

Shape = tuple[int, ...]
Side = slice | np.ndarray


@dataclass(frozen=True, eq=False, slots=True)
class Message:
    """`buffer[index]`, of shape `shape`, goes to or comes from `peer`, which may be the rank itself."""

    peer: int
    index: tuple[Any, ...]
    shape: Shape

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Action:
    """View the old buffer as `old_view` and send from it; receive into a new buffer viewed as `new_view`.

    The new buffer's real shape is `shape`. A view is None where the rank has no such buffer.
    Messages between two ranks match in order.

    A collective has one send and one receive for each member of `group`, in that order, each padded
    to `padded` elements on the wire; with `reduce`, the receives are combined, not laid side by side.
    An all-reduce has no messages: it combines the group's whole buffers.

    What no message covers holds the identity of the reduction `fill`. Last, all is multiplied by `scale`.
    """

    op: str
    rank: int
    old_view: Shape | None
    new_view: Shape | None
    shape: Shape | None
    sends: tuple[Message, ...] = ()
    receives: tuple[Message, ...] = ()
    group: tuple[int, ...] = ()
    padded: int = 0
    reduce: str | None = None
    fill: str | None = None
    scale: Fraction = Fraction(1)


def buffer_side(starts: np.ndarray, widths: np.ndarray) -> tuple[Side, int]:
    """Runs of one dimension of a buffer as an index, a slice if they touch, and its length."""
    length = int(widths.sum())
    if (starts[1:] == (starts + widths)[:-1]).all():
        first = int(starts[0]) if len(starts) else 0
        return slice(first, first + length), length
    return expand(starts, widths)[0], length


def message(peer: int, sides: Sequence[tuple[Side, int]]) -> Message:
    index = tuple([side for side, _ in sides])
    if sum([type(side) is not slice for side in index]) > 1:
        index = np.ix_(*(np.r_[side] for side in index))
    return Message(peer, index, tuple([length for _, length in sides]))


def shared_messages(overlap: Overlap, old: Any, new: Any, *, sending: bool) -> tuple[Message, ...]:
    """What each old position has for each new position, as the sender or as the receiver sees it."""
    old, new = np.broadcast_arrays(np.atleast_1d(old), new)
    columns = []
    for along, old_block, new_block in zip(overlap.dimensions, overlap.old.block, overlap.new.block):
        found = along.find(old_block[old], new_block[new]).tolist()
        place = along.interval_in_old if sending else along.interval_in_new
        widths = along.interval_stop - along.interval_start
        sides: dict[int, tuple[Side, int]] = {-1: (slice(0, 0), 0)}
        for pair in set(found) - {-1}:
            intervals = slice(along.first_interval[pair], along.first_interval[pair + 1])
            sides[pair] = buffer_side(place[intervals], widths[intervals])
        columns.append([sides[pair] for pair in found])
    peers = overlap.new.ranks[new] if sending else overlap.old.ranks[old]
    return tuple([message(peer, row) for peer, *row in zip(peers.tolist(), *columns)])
