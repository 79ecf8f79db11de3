"""The time still to come from a state: the floor's reasoning, on atoms instead of ranks."""

from __future__ import annotations

import math
from typing import NamedTuple

from redist.cost.floor import start_up_seconds
from redist.infer.states import FILLED, FREE, PENDING, State, StateSpace
from redist.ops import one_dimension_at_a_time
from redist.solve.problem import SearchProblem

HOPE = 0.6  # where no closed form is exact, this share of the likely time stands in for the least


class Outlook(NamedTuple):
    least: float  # prunes: no way to the target is quicker
    likely: float  # orders the search, so that it reaches the target early


class Bounds:
    def __init__(self, space: StateSpace, problem: SearchProblem) -> None:
        self.space, self.limits = space, problem.cluster.limits
        frame, goal = space.frames[-1], space.goal
        self.levels = 1 + max([level for frame in space.frames for level in frame.levels], default=0)
        self.owner = {place: frame.levels[atom] for atom, place in enumerate(goal.slots) if place >= 0}
        # Ranks of one domain that want the same tile can share the work of fetching it.
        free = [(size, at) for size, at, slot in zip(frame.sizes, frame.levels, goal.slots) if slot == FREE]
        copies = [math.prod([size for size, at in free if at < level]) for level in range(self.levels + 1)]
        sizes = (1, *problem.cluster.domains)
        self.domain_count = [-(-frame.mesh.size // size) for size in sizes[: self.levels]]
        # An atom that straddles domains counts as outside them, though some of its copies lie inside.
        self.hope = HOPE * min(count / min(copies[-1], size) for count, size in zip(copies[:-1], sizes))
        self.wanted = [space.places.tile(goal.held) * problem.itemsize / count for count in copies]
        self.outer_copies = [copies[-1] // count for count in copies]
        self.share = space.places.elements * problem.itemsize / frame.mesh.size
        self.exact = space.last == 0 and frame.aligned and not space.places.uneven_mask
        self.in_runs, self.exchanges = one_dimension_at_a_time(problem.ops), "exchange" in problem.ops
        self._start_ups: dict[tuple[int, int, int], float] = {}

    def outlook(self, state: State) -> Outlook:
        space, owner = self.space, self.owner
        frame, goal = space.frames[state.side], space.goals[state.side]
        scattered, terms = [1] * self.levels, [1] * self.levels
        misplaced, sources = 0, 1
        astray = -1  # up to this level, some domain holds nothing that it wants
        for slot, wanted, size, level in zip(state.slots, goal, frame.sizes, frame.levels):
            if slot in (wanted, FREE):
                continue
            if slot == PENDING:
                terms[level] *= size
                sources *= size
            elif wanted != FILLED:
                scattered[level] *= size
                misplaced |= 1 << slot
                if slot in owner:
                    astray = max(astray, min(level, owner[slot]))
                elif space.places.interchangeable >> slot & 1:
                    sources *= size
        crossed, wire = self._wire(scattered, terms, astray)
        if crossed < 0:
            return Outlook(0.0, 0.0)
        if FILLED in space.goal.slots:  # a rank need not receive what a new reduction will bring it
            return Outlook(min(self.limits.latencies), self.limits.latencies[crossed] + wire)
        steps, more = self._steps(misplaced)
        steps += max(terms) > 1
        key = (crossed if self.exact else 0, sources, steps)
        if key not in self._start_ups:
            self._start_ups[key] = start_up_seconds(self.limits, *key)
        start_up, further = self._start_ups[key], (1.5 if self.in_runs else 0.5) * (steps + more - 1)
        likely = start_up + wire + further * (wire + self.limits.latencies[0] * self.in_runs)
        if self.exact:
            return Outlook(start_up + wire, likely)
        return Outlook(
            start_up + wire * self.hope, likely + 0.3 * wire
        )  # on odd meshes, plans lie well above it

    def _wire(self, scattered: list[int], terms: list[int], astray: int) -> tuple[int, float]:
        """The outermost level that data must cross, and the least time that it spends on the busiest link."""
        wire, crossed, parts, joins = 0.0, -1, 1, 1
        for level in reversed(range(self.levels)):
            parts *= scattered[level]
            joins *= terms[level]
            if joins > 1:
                messages = min(joins, self.domain_count[level]) + self.outer_copies[level] - 2
                load = max(self.wanted[level], self.share * messages)
                load /= self.limits.reduction_gain
            else:
                load = self.wanted[level] * (1 if astray >= level else 1 - 1 / parts)
            if load:
                crossed = max(crossed, level)
                # Links beyond `crossed` help only once a plan is chosen, when its pieces are shared.
                wire = max(wire, load / sum(self.limits.bandwidths[level : crossed + 1]))
        return crossed, wire

    def _steps(self, misplaced: int) -> tuple[int, int]:
        """The steps that misplaced atoms surely need, and how many more they likely do."""
        wanted_elsewhere = misplaced & self.space.goal.held
        if self.in_runs:
            return len(self.space.places.runs(misplaced)), len(self.space.places.runs(wanted_elsewhere))
        return misplaced > 0, not self.exchanges and 0 < wanted_elsewhere < misplaced
