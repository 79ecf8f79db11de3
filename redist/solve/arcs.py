"""Joins two states by the operator that fits, and prices it without listing any device."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from redist.cost import Cluster, GroupTraffic, PairTraffic, step_traffic
from redist.cost.traffic import group_spreads
from redist.infer.space import FILLED, FREE, PENDING, Space, State
from redist.ops import OPERATORS, Exchange, Fill, Relocate, Scale, Split, Step, one_dimension_at_a_time
from redist.solve.graph import Arc
from redist.solve.routing import route_traffic, routes
from redist.solve.senders import balanced_exchange, taking_turns

TARGET = "target"
_HOPE = 0.6  # an exchange with no closed form enters the graph at this share of its likely price


class Arcs:
    def __init__(
        self, space: Space, cluster: Cluster, itemsize: float, ops: Collection[str], listing: bool
    ) -> None:
        """With `listing`, an exchange may list its transfers, which ties it to the tensor's sizes."""
        self.space, self.cluster, self.itemsize, self.ops, self.listing = (
            space,
            cluster,
            itemsize,
            ops,
            listing,
        )
        self.levels = len(cluster.levels)
        self.uneven = sum(span.mask for span in space.places.uneven)
        self.as_mindspore = one_dimension_at_a_time(ops)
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
            return [self._collective("reduce_scatter" if gained else "all_reduce", before, after, moved)]
        if gained.bit_count() == len(moved) and not lost:
            return [Arc(before, after, 0.0, partial(self._split, before, after))]
        named = None
        if lost.bit_count() == len(moved) and gained.bit_count() in (0, len(moved)):
            if not self.as_mindspore or self._one_run(before, after):
                named = self._collective("permute" if gained else "concat", before, after, moved)
        # Where groups straddle domains, a copy outside a rank's group may be nearer than the one in it.
        if named and (self.space.frames[before.side].aligned or FREE not in before.slots):
            return [named]
        return [named, self._point_to_point(before, after)]

    def _one_run(self, before: State, after: State) -> bool:
        """Whether atoms leave one dimension, and arrive at no more than one, in the same order."""
        runs = self.space.places.runs(before.held & ~after.held)
        if len(runs) > 1:
            return False
        arrivals = tuple([after.slots[before.slots.index(place)] for place in runs[0]])
        return arrivals[0] == FREE or self.space.places.runs(after.held & ~before.held) == [arrivals]

    def to_target(self, state: State) -> Arc | None:
        """The local steps that end a plan, if no others are needed."""
        space, goal = self.space, self.space.goal
        if state.side != goal.side:
            return None
        if state.slots != goal.slots:
            if FILLED not in goal.slots:
                return None
            for slot, wanted in zip(state.slots, goal.slots):
                if slot != wanted and (slot == PENDING or (slot != FREE and wanted != FILLED)):
                    return None
            views = [space.places.view(*pair) for pair in ((state.held, goal.held), (goal.held, state.held))]
            if None in views or len({tuple(d.length for d in view or ()) for view in views}) > 1:
                return None
        return Arc(state, TARGET, 0.0, partial(self._finish, state), tie_break=0)

    def _finish(self, state: State) -> list[Step]:
        space, goal, reduce = self.space, self.space.goal, self.space.target.reduce
        steps: list[Step] = []
        if PENDING in state.slots and space.source.reduce != reduce:
            steps.append(Scale(space.layout(state, goal.held), space.layout(state, goal.held, reduce)))
        if FILLED in goal.slots:
            steps.append(
                Fill(space.layout(state, goal.held, reduce), space.layout(space.end, state.held, reduce))
            )
        return steps

    def _split(self, before: State, after: State) -> list[Step]:
        return [Split(*self.space.layouts(before, after))]

    def _collective(self, op: str, before: State, after: State, atoms: list[int]) -> Arc | None:
        message = self.space.places.tile(before.held | after.held)
        if op not in self.ops or not message:
            return None
        key = (op, message, before.side, *atoms)
        seconds = self._seconds.get(key)
        if seconds is None:
            spreads = group_spreads(self.space.frames[before.side].groups(atoms), self.cluster.domains)
            whole = message * (1 if op == "all_reduce" else spreads[0][-1]) * self.itemsize
            seconds = self._seconds[key] = self.cluster.seconds(GroupTraffic(op, whole, spreads))
        return Arc(before, after, seconds, partial(self._build_collective, op, before, after, atoms))

    def _build_collective(self, op: str, before: State, after: State, atoms: list[int]) -> list[Step]:
        groups = self.space.frames[before.side].groups(atoms)
        return [OPERATORS[op](*self.space.layouts(before, after), groups)]  # type: ignore[call-arg]

    def _point_to_point(self, before: State, after: State) -> Arc | None:
        space, places = self.space, self.space.places
        frame = space.frames[after.side]
        relocates = "relocate" in self.ops and places.same_cut(before.held, after.held)
        relocates = relocates and space.frames[before.side].mesh.size >= frame.mesh.size
        if not relocates and "exchange" not in self.ops:
            return None
        compatible = places.tile(before.held | after.held)
        if not compatible and places.view(before.held, after.held) is None:
            return None
        tile_bytes = places.tile(after.held) * self.itemsize
        if before.side != after.side:
            seconds = _HOPE * self._guess(before, after, tile_bytes)
            return Arc(before, after, seconds, _Once(self._searched, before, after, [], relocates), False, 5)
        options = routes(frame, before.slots, after.slots)
        prices = [self._price(route_traffic(frame, route, tile_bytes, self.levels)) for route in options]
        seconds = min(prices)
        best = options[prices.index(seconds)]
        relocates_best = relocates and seconds == prices[0]
        if frame.aligned and compatible and not (before.held ^ after.held) & self.uneven:
            if relocates_best:
                return Arc(before, after, seconds, partial(self._relocate, before, after))
            if "exchange" in self.ops:
                return Arc(before, after, seconds, partial(self._exchange, before, after, best), tie_break=5)
        else:
            seconds *= _HOPE
        return Arc(before, after, seconds, _Once(self._searched, before, after, options, relocates), False, 5)

    def _price(self, traffic: PairTraffic) -> float:
        seconds = self._seconds.get(traffic)
        if seconds is None:
            seconds = self._seconds[traffic] = self.cluster.seconds(traffic)
        return seconds

    def _guess(self, before: State, after: State, tile_bytes: float) -> float:
        """Between frames: the tile arrives over the outermost level that the old places lie on."""
        frame, twins = self.space.frames[before.side], {a: b for b, a in self.space.twins.items()}
        moved = [
            a
            for a, slot in enumerate(before.slots)
            if slot >= 0 and (a not in twins or after.slots[twins[a]] != slot)
        ]
        if not moved:
            return 0.0
        level = max(frame.levels[atom] for atom in moved)
        return self._price(PairTraffic(tuple([tile_bytes * (at == level) for at in range(self.levels)]), 1))

    def _relocate(self, before: State, after: State) -> list[Step]:
        return [Relocate(*self.space.layouts(before, after), domains=self.cluster.domains)]

    def _exchange(self, before: State, after: State, route: list[int]) -> list[Step]:
        atoms = self.space.frames[after.side].atoms
        senders = tuple([atoms[leader] for leader, slot in zip(route, before.slots) if slot == FREE])
        return [Exchange(*self.space.layouts(before, after), senders)]

    def _searched(
        self, before: State, after: State, options: Sequence[list[int]], relocates: bool
    ) -> list[Step]:
        """The best of the ways to choose senders, each priced rank by rank."""
        old, new = self.space.layouts(before, after)
        steps = self._relocate(before, after) if relocates and old.shape == new.shape else []
        if "exchange" in self.ops and not (steps and FREE not in before.slots):
            rules = [step for route in options for step in self._exchange(before, after, route)]
            rule = Exchange(old, new, taking_turns(old, new) if FREE in before.slots else ())
            balanced = balanced_exchange(rule, self.cluster.domains) if self.listing else None
            steps += [balanced] if balanced else rules or [rule]
        if len(steps) > 1:
            steps = [
                min(
                    steps,
                    key=lambda s: self.cluster.seconds(step_traffic(s, self.itemsize, self.cluster.domains)),
                )
            ]
        return steps


class _Once:
    """A call whose result is kept, so that a step is not searched for again once it is chosen."""

    def __init__(self, *call: object) -> None:
        self.call, self.steps = partial(*call), None

    def __call__(self) -> Sequence[Step]:
        if self.steps is None:
            self.steps = self.call()
        return self.steps
