"""Strided sets of elements, so that following a buffer costs the same at any size.

A patch is a grid of points, each with a few coordinates that grow evenly along the grid's axes. In a
buffer, a point has two: its flat PLACE in the buffer, and the flat number of the tensor's ELEMENT that
lies there. A reshape therefore changes nothing, and all else is `divided` and `clipped`, which cut a
patch only where a quotient would carry or a bound falls inside it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from redist.errors import RedistError

PLACE, ELEMENT, LAST = 0, 1, -1
MAX_PATCHES = 2**16

Point = tuple[int, ...]


class Axis(NamedTuple):
    step: Point  # never negative
    size: int  # at least 2


class Patch(NamedTuple):
    """Axes are in falling order of place, and one step of each passes all of the later ones."""

    first: Point
    axes: tuple[Axis, ...]
    terms: Any

    @property
    def size(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    def reach(self, coordinate: int) -> int:
        return sum([step[coordinate] * (size - 1) for step, size in self.axes])

    def mapped(self, linear: Callable[[Point], Point]) -> Patch:
        axes = tuple([Axis(linear(step), size) for step, size in self.axes])
        return Patch(linear(self.first), axes, self.terms)

    def moved(self, coordinate: int, by: int) -> Patch:
        first = list(self.first)
        first[coordinate] += by
        return Patch(tuple(first), self.axes, self.terms)

    def part(self, axis: int, start: int, *sizes: int) -> Patch:
        """The points from `start` on along an axis, which becomes axes of the given sizes."""
        step, inner = self.axes[axis].step, math.prod(sizes)
        new = []
        for size in sizes:
            inner //= size
            if size > 1:
                new.append(Axis(tuple([inner * s for s in step]), size))
        first = tuple([at + start * s for at, s in zip(self.first, step)])
        return Patch(first, (*self.axes[:axis], *new, *self.axes[axis + 1 :]), self.terms)


def divided(patches: Iterable[Patch], coordinate: int, base: int) -> list[Patch]:
    """The same points, with a coordinate cut to its remainder and the quotient added as the last."""

    def split(point: Point) -> Point:
        parts = [*point, point[coordinate] // base]
        parts[coordinate % len(point)] %= base
        return tuple(parts)

    waiting, done = list(patches), []
    while waiting:
        patch = waiting.pop()
        carrying = [(s[coordinate], axis) for axis, (s, _) in enumerate(patch.axes) if s[coordinate] % base]
        reach = sum([step % base * (patch.axes[axis].size - 1) for step, axis in carrying])
        excess = patch.first[coordinate] % base + reach - (base - 1)
        if excess <= 0:
            done.append(patch.mapped(split))
            continue
        step, axis = max(carrying)
        size, period = patch.axes[axis].size, base // math.gcd(base, step)
        head = (size // period, period) if size > period else (max(1, size + -excess // (step % base)),)
        taken = math.prod(head)
        waiting.append(patch.part(axis, 0, *head))
        if taken < size:
            waiting.append(patch.part(axis, taken, size - taken))
        if len(done) > MAX_PATCHES:
            raise RedistError(
                f"the reshapes scatter a tile into more than the limit of {MAX_PATCHES:,} regions; "
                "check the programs on a smaller tensor"
            )
    return done


def clipped(patches: Iterable[Patch], coordinate: int, low: int, high: int) -> Iterator[Patch]:
    """The points whose coordinate is in `range(low, high)`."""
    for patch in patches:
        first, reach = patch.first[coordinate], patch.reach(coordinate)
        if low <= first and first + reach < high:
            yield patch
        elif max(low, first) < min(high, first + reach + 1):
            step, size, axis = max((s[coordinate], size, axis) for axis, (s, size) in enumerate(patch.axes))
            rest = reach - step * (size - 1)
            touching, inside, leaving, outside = (
                min(max(-((first - edge) // step), 0), size) for edge in (low - rest, low, high - rest, high)
            )
            leaving = max(inside, leaving)
            if inside < leaving:
                yield patch.part(axis, inside, leaving - inside)
            for row in (*range(touching, inside), *range(leaving, outside)):
                yield from clipped([patch.part(axis, row, 1)], coordinate, low, high)


def side_by_side(first: Sequence[Patch], second: Sequence[Patch]) -> Iterator[tuple[Patch, Any]]:
    """The points of one buffer, with the element that another has at the same place as a third
    coordinate, and that one's terms."""
    twins = {patch[:2]: patch for patch in second}
    for patch in first:
        if twin := twins.get(patch[:2]):
            yield patch.mapped(lambda point: (*point, point[ELEMENT])), twin.terms
            continue
        for other in second:
            for shared in _shared(patch, other):
                yield shared, other.terms


def _shared(patch: Patch, other: Patch) -> list[Patch]:
    start = other.first[PLACE]
    # The two new coordinates are the other's element, and the part of the place not yet accounted for.
    parts = [
        part.mapped(lambda point: (*point, 0, point[PLACE])).moved(2, other.first[ELEMENT]).moved(3, -start)
        for part in clipped([patch], PLACE, start, start + other.reach(PLACE) + 1)
    ]
    for (place_step, element_step), size in other.axes:
        parts = [
            part.mapped(lambda p: (*p[:2], p[2] + p[4] * element_step, p[3]))  # noqa: B023
            for part in clipped(divided(parts, 3, place_step), LAST, 0, size)
        ]
    return [part.mapped(lambda point: point[:3]) for part in clipped(parts, 3, 0, 1)]


def merged(patches: Iterable[Patch]) -> tuple[Patch, ...]:
    """The same points in few patches: evenly spaced patches of one form become one."""
    current = [_simplified(patch) for patch in patches]
    while len(current) > 1:
        alike = defaultdict(list)
        for patch in sorted(current, key=lambda patch: patch.first):
            alike[patch.axes, patch.terms].append(patch)
        fewer = [patch for row in alike.values() for patch in _stacked(row)]
        if len(fewer) == len(current):
            break
        current = fewer
    return tuple(current)


def _stacked(row: Sequence[Patch]) -> Iterator[Patch]:
    gaps = [tuple([b - a for a, b in zip(p.first, q.first)]) for p, q in zip(row, row[1:])]  # noqa: RUF007
    at = 0
    while at < len(row):
        patch, count = row[at], 1
        while at + count < len(row) and gaps[at + count - 1] == gaps[at] and min(gaps[at]) >= 0:
            count += 1
        if count > 1:
            axes = tuple(sorted([*patch.axes, Axis(gaps[at], count)], reverse=True))
            patch, count = (_simplified(patch._replace(axes=axes)), count) if _nest(axes) else (patch, 1)
        yield patch
        at += count


def _nest(axes: Sequence[Axis]) -> bool:
    reach = 0
    for step, size in reversed(axes):
        if step[PLACE] <= reach:
            return False
        reach += step[PLACE] * (size - 1)
    return True


def _simplified(patch: Patch) -> Patch:
    axes: list[Axis] = []
    for step, size in patch.axes:
        if axes and axes[-1].step == tuple([size * s for s in step]):
            size *= axes.pop().size
        axes.append(Axis(step, size))
    return Patch(patch.first, tuple(axes), patch.terms)
