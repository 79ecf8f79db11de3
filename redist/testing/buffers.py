"""A rank's buffer without its values: which elements lie where, and which partial terms each sums."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from redist.layout import Layout
from redist.testing.patches import (
    ELEMENT,
    LAST,
    PLACE,
    Axis,
    Patch,
    clipped,
    divided,
    merged,
    side_by_side,
)
from redist.verify.regions import box_text, fault

Shape = tuple[int, ...]
Terms = frozenset[tuple[int, Fraction | int]]  # each source term, and its weight


class Buffer(NamedTuple):
    shape: Shape
    patches: tuple[Patch, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def holds(self, element: int) -> bool:
        return any(clipped(self.patches, ELEMENT, element, element + 1))


def tile_of(layout: Layout, rank: int) -> Buffer:
    shape, terms = layout.local_shape(rank), frozenset({(layout.term(rank), 1)})
    steps = list(zip(_strides(shape), _strides(layout.shape)))
    patches = [
        Patch(
            tuple(sum(s.start * step[c] for s, step in zip(sides, steps)) for c, sides in enumerate(corner)),
            tuple(Axis(step, s.stop - s.start) for s, step in zip(corner[0], steps) if s.stop - s.start > 1),
            terms,
        )
        for corner in ((piece.local, piece.box) for piece in layout.pieces(rank))
    ]
    return Buffer(shape, merged(patches))


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _resized(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _window(buffer: Buffer, dim: int, start: int, stop: int, length: int, to: int) -> Iterator[Patch]:
    """The rows from `start` to `stop` of a dimension, laid from `to` on in one of size `length`."""
    inner = math.prod(buffer.shape[dim + 1 :])
    for row in clipped(
        divided(buffer.patches, PLACE, buffer.shape[dim] * inner), PLACE, start * inner, stop * inner
    ):
        placed = row.mapped(lambda point: (point[PLACE] + point[LAST] * length * inner, point[ELEMENT]))
        yield placed.moved(PLACE, (to - start) * inner)


def sliced(buffer: Buffer, dim: int, start: int, stop: int) -> Buffer:
    if stop - start == buffer.shape[dim]:
        return buffer
    patches = _window(buffer, dim, start, stop, stop - start, 0)
    return Buffer(_resized(buffer.shape, dim, stop - start), merged(patches))


def joined(buffers: Sequence[Buffer], dim: int) -> Buffer:
    """Buffers of one shape, end to end."""
    each, shape = buffers[0].shape[dim], buffers[0].shape
    length = each * len(buffers)
    patches = (p for n, buffer in enumerate(buffers) for p in _window(buffer, dim, 0, each, length, n * each))
    return Buffer(_resized(shape, dim, length), merged(patches))


def parts(buffer: Buffer, dim: int, count: int) -> list[Buffer]:
    each = buffer.shape[dim] // count
    return [sliced(buffer, dim, n * each, (n + 1) * each) for n in range(count)]


def transposed(buffers: Sequence[Buffer], split: int, concat: int) -> list[Buffer]:
    """An all-to-all, as one gather and a slice for each member, so that no work is done for each pair."""
    count, shape = len(buffers), buffers[0].shape
    if split != concat:
        return parts(joined(buffers, concat), split, count)
    view = (math.prod(shape[:split]), count, math.prod(shape[split:]) // count)
    return [b._replace(shape=shape) for b in transposed([b._replace(shape=view) for b in buffers], 1, 2)]


def lined_up(buffers: Sequence[Buffer], ranks: Sequence[int], shape: Shape) -> list[Patch]:
    """The elements that all buffers hold at the same places; a patch's `terms` lists each buffer's."""
    patches = [patch._replace(terms=(patch.terms,)) for patch in buffers[0].patches]
    for buffer, rank in zip(buffers[1:], ranks[1:]):
        pairs, patches = side_by_side(patches, buffer.patches), []
        for patch, terms in pairs:
            if wrong := differing(patch):
                mine, theirs = regions(wrong, shape)
                raise fault(ranks[0], f"reduces {mine} with another region, {theirs} of rank {rank}")
            patches.append(patch.mapped(lambda point: point[:2])._replace(terms=(*patch.terms, terms)))
    return patches


def reduced(buffers: Sequence[Buffer], ranks: Sequence[int], reduce: str, shape: Shape) -> Buffer:
    patches = []
    for patch in lined_up(buffers, ranks, shape):
        weights: Counter[int] = Counter()
        for terms in patch.terms:
            weights.update(dict(terms))
        if reduce == "mean":
            total: Terms = frozenset((t, Fraction(weight, len(buffers))) for t, weight in weights.items())
        elif reduce in ("sum", "prod"):
            total = frozenset(weights.items())
        else:  # a repeat changes no maximum, minimum, and or or
            total = frozenset((term, 1) for term in weights)
        for term in sorted(term for term, weight in total if weight > 1):
            holders = [str(rank) for rank, terms in zip(ranks, patch.terms) if term in dict(terms)]
            raise fault(
                ranks[0],
                f"has term {term} of {regions(patch, shape)[0]} counted twice: "
                f"ranks {' and '.join(holders[:2])} both hold it",
            )
        patches.append(patch._replace(terms=total))
    return Buffer(buffers[0].shape, merged(patches))


def differing(patch: Patch) -> Patch | None:
    """Of a patch from `side_by_side`, a part at all of whose points the two elements differ."""
    unlike = [axis for axis, (step, _) in enumerate(patch.axes) if step[1] != step[2]]
    if patch.first[1] == patch.first[2]:
        if not unlike:
            return None
        patch = patch.part(unlike[-1], 1, 1)
    return patch._replace(axes=tuple(axis for axis in patch.axes if axis.step[1] == axis.step[2]))


def regions(patch: Patch, shape: Shape) -> list[str]:
    """For each element coordinate, a box of the tensor: together, one large part of the patch."""
    count = len(patch.first) - 1
    patch = patch.mapped(lambda point: point[1:])
    for coordinate in range(count):
        for stride in _strides(shape):
            patch = max(divided([patch], coordinate, stride), key=lambda part: part.size)
    patch = patch.mapped(lambda point: point[count:])
    sides = [1] * len(shape)
    for step, size in sorted(patch.axes):
        for dim, side in enumerate(sides):
            if step == tuple(side * (d == dim) for d in range(len(shape))) * count:
                sides[dim] *= size
    starts = [patch.first[n * len(shape) :][: len(shape)] for n in range(count)]
    return [box_text(start, map(sum, zip(start, sides))) for start in starts]
