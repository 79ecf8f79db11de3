"""The least time still to come from a state: the floor's reasoning, on atoms instead of ranks."""

from __future__ import annotations

import math

from redist.cost import Cluster
from redist.cost.floor import start_up_seconds
from redist.infer.space import FILLED, FREE, PENDING, Space, State


class Bounds:
    def __init__(self, space: Space, cluster: Cluster, itemsize: float) -> None:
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
        self.known = FILLED not in goal.slots
        self.hope = 1.0 if space.last == 0 and frame.aligned else 0.6
        self._start_ups: dict[tuple[int, int, int], float] = {}

    def remaining(self, state: State, steps: int = 1) -> float:
        """A time that no way to the target beats, if it takes at least `steps` steps with traffic."""
        if not self.known:
            return 0.0
        frame, goal = self.space.frames[state.side], self.space.goals[state.side]
        owner, levels = self.owner, self.levels
        scattered, terms = [1] * levels, [1] * levels
        sources, astray = 1, -1  # up to the level `astray`, some domain holds nothing that it wants
        for slot, wanted, size, level in zip(state.slots, goal, frame.sizes, frame.levels):
            if slot == wanted or slot == FREE:
                continue
            if slot == PENDING:
                terms[level] *= size
                sources *= size
            elif slot in owner:
                scattered[level] *= size
                astray = max(astray, min(level, owner[slot]))
            else:
                scattered[level] *= size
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
            return 0.0
        key = (crossed, sources, steps)
        if key not in self._start_ups:
            self._start_ups[key] = start_up_seconds(self.limits, *key)
        return self._start_ups[key] + wire * self.hope
