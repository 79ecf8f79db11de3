"""A tensor cut into places: the digits of an element's index that an atom can hold.

Cutting 8 rows over 4 devices puts the first two binary digits of the row number on two atoms. Any
set of places that do not clash describes a way to cut the tensor, under a suitable view. Sets of
places are bit masks.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from redist.layout import Layout
from redist.layout.blocks import PLAIN, Blocks, Cut, Segment
from redist.layout.mesh import is_chain
from redist.layout.tiles import matching_dimensions


class Dimension(NamedTuple):
    """A dimension of a view, with the places that cut it, major first."""

    length: int
    places: tuple[int, ...] = ()
    cut: Cut = PLAIN


class EvenSpan:
    """Neighbouring dimensions, flattened, that both ends cut evenly.

    A place of `size` parts cuts the span after it has been cut into `above` parts.
    """

    def __init__(self, length: int, reshaped: bool) -> None:
        self.length, self.reshaped = length, reshaped
        self.places: dict[tuple[int, int], int] = {}  # by (above, size)
        self.mask = 0

    def runs(self, mask: int) -> list[tuple[int, int, tuple[int, ...]]]:
        """The unbroken runs of places in a mask: where each begins and ends, and its places."""
        runs: list[tuple[int, int, tuple[int, ...]]] = []
        for (above, size), place in sorted(item for item in self.places.items() if mask >> item[1] & 1):
            begin, _, places = runs.pop() if runs and runs[-1][1] == above else (above, 0, ())
            runs.append((begin, above * size, (*places, place)))
        return runs

    def gaps(self, mask: int, bottom: int) -> list[tuple[int, int]]:
        """Where each stretch that a mask leaves uncut begins and ends, down to `bottom`."""
        edges = [1, *(edge for begin, end, _ in self.runs(mask) for edge in (begin, end)), bottom]
        return list(zip(edges[::2], edges[1::2]))

    def view(self, mask: int, other: int) -> list[Dimension] | None:
        """Dimensions that start with each run of both masks; None if they must agree and cannot."""
        edges = {1, self.length} | {begin for m in (mask, other) for begin, _, _ in self.runs(m)}
        for m in (mask, other):
            if not is_chain(
                edges.union(*({a, a * n} for (a, n), place in self.places.items() if m >> place & 1))
            ):
                return self.view(mask, mask) if self.reshaped else None
        held = sorted(item for item in self.places.items() if mask >> item[1] & 1)
        return [
            Dimension(high // low, tuple([place for (above, _), place in held if low <= above < high]))
            for low, high in itertools.pairwise(sorted(edges))
        ] or [Dimension(1)]


class UnevenSpan:
    """Neighbouring dimensions that some end cuts unevenly. Only the ways listed in `forms` exist."""

    def __init__(self, length: int) -> None:
        self.forms = {0: [Dimension(length)]}
        self.largest = {0: length}
        self.mask = 0
        self.shares_heads = False

    def view(self, mask: int, other: int) -> list[Dimension]:
        if mask & self.mask:
            return self.forms[mask & self.mask]
        return [Dimension(dimension.length) for dimension in self.forms[other & self.mask]]


class Places:
    """The places of a problem. `ends[e][dim]` lists those that cut a dimension of the source or target."""

    def __init__(
        self, layouts: tuple[Layout, Layout], primes: Sequence[Sequence[Sequence[int]]], needed: Counter[int]
    ) -> None:
        """`primes[e][dim]` are the sizes of a dimension's atoms; `needed` counts the spare places to find."""
        self.sizes: list[int] = []
        self.clashes: list[int] = []
        self.spans: list[EvenSpan | UnevenSpan] = []
        self.ends: list[list[list[int]]] = [[[] for _ in layout.shape] for layout in layouts]
        self.spare: list[int] = []
        self.elements = math.prod(layouts[0].shape)
        for runs in matching_dimensions(layouts[0].shape, layouts[1].shape):
            even = all(layout._is_even(dim) for layout, run in zip(layouts, runs) for dim in run)
            self.spans.append((self._even_span if even else self._uneven_span)(layouts, runs, primes))
        self.uneven = [span for span in self.spans if isinstance(span, UnevenSpan)]
        self._add_spares(needed.copy())
        self.interchangeable = sum(1 << place for place, clash in enumerate(self.clashes) if not clash)
        self.uneven_mask = sum(span.mask for span in self.uneven)
        self.interchangeable &= ~self.uneven_mask
        self._views: dict[tuple[int, int, int], list[Dimension] | None] = {}
        self._tiles: dict[int, int] = {}
        self._runs: dict[int, list[tuple[int, ...]]] = {}

    def _new_place(self, span: EvenSpan | UnevenSpan, size: int) -> int:
        span.mask |= 1 << len(self.sizes)
        self.sizes.append(size)
        self.clashes.append(0)
        return len(self.sizes) - 1

    def _even_place(self, span: EvenSpan, above: int, size: int) -> int:
        if (above, size) not in span.places:
            place = self._new_place(span, size)
            for (other_above, other_size), other in span.places.items():
                if other_above % (above * size) and above % (other_above * other_size):
                    self.clashes[place] |= 1 << other
                    self.clashes[other] |= 1 << place
            span.places[above, size] = place
        return span.places[above, size]

    def _even_span(
        self, layouts: Sequence[Layout], runs: Sequence[range], primes: Sequence[Sequence[Sequence[int]]]
    ) -> EvenSpan:
        span = EvenSpan(
            math.prod([layouts[0].shape[dim] for dim in runs[0]]), any(len(run) != 1 for run in runs)
        )
        for end, run in enumerate(runs):
            before = 1
            for dim in run:
                above = before
                for size in primes[end][dim]:
                    self.ends[end][dim].append(self._even_place(span, above, size))
                    above *= size
                before *= layouts[end].shape[dim]
        return span

    def _uneven_span(
        self, layouts: Sequence[Layout], runs: Sequence[range], primes: Sequence[Sequence[Sequence[int]]]
    ) -> UnevenSpan:
        """Each end's cut, and its coarser forms; the ends share places as long as their cut points agree."""
        span = UnevenSpan(math.prod([layouts[0].shape[dim] for dim in runs[0]]))
        span.shares_heads = any(
            end._blocks[dim].shares_heads for end, run in zip(layouts, runs) for dim in run
        )
        known: dict[tuple[object, ...], int] = {}
        for end, (layout, run) in enumerate(zip(layouts, runs)):
            whole = span.shares_heads or any(len(run) != 1 for run in runs)
            form, largest, mask = (
                [Dimension(layout.shape[dim]) for dim in run],
                [layout.shape[dim] for dim in run],
                0,
            )
            for at, dim in enumerate(run):
                sizes, places = tuple(primes[end][dim]), self.ends[end][dim]
                for depth in range(1, len(sizes) + 1):
                    blocks, cut = _coarser(layout, dim, math.prod(sizes if whole else sizes[:depth]))
                    key = (
                        mask,
                        sizes if whole else sizes[:depth],
                        cut,
                        len(run) != 1 and end,
                        len(runs[1 - end]) != 1 and end,
                    )
                    if key not in known:
                        known[key] = self._new_place(span, sizes[depth - 1])
                    places.append(known[key])
                    mask |= 1 << known[key]
                    form[at], largest[at] = Dimension(layout.shape[dim], tuple(places), cut), blocks.largest
                    if not whole:
                        span.forms[mask], span.largest[mask] = list(form), math.prod(largest)
            if mask:
                span.forms[mask], span.largest[mask] = form, math.prod(largest)
        return span

    def _add_spares(self, needed: Counter[int]) -> None:
        """Places that neither end uses. Most lie below all of a span's places, where they clash with none."""
        at_ends = [sum(1 << place for places in end for place in places) for end in self.ends]
        even = [span for span in self.spans if isinstance(span, EvenSpan)]
        even.sort(key=lambda span: bool((at_ends[0] ^ at_ends[1]) & span.mask))  # these need no new view
        below = [math.lcm(*[above * size for above, size in span.places]) for span in even]
        gaps = [
            (span, low, high)
            for span, bottom in zip(even, below)
            if span.reshaped or any(self.clashes[place] for place in span.places.values())
            for mask in at_ends
            for low, high in span.gaps(mask, bottom)
        ]
        lacking = needed.copy()
        for span, bottom in zip(even, below):
            self._fill_gap(span, bottom, span.length, lacking)
        for span, low, high in gaps:  # these fit only beside one end's places
            self._fill_gap(span, low, high, needed.copy())

    def _fill_gap(self, span: EvenSpan, above: int, end: int, lacking: Counter[int]) -> None:
        for prime in sorted(lacking):
            while lacking[prime] > 0 and end % (above * prime) == 0:
                if (above, prime) not in span.places:
                    self.spare.append(self._even_place(span, above, prime))
                    lacking[prime] -= 1
                above *= prime

    def tile(self, mask: int) -> int:
        """The elements of the largest tile when some places are held; 0 if they cannot all be."""
        tile = self._tiles.get(mask)
        if tile is None:
            tile, rest = self.elements, mask
            for span in self.uneven:
                tile = tile // span.largest[0] * span.largest.get(mask & span.mask, 0)
                rest &= ~span.mask
            while rest:
                place = rest.bit_length() - 1
                rest ^= 1 << place
                tile = 0 if self.clashes[place] & mask else tile // self.sizes[place]
            self._tiles[mask] = tile
        return tile

    def view(self, mask: int, other: int) -> list[Dimension] | None:
        """The dimensions in which to write `mask`, in a step from or to `other`; None if there are none."""
        dimensions: list[Dimension] = []
        for number, span in enumerate(self.spans):
            key = (number, mask & span.mask, other & span.mask)
            if key not in self._views:
                self._views[key] = span.view(*key[1:])
            if (view := self._views[key]) is None:
                return None
            dimensions += view
        return dimensions

    def share_a_view(self, first: int, second: int) -> bool:
        """Whether two sets of places can be written in one shape."""
        views = self.view(first, second), self.view(second, first)
        return None not in views and len({tuple(d.length for d in view or ()) for view in views}) == 1

    def same_cut(self, first: int, second: int) -> bool:
        """Whether two sets of places give the same tiles, as 2 then 3 parts and 3 then 2 parts do."""
        if first == second or self.tile(first) != self.tile(second):
            return first == second
        return all(
            [run[:2] for run in span.runs(first)] == [run[:2] for run in span.runs(second)]
            if isinstance(span, EvenSpan)
            else first & span.mask == second & span.mask
            for span in self.spans
        )

    def runs(self, mask: int) -> list[tuple[int, ...]]:
        """The places of a mask as runs, each of which can be the minor end of one dimension."""
        runs = self._runs.get(mask)
        if runs is None:
            runs = self._runs[mask] = []
            for span in self.spans:
                if isinstance(span, EvenSpan):
                    runs += [places for _, _, places in span.runs(mask)]
                else:
                    held = (
                        tuple(p for p in places if (mask & span.mask) >> p & 1)
                        for end in self.ends
                        for places in end
                    )
                    runs += filter(None, dict.fromkeys(held))
        return runs


def _coarser(layout: Layout, dim: int, count: int) -> tuple[Blocks, Cut]:
    """A dimension with its blocks joined into `count`, and a cut that says so whatever the axes and rule."""
    fine = layout._blocks[dim]
    step = fine.count // count
    blocks = Blocks(fine.length, fine.start[::step], fine.stop[step - 1 :: step])
    segments = tuple(
        Segment(size, heads if heads and heads < count else None) for size, heads in layout._cut(dim).segments
    )
    columns = [at for at, (_, heads) in enumerate(segments or [Segment(fine.length)]) if not heads]
    points = np.ravel(blocks.start[1:, columns].T).tolist()
    if not segments and points == [min(k * -(-fine.length // count), fine.length) for k in range(1, count)]:
        return blocks, PLAIN
    return blocks, Cut(tuple(points), 1, segments)
