"""The candidate graph, and the min-cost flow that chooses a path through it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from redist.infer.tuning import TIE_STEP
from redist.ops import Step

_RESOLUTION = 2**38  # integer cost units in the dearest path that matters
_TIE_UNITS = 16  # in each point of a tie-break, so that it outweighs the rounding of equal costs


@dataclass(slots=True, eq=False)
class Arc:
    """A way from one node to another. Until it is `priced`, `seconds` is an optimistic estimate."""

    tail: Hashable
    head: Hashable
    seconds: float
    build: Callable[[], Sequence[Step]]
    priced: bool = True
    tie_break: int = TIE_STEP


class Graph:
    def __init__(self, source: Hashable, sink: Hashable) -> None:
        self.arcs: list[Arc] = []
        self._nodes = {source: 0, sink: 1}
        self._ends: list[int] = []

    def add(self, *arcs: Arc) -> None:
        nodes = self._nodes
        for arc in arcs:
            self.arcs.append(arc)
            self._ends += nodes.setdefault(arc.tail, len(nodes)), nodes.setdefault(arc.head, len(nodes))

    def cheapest_path(self, scale: float, *, estimates: bool) -> list[Arc]:
        """The arcs that carry one unit of flow from source to sink; `scale` is the cost of some path.

        Without `estimates`, arcs that are not yet priced are avoided.
        """
        from ortools.graph.python.min_cost_flow import SimpleMinCostFlow

        unit, dear = (scale or 1e-12) / _RESOLUTION, 2 * _RESOLUTION
        costs = [int(min(arc.seconds / unit, dear)) if arc.priced or estimates else dear for arc in self.arcs]
        ties = _TIE_UNITS * np.array([arc.tie_break for arc in self.arcs], np.int64)
        ends = np.array(self._ends, np.int32)
        flow = SimpleMinCostFlow()
        numbers = flow.add_arcs_with_capacity_and_unit_cost(
            ends[::2], ends[1::2], np.ones(len(costs), np.int64), ties + costs
        )
        flow.set_node_supply(0, 1)
        flow.set_node_supply(1, -1)
        status = flow.solve()
        if status != flow.OPTIMAL:
            raise RuntimeError(f"OR-Tools' min-cost flow ended with {status}")
        leaving = {self._ends[2 * number]: number for number in np.flatnonzero(flow.flows(numbers)).tolist()}
        path, node = [], 0
        while node != 1:
            path.append(self.arcs[leaving[node]])
            node = self._ends[2 * leaving[node] + 1]
        return path
