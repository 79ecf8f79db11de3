"""Grows the candidate graph inside the cost of the best plan so far, which the solver keeps lowering."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from redist.cost import Cluster, CostModel, load_cluster, step_seconds, step_traffic
from redist.dtypes import ITEMSIZE
from redist.infer.greedy import greedy_steps
from redist.infer.proposals import Proposals, every_state
from redist.infer.space import Space, State
from redist.layout import Layout
from redist.ops import Exchange, Relocate, Reshape, Split, Step, one_dimension_at_a_time
from redist.solve.arcs import TARGET, Arcs
from redist.solve.bounds import Bounds, Outlook
from redist.solve.graph import Arc, Graph

WORK_LIMIT = 12000  # proposals; seconds would make ranks disagree
THOROUGH = lambda r: "exchange" not in r.ops and r.source.mesh.size <= 8
_PRICING_WORK = 40  # proposals that take as long as pricing one step rank by rank, on a small mesh


@dataclass(frozen=True)
class Request:
    """A problem of real sizes. Under `weight`, the tensor is priced as if that many times as large."""

    source: Layout
    target: Layout
    dtype: str
    model: CostModel
    ops: Collection[str]
    weight: float = 1.0
    fixed_sizes: bool = True


class Found(NamedTuple):
    steps: list[Step] | None
    complete: bool  # no candidate was left untried for lack of work
    refused: float  # the smallest tile that was over the limit


class Search:
    def __init__(self, request: Request, tile_limit: float) -> None:
        self.request, self.tile_limit = request, tile_limit
        model = request.model
        self.cluster = model if isinstance(model, Cluster) else load_cluster("reference")
        self.own_prices = not isinstance(model, Cluster)
        self.itemsize = ITEMSIZE[request.dtype] * request.weight
        self.space = Space(request.source, request.target, self.cluster.domains)
        self.arcs = Arcs(self.space, self.cluster, self.itemsize, request.ops, request.fixed_sizes)
        self.bounds = Bounds(self.space, self.cluster, self.itemsize, request.ops)
        self.graph = Graph(self.space.start, TARGET)
        self.path: list[Arc] | None = None
        self.bound = self.refused = math.inf
        self.work = 0
        self.thorough = THOROUGH(request)
        self.pricing_work = _PRICING_WORK + max(request.source.mesh.size, request.target.mesh.size) // 16
        self.reached: dict[Hashable, float] = {}
        self.expanded: dict[Hashable, float] = {}
        self.exact = self.thorough or self.own_prices or one_dimension_at_a_time(request.ops)
        self.estimates: dict[State, Outlook] = {}
        self.frontier: list[tuple[float, int, float, State, Arc | None]] = []
        self.order = itertools.count()

    def run(self) -> Found:
        self._seed()
        self._reach(self.space.start, 0.0, None)
        while self.frontier and self.work < WORK_LIMIT * (1 if self.path else 4):
            _, _, spent, state, arc = heapq.heappop(self.frontier)
            if spent + (arc.seconds if arc else 0) + self._estimate(state).least > self.bound * (1 + 1e-9):
                continue
            if arc is not None:
                self._price(arc)
                self._reach(state, spent + arc.seconds, None)
            elif spent <= self.reached[state]:
                likeness = state if self.exact else self.space.likeness(state)
                if spent < self.expanded.get(likeness, math.inf):
                    self.expanded[likeness] = spent
                    self._expand(state, spent)
        steps = (
            None
            if self.path is None
            else _joined(self.request, [s for arc in self.path for s in arc.build()])
        )
        return Found(steps, not self.frontier, self.refused)

    def _seed(self) -> None:
        """Add the greedy plan, if it is allowed, as a path of its own."""
        request = self.request
        steps = greedy_steps(request.source, request.target)
        if any(step.op not in request.ops for step in steps):
            return
        largest = max([step.result._largest_tile for step in steps], default=0)
        if largest > self.tile_limit:
            self.refused = largest
            return
        seconds = self._seconds(steps)
        self.graph.add(Arc(self.space.start, TARGET, seconds, lambda: steps, tie_break=4 * len(steps)))
        self._solve(seconds)

    def _seconds(self, steps: Sequence[Step]) -> float:
        if self.own_prices:
            return sum(step_seconds(step, self.request.dtype, self.request.model) for step in steps)
        return sum(
            self.cluster.seconds(step_traffic(step, self.itemsize, self.cluster.domains)) for step in steps
        )

    def _price(self, arc: Arc) -> None:
        if not arc.priced:
            steps = arc.build()
            arc.seconds, arc.priced = self._seconds(steps) if steps or arc.head == TARGET else math.inf, True
            self.work += self.pricing_work

    def _solve(self, scale: float) -> None:
        """Let OR-Tools choose, pricing the estimated arcs that it picks until it picks none."""
        while True:
            path = self.graph.cheapest_path(scale)
            seconds = sum(arc.seconds for arc in path)
            if all(arc.priced for arc in path):
                break
            for arc in path:
                self._price(arc)
            scale = min(self.bound, sum(arc.seconds for arc in path))
        if seconds < math.inf:
            self.path, self.bound = path, seconds

    def _estimate(self, state: State) -> Outlook:
        estimate = self.estimates.get(state)
        if estimate is None:
            estimate = self.estimates[state] = (
                Outlook(0.0, 0.0) if self.own_prices else self.bounds.outlook(state)
            )
        return estimate

    def _reach(self, state: State, spent: float, unpriced: Arc | None) -> None:
        """Queue a state for expansion or, behind an estimated arc, for that arc's pricing."""
        if unpriced is not None:
            least = spent + unpriced.seconds + self._estimate(state).likely
            heapq.heappush(self.frontier, (least, next(self.order), spent, state, unpriced))
        elif spent < self.reached.get(state, math.inf):
            first_visit = state not in self.reached
            self.reached[state] = spent
            if last := self.arcs.to_target(state):
                if first_visit:
                    self.graph.add(last)
                if spent <= self.bound * (1 + 1e-9):
                    self._solve(spent)
            else:
                heapq.heappush(
                    self.frontier,
                    (spent + self._estimate(state).likely, next(self.order), spent, state, None),
                )

    def _expand(self, state: State, spent: float) -> None:
        tile = self.space.places.tile
        proposals = Proposals(self.space, state).states(self.request.ops)
        if self.thorough:
            proposals = itertools.chain(proposals, every_state(self.space, state))
        for after in dict.fromkeys(proposals):
            self.work += 1
            elements = tile(after.held)
            if elements > self.tile_limit:
                self.refused = min(self.refused, elements)
            elif elements and spent <= self.reached.get(after, math.inf):
                for arc in filter(None, self.arcs.between(state, after)):
                    if self.own_prices:
                        arc.seconds, arc.priced = 0.0, False
                    if spent + arc.seconds + self._estimate(after).least <= self.bound * (1 + 1e-9):
                        self.graph.add(arc)
                        self._reach(after, spent + arc.seconds * arc.priced, None if arc.priced else arc)


def _joined(request: Request, steps: Sequence[Step]) -> list[Step]:
    """Steps that each start from the very layout that the last one left, with reshapes where views change."""
    joined: list[Step] = []
    now = request.source
    for step in map(_simplest, steps):
        if step.source.shape != now.shape:
            joined.append(Reshape(now, step.source))
            now = step.source
        elif type(step) is Split and joined and type(joined[-1]) is Split:
            now = joined.pop().source
        joined.append(step._between(now, step.result))
        now = step.result
    if now.shape != request.target.shape:
        joined.append(Reshape(now, request.target))
    elif joined:
        joined[-1] = joined[-1]._between(joined[-1].source, request.target)
    return joined


def _simplest(step: Step) -> Step:
    return step
