"""The least time still to come from a state: the floor's reasoning, on atoms instead of ranks."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from redist.cost import Cluster
from redist.cost.floor import start_up_seconds
from redist.infer.space import FILLED, FREE, PENDING, Space, State
from redist.ops import one_dimension_at_a_time


class Outlook(NamedTuple):
    least: float  # prunes: no way to the target is quicker
    likely: float  # orders the search, so that it reaches the target early


class Bounds:
    def __init__(self, space: Space, cluster: Cluster, itemsize: float, ops: Collection[str]) -> None:
        self.in_runs, self.exchanges = one_dimension_at_a_time(ops), "exchange" in ops
        self.space, self.limits = space, cluster.limits
        self.levels = 1 + max([level for frame in space.frames for level in frame.levels], default=0)
        frame, goal = space.frames[-1], space.goal
        self.tile = space.places.tile(goal.held) * itemsize
        self.share = space.places.elements * itemsize / frame.mesh.size
        self.owner = {place: frame.levels[atom] for atom, place in enumerate(goal.slots) if place >= 0}
        self.rates = [sum(self.limits.bandwidths[level : self.levels]) for level in range(self.levels)]
        # Ranks of one domain that want the same tile can share the work of fetching it.
        copies = [
            math.prod(
                [
                    n
                    for n, at, slot in zip(frame.sizes, frame.levels, goal.slots)
                    if slot == FREE and at < level
                ]
            )
            for level in range(self.levels + 1)
        ]
        self.wanted = [self.tile / count for count in copies]
        self.outer_copies = [copies[-1] // count for count in copies]
        self.cheapest_step = min(self.limits.latencies)
        self.eagerness = 1.5 if self.in_runs else 0.5
        self.known = FILLED not in goal.slots
        self.hope = 1.0 if space.last == 0 and frame.aligned else 0.6
        self._start_ups: dict[tuple[int, int, int], float] = {}

    def outlook(self, state: State) -> Outlook:
        frame, goal = self.space.frames[state.side], self.space.goals[state.side]
        owner, levels = self.owner, self.levels
        scattered, terms = [1] * levels, [1] * levels
        misplaced = 0
        sources, astray = 1, -1  # up to the level `astray`, some domain holds nothing that it wants
        for slot, wanted, size, level in zip(state.slots, goal, frame.sizes, frame.levels):
            if slot == wanted or slot == FREE or (wanted == FILLED and slot >= 0):
                continue
            if slot == PENDING:
                terms[level] *= size
                sources *= size
                continue
            scattered[level] *= size
            misplaced |= 1 << slot
            if slot in owner:
                astray = max(astray, min(level, owner[slot]))
            elif self.space.places.interchangeable >> slot & 1:
                sources *= size
        wire, crossed, parts, joins = 0.0, -1, 1, 1
        for level in range(levels - 1, -1, -1):
            parts *= scattered[level]
            joins *= terms[level]
            if joins > 1:
                load = max(self.wanted[level], self.share * (joins + self.outer_copies[level] - 2))
                load /= self.limits.reduction_gain
            else:
                load = self.wanted[level] * (1 if astray >= level else 1 - 1 / parts)
            if load:
                crossed = max(crossed, level)
                wire = max(wire, load / self.rates[level])
        if crossed < 0:
            return Outlook(0.0, 0.0)
        wanted = misplaced & self.space.goal.held
        runs = self.space.places.runs
        steps = (joins > 1) + (len(runs(misplaced)) if self.in_runs else misplaced > 0)
        if self.in_runs:
            more = len(runs(wanted))
        else:
            more = not self.exchanges and 0 < wanted < misplaced
        if not self.known:  # a rank need not receive what a new reduction will bring it
            return Outlook(self.cheapest_step, self.cheapest_step + wire)
        key = (crossed, sources, steps)
        if key not in self._start_ups:
            self._start_ups[key] = start_up_seconds(self.limits, *key)
        least = self._start_ups[key] + wire * self.hope
        return Outlook(least, least + wire * self.eagerness * (steps + more - 1))
