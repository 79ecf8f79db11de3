"""`ModelPlan.program`'s view of a rank's rounds: slices of its own source and target tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from redist.base.dtypes import ITEMSIZE
from redist.program import Copy, Message, Part, Program
from redist.program.parts import unravel


@dataclass(frozen=True, slots=True)
class TensorSlice:
    """`tensor[index]` of the rank's own source or target tensor `name`; `side` says which."""

    side: str
    name: str
    index: tuple[slice, ...]
    nbytes: int


class SlicedMessage(NamedTuple):
    """The bytes of its parts, end to end."""

    peer: int
    parts: tuple[TensorSlice, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class SlicedRound(NamedTuple):
    """At most one message to and one from each peer, and local copies as (from, to)."""

    sends: tuple[SlicedMessage, ...]
    receives: tuple[SlicedMessage, ...]
    copies: tuple[tuple[TensorSlice, TensorSlice], ...]


def sliced_rounds(program: Program) -> tuple[SlicedRound, ...]:
    def sliced(part: Part) -> TensorSlice:
        side, _, name = part.buffer.partition("/")
        index = tuple(slice(at, at + n) for at, n in zip(unravel(part.offset, part.strides), part.shape))
        return TensorSlice(side, name, index, part.elements * ITEMSIZE[program.buffers[part.buffer].dtype])

    def messages(given: tuple[Message, ...]) -> tuple[SlicedMessage, ...]:
        return tuple(SlicedMessage(peer, tuple(map(sliced, parts))) for peer, parts, _ in given)

    return tuple(
        SlicedRound(
            messages(round_.sends),
            messages(round_.receives),
            tuple(
                (sliced(work.source), sliced(work.target)) for work in round_.work if isinstance(work, Copy)
            ),
        )
        for round_ in program.rounds
    )
