"""Grows the candidate graph inside the cost of the best plan so far, which the solver keeps lowering.

The greedy plan is the first path. States are expanded in order of their likely total cost, and an
arc is kept only if some plan through it could beat the bound. The search records no route: whenever
the target can be reached within the bound, OR-Tools is asked for the cheapest path, and its answer
is the new bound and, in the end, the plan.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from redist.infer.greedy import greedy_steps
from redist.infer.proposals import Proposals, every_state
from redist.infer.states import PENDING, State, StateSpace
from redist.layout import largest_tile
from redist.layout.overlap import overlap_between
from redist.ops import Step, one_dimension_at_a_time
from redist.solve.arcs import TARGET, Arcs
from redist.solve.assembly import joined_steps
from redist.solve.bounds import HOPE, Bounds, Outlook
from redist.solve.graph import Arc, Graph
from redist.solve.problem import SearchProblem, SearchResult
from redist.solve.seeds import last_resort, seeds

# Work is counted in proposals, never in seconds, which would make ranks disagree.
WORK_LIMIT = 5_500
EXHAUSTIVE_DEVICES = 8
_PRICING_WORK = 80  # pricing one step rank by rank, on a small mesh
_SLACK = 1 + 1e-9  # lets equally cheap plans through, so that the solver can prefer the simpler


class _Waiting(NamedTuple):
    """A state to expand or, if it lies behind an estimated `arc`, that arc to price first."""

    likely: float
    order: int
    spent: float
    state: State
    arc: Arc | None


class Search:
    def __init__(self, problem: SearchProblem, tile_limit: float) -> None:
        self.problem, self.tile_limit = problem, tile_limit
        self.space = StateSpace(problem.source, problem.target, problem.cluster.domains)
        self.arcs = Arcs(self.space, problem)
        self.bounds = Bounds(self.space, problem)
        self.graph = Graph(self.space.start, TARGET)
        self.path: list[Arc] | None = None
        self.bound = self.refused = math.inf

        devices = max(problem.source.mesh.size, problem.target.mesh.size)
        self.own_prices = problem.model is not problem.cluster
        self.rate = _units_per_second(problem) if self.own_prices else 1.0
        self.exhaustive = (
            devices <= EXHAUSTIVE_DEVICES and self.space.same_order and "exchange" not in problem.ops
        )
        self.merges_alike = not (self.exhaustive or self.own_prices or one_dimension_at_a_time(problem.ops))
        self.work, self.pricing_work = 0, _PRICING_WORK + devices // 8 + _reshaped_runs(self.space) // 100
        # Without an exchange, plans are longer and take more finding.
        self.work_limit = WORK_LIMIT * (40 if self.exhaustive else 1 if "exchange" in problem.ops else 2)

        self.least_step = 0.0 if self.own_prices else min(problem.cluster.limits.latencies)
        self.reached: dict[State, float] = {}
        self.expanded: dict[Hashable, float] = {}
        self.outlooks: dict[State, Outlook] = {}
        self.frontier: list[_Waiting] = []
        self.order = itertools.count()

    def run(self, known: Iterable[list[Step]] = ()) -> SearchResult:
        self._add_plans([*seeds(self.problem, self.space), *known])
        self._reach(self.space.start, 0.0)
        while self.frontier and self.work < self.work_limit:
            _, _, spent, state, arc = heapq.heappop(self.frontier)
            if not self._is_promising(state, spent + (arc.seconds if arc else 0)):
                continue
            if arc:
                self._examine(arc, state)
                self._reach(state, spent + arc.seconds)
            elif spent <= self.reached[state]:
                likeness = self.space.likeness(state) if self.merges_alike else state
                if spent < self.expanded.get(likeness, math.inf):
                    self.expanded[likeness] = spent
                    self._expand(state, spent)
        complete = not any(self._is_promising(waiting.state, waiting.spent) for waiting in self.frontier)
        if self.path is None or not complete:
            self._add_plans(last_resort(self.problem))
        if self.path is None:
            return SearchResult(None, complete, self.refused)
        if shared := [] if self.own_prices else self.arcs.shared_among_copies(self.path):
            self.graph.add(*shared)
            self._solve(self.bound)
        steps = [step for arc in self.path for step in arc.build()]
        return SearchResult(
            joined_steps(self.problem.source, self.problem.target, steps), complete, self.refused
        )

    def _add_plans(self, plans: Iterable[list[Step]]) -> None:
        """Add each plan that is allowed as an arc of its own."""
        for steps in plans:
            if any(step.op not in self.problem.ops for step in steps):
                continue
            largest = max([largest_tile(step.result) for step in steps], default=0)
            if largest > self.tile_limit:
                self.refused = min(self.refused, largest)
            else:
                seconds, tie_break = self.problem.seconds(steps), 4 * len(steps) + 1
                self.graph.add(
                    Arc(self.space.start, TARGET, seconds, partial(list, steps), tie_break=tie_break)
                )
                self._solve(seconds)

    def _expand(self, state: State, spent: float) -> None:
        proposals = Proposals(self.space, state).states(self.problem.ops)
        pending = state.slots.count(PENDING)
        if self.exhaustive:
            proposals = itertools.chain(proposals, every_state(self.space, state))
        for after in dict.fromkeys(filter(None, proposals)):
            self.work += 1
            tile = self.space.places.tile(after.held)
            if tile > self.tile_limit:
                self.refused = min(self.refused, tile)
                continue
            # Any step but a split takes at least a start-up, which spares pricing many of them.
            only_splits = after.held & state.held == state.held and after.slots.count(PENDING) == pending
            least = spent if only_splits or not self.bounds.exact else spent + self.least_step
            if tile and least <= self.reached.get(after, math.inf) and self._is_promising(after, least):
                for arc in filter(None, self.arcs.between(state, after)):
                    self._offer(arc, after, spent)

    def _offer(self, arc: Arc, after: State, spent: float) -> None:
        likely = arc.seconds / HOPE * self.rate
        if self.own_prices:
            arc.seconds, arc.priced = 0.0, False
        if self._is_promising(after, spent + arc.seconds):
            self.graph.add(arc)
            if arc.priced:
                self._reach(after, spent + arc.seconds)
            else:
                self._queue(after, spent, arc, likely)

    def _reach(self, state: State, spent: float) -> None:
        if spent >= self.reached.get(state, math.inf):
            return
        first_visit = state not in self.reached
        self.reached[state] = spent
        last = self.arcs.to_target(state)
        if last is None:
            self._queue(state, spent)
            return
        if first_visit:
            last.priced = not self.own_prices
            self.graph.add(last)
        if spent <= self.bound * _SLACK:
            self._solve(spent)

    def _queue(self, state: State, spent: float, arc: Arc | None = None, arc_likely: float = 0.0) -> None:
        likely = spent + arc_likely + self._outlook(state).likely * self.rate
        heapq.heappush(self.frontier, _Waiting(likely, next(self.order), spent, state, arc))

    def _outlook(self, state: State) -> Outlook:
        outlook = self.outlooks.get(state)
        if outlook is None:
            outlook = self.outlooks[state] = self.bounds.outlook(state)
        return outlook

    def _is_promising(self, state: State, spent: float) -> bool:
        return spent + (0 if self.own_prices else self._outlook(state).least) <= self.bound * _SLACK

    def _examine(self, arc: Arc, head: State) -> None:
        """Give an estimated arc a closer price, or else its true one."""
        assert isinstance(arc.tail, State)
        seconds = None if arc.priced or self.own_prices else self.arcs.surveyed(arc.tail, head)
        if seconds is None:
            self._price(arc)
        else:
            arc.seconds = seconds
            self.work += self.pricing_work // 8

    def _price(self, arc: Arc) -> None:
        if not arc.priced:
            steps = arc.build()
            arc.seconds, arc.priced, arc.build = self.problem.seconds(steps), True, lambda: steps
            self.work += self.pricing_work // (8 if self.own_prices else 1)

    def _solve(self, scale: float) -> None:
        """Let OR-Tools choose, and price the estimated arcs that it picks, until it picks none.

        `scale` is about the cost of some path.
        """
        while True:
            path = self.graph.cheapest_path(scale, estimates=self.work < self.work_limit)
            if all(arc.priced for arc in path):
                break
            for arc in path:
                self._price(arc)
            scale = min(self.bound, sum(arc.seconds for arc in path))
        self.path, self.bound = path, sum(arc.seconds for arc in path)


def _units_per_second(problem: SearchProblem) -> float:
    """About how many of a cost function's units go to a second, on the low side. It only orders the work."""
    steps = greedy_steps(problem.source, problem.target)
    return problem.seconds(steps) / (replace(problem, model=problem.cluster).seconds(steps) or 1) / 2


def _reshaped_runs(space: StateSpace) -> int:
    """The intervals in the tables of a step that changes shape, which its pricing takes time for."""
    if space.source.shape == space.target.shape:
        return 0
    overlap = overlap_between(*space.ends_in_one_view())
    return sum(blocks.start.size for tiles in (overlap.old, overlap.new) for blocks in tiles.blocks)
