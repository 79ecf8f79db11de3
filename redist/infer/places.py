"""A tensor cut into places: the digits of an element's index that an atom can hold.

Cutting 8 rows over 4 devices puts the first two binary digits of the row number on two atoms. Any
set of places that do not clash describes a way to cut the tensor, under a suitable view. Sets of
places are bit masks.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Sequence

from redist.infer.spans import Dimension, EvenSpan, UnevenSpan
from redist.layout import Layout, blocks_of, is_even
from redist.layout.tiles import matching_dimensions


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
        self._needed = needed
        self._finer: list[int] = []
        self.elements = math.prod(layouts[0].shape)
        for runs in matching_dimensions(layouts[0].shape, layouts[1].shape):
            even = all(is_even(layout, dim) for layout, run in zip(layouts, runs) for dim in run)
            self.spans.append((self._even_span if even else self._uneven_span)(layouts, runs, primes))
        self.uneven = [span for span in self.spans if isinstance(span, UnevenSpan)]
        self._add_spares(needed)
        self.spare += self._finer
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
        span = UnevenSpan(math.prod([layouts[0].shape[dim] for dim in runs[0]]), self._new_place)
        shares_heads = any(blocks_of(end)[dim].shares_heads for end, run in zip(layouts, runs) for dim in run)
        for end, (layout, run) in enumerate(zip(layouts, runs)):
            if shares_heads or any(len(run) != 1 for run in runs):
                self.ends[end][run.start : run.stop] = span.add_whole(layout, run, primes[end])
                continue
            own = primes[end][run[0]]
            # Only a reduction has a use for finer cuts of the source.
            finer = sorted((self._needed - Counter(own)).elements()) if layout.unreduced and not end else []
            chain = span.add_chain(layout, run[0], own, finer)
            self.ends[end][run[0]] = chain[: len(own)]
            self._finer += chain[len(own) :]
        for place in (place for place in range(len(self.sizes)) if span.mask >> place & 1):
            beside = functools.reduce(operator.or_, (form for form in span.forms if form >> place & 1))
            self.clashes[place] = span.mask & ~beside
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
                    held = mask & span.mask
                    chains = (
                        d.places for form, view in span.forms.items() for d in view if form & held == held
                    )
                    runs += filter(
                        None, dict.fromkeys(tuple(p for p in chain if held >> p & 1) for chain in chains)
                    )
        return runs
