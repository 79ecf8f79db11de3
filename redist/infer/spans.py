"""Spans: runs of dimensions that hold the same elements at both ends, and the ways to cut each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from redist.layout import Layout, blocks_of, cut_of
from redist.layout.blocks import PLAIN, Blocks, Cut, Segment
from redist.layout.mesh import is_chain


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
    """Neighbouring dimensions that some end cuts unevenly. Only the ways listed in `forms` exist.

    Each end's places form a chain, which can be held only from its start. The chains share places as
    long as their cut points agree.
    """

    def __init__(self, length: int, new_place: Callable[[UnevenSpan, int], int]) -> None:
        self.forms = {0: [Dimension(length)]}
        self.largest = {0: length}
        self.mask = 0
        self._new_place = new_place
        self._known: dict[tuple[object, ...], int] = {}

    def view(self, mask: int, other: int) -> list[Dimension]:
        if mask:
            return self.forms[mask]
        return [Dimension(dimension.length) for dimension in self.forms[other]]

    def add_chain(self, layout: Layout, dim: int, primes: Sequence[int], spare: Sequence[int]) -> list[int]:
        """The places of a dimension's cut, then `spare` ones that cut each of its blocks again."""
        places: list[int] = []
        mask = 0
        for prime, (blocks, cut) in zip([*primes, *spare], _cuts_along(layout, dim, primes, spare)):
            if (mask, prime, cut) not in self._known:
                self._known[mask, prime, cut] = self._new_place(self, prime)
            places.append(self._known[mask, prime, cut])
            mask |= 1 << places[-1]
            self.forms[mask], self.largest[mask] = (
                [Dimension(blocks.length, tuple(places), cut)],
                blocks.largest,
            )
        return places

    def add_whole(self, layout: Layout, run: range, primes: Sequence[Sequence[int]]) -> list[list[int]]:
        """The places of each dimension of a run, which can be held only all together."""
        cuts = [_coarser(layout, dim, math.prod(primes[dim])) for dim in run]
        key = tuple((layout.shape[dim], tuple(primes[dim]), cut) for dim, (_, cut) in zip(run, cuts))
        places: list[list[int]] = [[] for _ in run]
        for at, dim in enumerate(run):
            for depth, prime in enumerate(primes[dim]):
                if (key, at, depth) not in self._known:
                    self._known[key, at, depth] = self._new_place(self, prime)
                places[at].append(self._known[key, at, depth])
        if mask := sum(1 << place for held in places for place in held):
            self.forms[mask] = [Dimension(b.length, tuple(held), cut) for held, (b, cut) in zip(places, cuts)]
            self.largest[mask] = math.prod(blocks.largest for blocks, _ in cuts)
        return places


def _cuts_along(
    layout: Layout, dim: int, primes: Sequence[int], spare: Sequence[int]
) -> Iterator[tuple[Blocks, Cut]]:
    for depth in range(1, len(primes) + 1):
        yield _coarser(layout, dim, math.prod(primes[:depth]))
    blocks = blocks_of(layout)[dim]
    for prime in spare if blocks.start.shape[1] == 1 else ():
        edges = blocks.start + (blocks.stop - blocks.start) * np.arange(prime + 1) // prime
        blocks = Blocks(blocks.length, edges[:, :-1].reshape(-1, 1), edges[:, 1:].reshape(-1, 1))
        yield blocks, Cut(tuple(blocks.start[1:, 0].tolist()))


def _coarser(layout: Layout, dim: int, count: int) -> tuple[Blocks, Cut]:
    """A dimension with its blocks joined into `count`, and a cut that says so whatever the axes and rule."""
    fine = blocks_of(layout)[dim]
    step = fine.count // count
    blocks = Blocks(fine.length, fine.start[::step], fine.stop[step - 1 :: step])
    segments = tuple(
        Segment(size, heads if heads and heads < count else None)
        for size, heads in cut_of(layout, dim).segments
    )
    columns = [at for at, (_, heads) in enumerate(segments or [Segment(fine.length)]) if not heads]
    points = np.ravel(blocks.start[1:, columns].T).tolist()
    if not segments and points == [min(k * -(-fine.length // count), fine.length) for k in range(1, count)]:
        return blocks, PLAIN
    return blocks, Cut(tuple(points), 1, segments)
