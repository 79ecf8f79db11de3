"""`Plan.program`'s view of a step's rounds: numpy-style indices into an old and a new buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from redist.program import Fill, Part, Reduce, Round, Shape
from redist.program.parts import unravel


@dataclass(frozen=True, eq=False, slots=True)
class IndexedMessage:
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
    sends: tuple[IndexedMessage, ...] = ()
    receives: tuple[IndexedMessage, ...] = ()
    group: tuple[int, ...] = ()
    padded: int = 0
    reduce: str | None = None
    fill: str | None = None
    scale: Fraction = Fraction(1)


def action_fields(rounds: Sequence[Round]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for round_ in rounds:
        for key in ("sends", "receives"):
            fields[key] = tuple([_indexed(peer, *parts) for peer, parts, _ in getattr(round_, key)])
            if round_.call and round_.call.op != "all_reduce":
                fields[key] = tuple(map(_indexed, round_.call.group, getattr(round_.call, key)))
        if round_.call:
            fields |= {key: getattr(round_.call, key) for key in ("group", "padded", "reduce", "scale")}
        for work in round_.work:
            if isinstance(work, Fill | Reduce):
                fields |= {"fill": work.reduce} if isinstance(work, Fill) else {"scale": work.scale}
    return fields


def _indexed(peer: int, part: Part) -> IndexedMessage:
    corner, picks = unravel(part.offset, part.strides), part.picks or [None] * len(part.shape)
    index = tuple([slice(at, at + n) if p is None else p for at, n, p in zip(corner, part.shape, picks)])
    if sum([p is not None for p in picks]) > 1:
        index = np.ix_(*(np.r_[side] for side in index))
    return IndexedMessage(peer, index, part.shape)
