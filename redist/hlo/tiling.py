"""Shardings without a mesh, so that those written on different meshes compare and combine."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from redist.hlo.devices import grid_mesh, index_along
from redist.hlo.sharding import Sharding

Cut = tuple[int, ...]  # which block each device holds; empty where there is only one block


class Tiling(NamedTuple):
    """A cut for each dimension, and which partial term each device holds."""

    cuts: tuple[Cut, ...]
    terms: Cut = ()
    reduce: str = "sum"

    def local(self, dims: Sequence[int]) -> tuple[int, ...]:
        return tuple(size // blocks(cut) for size, cut in zip(dims, self.cuts))


def blocks(cut: Cut) -> int:
    return max(cut, default=0) + 1


def cut_along(sharding: Sharding, axes: Sequence[str]) -> Cut:
    cut = index_along(sharding.mesh, axes)
    return cut if any(cut) else ()


def joined(cuts: Iterable[Cut]) -> Cut:
    """One cut of several, major first."""
    whole: Cut = ()
    for cut in filter(None, cuts):
        count = blocks(cut)
        whole = tuple(major * count + minor for major, minor in zip(whole, cut)) or cut
    return whole


@lru_cache(maxsize=4096)
def independent(*cuts: Cut) -> bool:
    """Whether every combination of blocks falls to equally many devices, as with distinct axes of a mesh."""
    holders = Counter(zip(*filter(None, cuts)))
    return not holders or (len(holders) == math.prod(map(blocks, cuts)) and len(set(holders.values())) == 1)


@lru_cache(maxsize=4096)
def refines(fine: Cut, coarse: Cut) -> bool:
    """Whether each device's block under one cut lies inside its block under another."""
    ratio, left = divmod(blocks(fine), blocks(coarse))
    return not left and all(block // ratio == outer for block, outer in zip(fine, coarse))


def coarsened(cut: Cut, length: int) -> Cut:
    """The major part of a cut that divides `length`."""
    count = blocks(cut)
    ratio = count // math.gcd(count, length)
    return () if ratio == count else tuple(block // ratio for block in cut)


def tiling_of(sharding: Sharding) -> Tiling:
    terms = cut_along(sharding, sharding.unreduced)
    return Tiling(
        tuple(cut_along(sharding, axes) for axes in sharding.dims), terms, sharding.reduce if terms else "sum"
    )


@lru_cache(maxsize=1024)
def sharding_of(tiling: Tiling, devices: int) -> Sharding:
    cuts = [*tiling.cuts, tiling.terms]
    extents, place = [*map(blocks, cuts)], joined(cuts) or (0,) * devices
    mesh, axes = grid_mesh(
        [*extents, devices // math.prod(extents)], sorted(range(devices), key=place.__getitem__)
    )
    return Sharding(mesh, tuple(axes[:-2]), axes[-2], reduce=tiling.reduce)
