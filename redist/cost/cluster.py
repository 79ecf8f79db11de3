"""A cluster: nested levels of links, and the time that traffic takes on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

from redist.cost.traffic import GroupTraffic, PairTraffic, Traffic


@dataclass(frozen=True)
class Level:
    name: str
    size: int | None  # consecutive ranks that this level joins; None for the outermost
    bandwidth: float  # bytes a second, for each device and direction
    latency: float  # seconds to start a step whose outermost level is this one


class Limits(NamedTuple):
    """The best that a cluster ever does, from which floors are worked out.

    No step is quicker than `latencies[its outermost level] + per_peer * peers`, plus the largest of
    `load / bandwidth` over the levels. A reduction may beat that last part by `reduction_gain`.
    """

    bandwidths: tuple[float, ...]
    latencies: tuple[float, ...]
    per_peer: float
    reduction_gain: float


@dataclass(frozen=True)
class Cluster:
    name: str
    levels: tuple[Level, ...]
    per_peer: float

    @cached_property
    def domains(self) -> tuple[int, ...]:
        return tuple(level.size for level in self.levels if level.size)

    @cached_property
    def limits(self) -> Limits:
        bandwidths, latencies = zip(*((level.bandwidth, level.latency) for level in self.levels))
        return Limits(bandwidths, latencies, self.per_peer, 1.0)

    def seconds(
        self, traffic: Traffic | None, *, maximum: Callable[..., Any] = max, minimum: Callable[..., Any] = min
    ) -> Any:
        """Start-up, plus the time of the busiest link.

        Bytes, bandwidths and latencies may be symbols, given sympy's `Max` and `Min`. Both are called
        with two or more arguments. A load on a level that is not used must be a plain 0.
        """
        if traffic is None:
            return 0.0
        loads, peers = _as_pairs(traffic) if isinstance(traffic, GroupTraffic) else traffic
        used = [(level, load) for level, load in zip(self.levels, loads) if load != 0]
        if not used:
            return 0.0
        wire = reduce(maximum, [load / level.bandwidth for level, load in used])
        return used[-1][0].latency + self.per_peer * peers + wire


def _as_pairs(traffic: GroupTraffic) -> PairTraffic:
    whole = traffic.nbytes * (2 if traffic.op == "all_reduce" else 1)
    shares = [
        [
            # A gather or a reduction enters a domain once, spread over the members that are there.
            (reach - inner) / (spread[-1] if traffic.op == "permute" else reach * inner)
            for inner, reach in zip((1, *spread), spread)
        ]
        for spread in traffic.spreads
    ]
    return PairTraffic(
        tuple(whole * max(level) if any(level) else 0 for level in zip(*shares)), traffic.spreads[0][-1] - 1
    )
