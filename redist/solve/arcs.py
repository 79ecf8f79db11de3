"""Joins two states by the operator that fits, and prices it without listing any device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, partial

from redist.cost import GroupTraffic, PairTraffic
from redist.cost.traffic import group_spreads
from redist.infer.states import FILLED, FREE, PENDING, State, StateSpace
from redist.ops import (
    AllReduce,
    Collective,
    Concat,
    Exchange,
    Fill,
    Permute,
    ReduceScatter,
    Relocate,
    Scale,
    Split,
    Step,
    one_dimension_at_a_time,
)
from redist.ops.transfers import round_robin_senders
from redist.solve import survey
from redist.solve.bounds import HOPE
from redist.solve.graph import Arc
from redist.solve.problem import SearchProblem
from redist.solve.routing import route_traffic, routes
from redist.solve.senders import balanced_exchange
from redist.solve.sharing import shared_exchange

TARGET = "target"
_UNNAMED = 6  # the tie-break of an exchange


class Arcs:
    def __init__(self, space: StateSpace, problem: SearchProblem) -> None:
        self.space, self.problem, self.cluster, self.ops = space, problem, problem.cluster, problem.ops
        self.levels = len(self.cluster.levels)
        self.in_runs = one_dimension_at_a_time(self.ops)
        self._seconds: dict[object, float] = {}

    def between(self, before: State, after: State) -> Iterable[Arc | None]:
        if before.side != after.side:
            if self.space.in_last_frame(before) == after:
                return [Arc(before, after, 0.0, partial(self._split, before, after), tie_break=1)]
            return [self._point_to_point(before, after)]
        moved = [atom for atom, (old, new) in enumerate(zip(before.slots, after.slots)) if old != new]
        if not moved:
            return []
        lost, gained = before.held & ~after.held, after.held & ~before.held
        if before.slots[moved[0]] == PENDING:
            return [self._collective(ReduceScatter if gained else AllReduce, before, after, moved)]
        if gained.bit_count() == len(moved) and not lost:
            return [Arc(before, after, 0.0, partial(self._split, before, after))]
        named = None
        is_named = lost.bit_count() == len(moved) and gained.bit_count() in (0, len(moved))
        if is_named and (not self.in_runs or self._is_one_run(before, after)):
            named = self._collective(Permute if gained else Concat, before, after, moved)
        # Where groups straddle domains, a copy outside a rank's group may be nearer than the one in it.
        if named and (self.space.frames[before.side].aligned or FREE not in before.slots):
            return [named]
        return [named, self._point_to_point(before, after)]

    def to_target(self, state: State) -> Arc | None:
        """The local steps that end a plan, if no others are needed."""
        goal = self.space.goal
        if state != goal:
            if state.side != goal.side or FILLED not in goal.slots:
                return None
            for slot, wanted in zip(state.slots, goal.slots):
                if slot != wanted and (slot == PENDING or (slot != FREE and wanted != FILLED)):
                    return None
            if not self.space.places.share_a_view(state.held, goal.held):
                return None
        return Arc(state, TARGET, 0.0, partial(self._finish, state), tie_break=0)

    def surveyed(self, before: State, after: State) -> float | None:
        """A close estimate of a step between two states that has no closed form, where one can be had."""
        places = self.space.places
        small = max(frame.mesh.size for frame in self.space.frames) <= survey.MAX_DEVICES
        if not small or places.uneven_mask or not places.share_a_view(before.held, after.held):
            return None
        if "exchange" not in self.ops and FREE in before.slots:  # a relocate cannot share among copies
            return None
        return self._price(self._survey.traffic(before, after, self.problem.itemsize))

    @cached_property
    def _survey(self) -> survey.Survey:
        return survey.Survey(self.space, self.cluster.domains)

    def shared_among_copies(self, path: Sequence[Arc]) -> list[Arc]:
        """Each long step of a path again, as an exchange that all the copies of its data help with."""
        if "exchange" not in self.ops or not self.problem.fixed_sizes:
            return []
        arcs, tail = [], self.space.start
        for arc in path:
            head = arc.head if isinstance(arc.head, State) else self.space.goal
            for top in self._levels_worth_sharing(tail, head, arc.seconds):
                if step := shared_exchange(*self.space.layouts(tail, head), self.cluster, top):
                    seconds = self.problem.seconds([step])
                    arcs.append(Arc(tail, head, seconds, partial(list, [step]), tie_break=2 * _UNNAMED))
                    arcs += filter(None, [self.to_target(head)])
            if arc.seconds:  # a split before a step only throws copies away
                tail = head
        return arcs

    def _levels_worth_sharing(self, before: State, after: State, seconds: float) -> list[int]:
        frame, (bandwidths, latencies, *_) = self.space.frames[before.side], self.cluster.limits
        if seconds <= 2 * max(latencies) or FREE not in before.slots or FILLED in after.slots:
            return []
        if before.slots.count(PENDING) != after.slots.count(PENDING):
            return []
        if not self.space.places.share_a_view(before.held, after.held):
            return []
        if before.side != after.side or not frame.aligned:
            return list(range(self.levels))
        # Alike atoms are balanced already, so only links beyond those in use can help.
        changes = list(zip(frame.levels, before.slots, after.slots))
        used = max([level for level, old, new in changes if old not in (new, FREE)], default=0)
        copied = max(level for level, old, _ in changes if old == FREE)
        return [
            top
            for top in range(used + 1, copied + 1)
            if seconds * bandwidths[top] / bandwidths[used] > latencies[top] - latencies[used]
        ]

    def _is_one_run(self, before: State, after: State) -> bool:
        """Whether atoms leave one dimension, and arrive at no more than one, in the same order."""
        runs = self.space.places.runs(before.held & ~after.held)
        if len(runs) > 1:
            return False
        arrivals = tuple([after.slots[before.slots.index(place)] for place in runs[0]])
        return arrivals[0] == FREE or self.space.places.runs(after.held & ~before.held) == [arrivals]

    def _collective(
        self, kind: type[Collective], before: State, after: State, atoms: list[int]
    ) -> Arc | None:
        message = self.space.places.tile(before.held | after.held)
        if kind.op not in self.ops or not message:
            return None
        frame, key = self.space.frames[before.side], (kind, message, before.side, *atoms)
        seconds = self._seconds.get(key)
        if seconds is None:
            spreads = group_spreads(frame.groups(atoms), self.cluster.domains)
            whole = message * (1 if kind is AllReduce else spreads[0][-1]) * self.problem.itemsize
            seconds = self._seconds[key] = self.cluster.seconds(GroupTraffic(kind.op, whole, spreads))
        return Arc(
            before, after, seconds, lambda: [kind(*self.space.layouts(before, after), frame.groups(atoms))]
        )

    def _point_to_point(self, before: State, after: State) -> Arc | None:
        frames, places = self.space.frames, self.space.places
        frame, exchanges = frames[after.side], "exchange" in self.ops
        relocates = "relocate" in self.ops and frames[before.side].mesh.size >= frame.mesh.size
        relocates = relocates and places.same_cut(before.held, after.held)
        if not (relocates or exchanges):
            return None
        compatible = places.tile(before.held | after.held)
        if not compatible and places.view(before.held, after.held) is None:
            return None
        tile_bytes = places.tile(after.held) * self.problem.itemsize
        if before.side != after.side:
            options, seconds = [], HOPE * self._likely_between_frames(before, after, tile_bytes)
        else:
            options = routes(frame, before.slots, after.slots)
            prices = [self._price(route_traffic(frame, route, tile_bytes, self.levels)) for route in options]
            seconds = min(prices)
            if not (frame.aligned and compatible) or (before.held | after.held) & places.uneven_mask:
                seconds *= HOPE
            elif relocates and seconds == prices[0]:
                return Arc(before, after, seconds, partial(self._relocate, before, after))
            elif exchanges:
                route = options[prices.index(seconds)]
                return Arc(
                    before, after, seconds, partial(self._exchange, before, after, route), tie_break=_UNNAMED
                )
        build = partial(self._best_senders, before, after, options, relocates)
        return Arc(before, after, seconds, build, priced=False, tie_break=5 if relocates else _UNNAMED)

    def _price(self, traffic: PairTraffic) -> float:
        seconds = self._seconds.get(traffic)
        if seconds is None:
            seconds = self._seconds[traffic] = self.cluster.seconds(traffic)
        return seconds

    def _likely_between_frames(self, before: State, after: State, tile_bytes: float) -> float:
        """The tile arrives over the outermost level along which it lay."""
        levels = self.space.frames[before.side].levels
        staying = {a for b, a in self.space.twins.items() if before.slots[a] == after.slots[b]}
        moved = [levels[a] for a, slot in enumerate(before.slots) if slot >= 0 and a not in staying]
        if not moved:
            return 0.0
        limits = self.cluster.limits
        return limits.latencies[max(moved)] + tile_bytes / limits.bandwidths[max(moved)]

    def _finish(self, state: State) -> list[Step]:
        space, held, reduce = self.space, self.space.goal.held, self.space.target.reduce
        steps: list[Step] = []
        if PENDING in state.slots and space.source.reduce != reduce:
            steps.append(Scale(space.layout(state, held), space.layout(state, held, reduce)))
        if FILLED in space.goal.slots:
            steps.append(Fill(space.layout(state, held, reduce), space.layout(space.end, state.held, reduce)))
        return steps

    def _split(self, before: State, after: State) -> list[Step]:
        return [Split(*self.space.layouts(before, after))]

    def _relocate(self, before: State, after: State) -> list[Step]:
        return [Relocate(*self.space.layouts(before, after), domains=self.cluster.domains)]

    def _exchange(self, before: State, after: State, route: list[int]) -> list[Step]:
        atoms = self.space.frames[after.side].atoms
        senders = tuple([atoms[leader] for leader, slot in zip(route, before.slots) if slot == FREE])
        return [Exchange(*self.space.layouts(before, after), senders)]

    def _best_senders(
        self, before: State, after: State, options: list[list[int]], relocates: bool
    ) -> list[Step]:
        """The cheapest way to choose senders, each way priced rank by rank."""
        has_copies = FREE in before.slots
        ways: list[Step] = []
        if relocates:
            relocate = Relocate(*self.space.layouts(before, after), domains=self.cluster.domains)
            if self.space.same_ranks and not len(relocate.pairs):
                return self._split(before, after)
            ways.append(relocate)
        if "exchange" in self.ops and (has_copies or not ways):
            old, new = self.space.layouts(before, after)
            by_turns = Exchange(old, new, round_robin_senders(old, new) if has_copies else ())
            if self.problem.fixed_sizes and (balanced := balanced_exchange(by_turns, self.cluster.domains)):
                ways.append(balanced)
            else:
                ways += [
                    step for route in options * has_copies for step in self._exchange(before, after, route)
                ]
                ways.append(by_turns)
        return [min(ways, key=lambda step: self.problem.seconds([step]))] if len(ways) > 1 else ways
