"""Levels of links, and how each algorithm loads them.

Bytes, bandwidths, latencies and group sizes may all be sympy expressions. So nothing here asks which
of two is larger: that is left to the `maximum` and `minimum` passed in, which take two arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

Choice = Callable[[Any, Any], Any]
WIRINGS = ("switch", "pairwise", "torus")
_FIRST_ROUND = 8  # the ranks that a tree chains together before it starts doubling


@dataclass(frozen=True)
class Level:
    name: str
    size: int | None  # consecutive ranks that this level joins; None for the outermost
    bandwidth: float  # bytes a second, for each device and direction
    latency: float  # seconds to start a step whose outermost level is this one
    per_peer: float = 0.0  # seconds for each message, or each hop of a ring
    wiring: str = "switch"
    peer_share: float = 1.0  # the share of the bandwidth that direct messages to one peer can use
    in_switch: float = 0.0  # the efficiency of reductions inside the switch; 0 where there are none
    # Two protocols, as NCCL's LL and Simple: one starts soon, the other gets all of the bandwidth.
    eager_share: float = 1.0  # the share of the bandwidth that the first gets
    bulk_factor: float = 1.0  # how many times longer the second's hops and messages take to start


class Span(NamedTuple):
    """A level that a group crosses: it joins parts of `inner` members each into `reach` members."""

    level: Level
    inner: Any
    reach: Any
    bandwidth: Any  # what the wiring leaves to a group of this shape


class Route(NamedTuple):
    """The price of one algorithm for one shape of group."""

    start_up: Any
    per_byte: Any


def extents(levels: Sequence[Level]) -> list[int]:
    """How many domains of the level below each level joins; 0 for the outermost."""
    inner = [1, *(level.size or 1 for level in levels)]
    return [(level.size or 0) // below for level, below in zip(levels, inner)]


def _wired_bandwidth(level: Level, extent: int, members: Any, maximum: Choice, minimum: Choice) -> Any:
    """The bandwidth that joins `members` of a level's `extent` parts."""
    if level.wiring == "switch":
        return level.bandwidth
    members = minimum(members, extent)  # an uneven group can seem to have more
    if level.wiring == "pairwise":
        return level.bandwidth * (members - 1) / (extent - 1)
    # Part of an axis is a line, without the link that closes the ring.
    return level.bandwidth * maximum(0.5, members / extent)


def spans_of(levels: Sequence[Level], spread: Sequence[Any], maximum: Choice, minimum: Choice) -> list[Span]:
    return [
        Span(level, inner, reach, _wired_bandwidth(level, extent, reach / inner, maximum, minimum))
        for level, extent, inner, reach in zip(levels, extents(levels), (1, *spread), spread)
        if reach != inner
    ]


def _reduced_in_levels(span: Span) -> Any:
    """Seconds a byte when data enters each domain once, spread over the members that are there."""
    return (span.reach - span.inner) / (span.reach * span.inner) / span.bandwidth


def hierarchical(spans: Sequence[Span], passes: int, maximum: Choice) -> Route:
    """All levels work at once, each on its share. An all-reduce makes two `passes`."""
    times = [_reduced_in_levels(span) for span in spans]
    axes = [span for span in spans if span.level.wiring == "torus"]
    if len(axes) > 1:  # each axis of a torus takes the first turn for a part of the data
        whole = axes[0]._replace(reach=axes[-1].reach, bandwidth=sum(axis.bandwidth for axis in axes))
        times[spans.index(axes[0])] = _reduced_in_levels(whole)
    return Route(spans[-1].level.per_peer * (spans[-1].reach - 1), passes * reduce(maximum, times))


def ring(spans: Sequence[Span], passes: int, maximum: Choice) -> Route:
    """Rings through all members. A domain has one ring for each of its members, so NICs are pooled."""
    members = spans[-1].reach
    hops = sum(span.level.per_peer * (members / span.inner - members / span.reach) for span in spans)
    slowest = reduce(maximum, [1 / (span.inner * span.bandwidth) for span in spans])
    return Route(passes * hops, passes * (members - 1) / members * slowest)


def direct(spans: Sequence[Span], passes: int, maximum: Choice) -> Route:
    """Each member sends to each other. An all-reduce is two such steps, so it starts twice."""
    level, members = spans[-1].level, spans[-1].reach
    slowest = reduce(maximum, [(span.reach - span.inner) / members / span.bandwidth for span in spans])
    return Route(passes * level.per_peer * (members - 1) + (passes - 1) * level.latency, passes * slowest)


def tree(
    spans: Sequence[Span], efficiency: float, round_latency: Any, maximum: Choice, minimum: Choice
) -> Route:
    """An all-reduce up a tree and down again, in rounds that each double the members joined."""
    start_up, rounds, times = 0, 0, []
    for span in spans:
        level, parts = span.level, span.reach / span.inner
        chained = minimum(parts, _FIRST_ROUND) if span is spans[0] and level.size else 1
        doublings = _doublings(parts / chained)
        start_up += 2 * level.per_peer * (chained - 1 + doublings)
        rounds += doublings
        time = 2 * _reduced_in_levels(span) / efficiency
        if level.in_switch:  # each part sends all its data up once, and its own share of the sum again
            time = minimum(time, (1 + 1 / parts) / (span.inner * span.bandwidth * level.in_switch))
        times.append(time)
    return Route(start_up + round_latency * maximum(rounds - 1, 0), reduce(maximum, times))


def _doublings(count: Any) -> Any:
    if isinstance(count, int | float):
        return math.ceil(math.log2(count))
    import sympy

    return sympy.ceiling(sympy.log(count, 2))


def message_times(
    levels: Sequence[Level], loads: Sequence[Any], peers: Any, maximum: Choice, minimum: Choice
) -> list[Any]:
    """The time of each loaded level under messages that go straight to their receivers."""
    times = []
    for number, (level, load) in enumerate(zip(levels, loads)):
        if load == 0:
            continue
        bandwidth = level.bandwidth
        if level.wiring != "switch":
            extent = extents(levels)[number]
            bandwidth = _wired_bandwidth(level, extent, peers + 1, maximum, minimum)
        if level.wiring == "torus":
            # Bytes for later axes pass along this one too. On average they go a quarter of the way round.
            passing = [n for axis, n in zip(levels[number:], loads[number:]) if axis.wiring == "torus"]
            load = sum(passing) * maximum(1, minimum(peers + 1, extent) / 4)
        if level.peer_share != 1:
            bandwidth = bandwidth * minimum(1, peers * level.peer_share)
        times.append(load / bandwidth)
    return times
