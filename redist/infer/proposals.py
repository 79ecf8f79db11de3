"""The states worth trying next.

Trying every slot for every atom would swamp the search, so proposals are aimed. Atoms of one level
and size are nearly interchangeable: only how many of them move is varied. An atom that moves takes
its own goal if it can, and otherwise a place from one of three pools: *wanted* (the goal holds it and
the state does not), *unwanted* (the reverse), or *spare* (neither does).

A proposal says nothing of how to get there, or whether an operator can.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from redist.infer.states import FILLED, FREE, PENDING, State, StateSpace, mask_of, state_of
from redist.ops import one_dimension_at_a_time


class Proposals:
    """What to try from one state."""

    def __init__(self, space: StateSpace, state: State) -> None:
        self.space, self.state = space, state
        self.slots, self.goal = state.slots, space.goals[state.side]
        self.frame = space.frames[state.side]
        goal, held = space.goal, state.held
        # Frames list outer atoms first, and so do the pools.
        self.wanted = [place for place in goal.slots if place >= 0 and not held >> place & 1]
        self.unwanted = [place for place in self.slots if place >= 0 and not goal.held >> place & 1]
        unused = (*space.places.spare, *space.start.slots)
        self.spare = [place for place in unused if place >= 0 and not (held | goal.held) >> place & 1]
        # These may give the same tiles as other places do: 2 parts, then 3, are 3 parts, then 2.
        self.clashing = [place for place in self.spare if space.places.clashes[place]]
        clashes = space.places.clashes
        self.open_goals, spare = (
            [p for p in pool if not clashes[p] & held] for pool in (self.wanted, self.spare)
        )
        self.parking = [self.open_goals + spare, *[spare + self.open_goals] * bool(self.open_goals)]
        if self.clashing:
            self.parking.append([p for p in spare if clashes[p]] + self.parking[0])
        astray = [atom for atom, slot in enumerate(self.slots) if slot != self.goal[atom]]
        self.unreduced = [atom for atom in astray if self.slots[atom] == PENDING]
        self.misplaced = [atom for atom in astray if self.slots[atom] >= 0]
        self.free = [atom for atom, slot in enumerate(self.slots) if slot == FREE]

    def states(self, ops: Collection[str]) -> Iterator[State | None]:
        """States may repeat, and None stands for one that did not fit."""
        exchange = "exchange" in ops
        ready = [atom for atom in self.free if self.goal[atom] in self.wanted]
        if ready and (state := next(self._placed(ready, [()]))) and self.space.places.tile(state.held):
            yield state
            # It costs nothing and all that follows is smaller; only an odd mesh has a use for the copies.
            if self.space.last == 0 and self.frame.aligned:
                return
        unreduced = self._by_need(self.unreduced)
        yield from self._parked(unreduced)
        yield from self._freed(unreduced[::-1])
        yield from self._parked(self._by_need(self.free))
        if not exchange and (state := self.space.in_last_frame(self.state)):
            yield state
        # Uneven places can only be taken and left in their order, as all places must for MindSpore.
        if one_dimension_at_a_time(ops) or self.space.places.uneven_mask:
            yield from self._runs()
        if one_dimension_at_a_time(ops):
            return
        if not unreduced or self.state.side == self.space.last:
            yield from self._tails() if exchange else self._relocations()
        if exchange:
            yield from self._stages()
            yield from self._landings()
        yield from self._parked(self._by_need(self.misplaced))
        # Trading unwanted places for wanted ones leaves only a relocation to do.
        yield from self._parked(self._by_need(a for a in self.misplaced if self.slots[a] in self.unwanted))
        # An inner atom that parks lets all of its domain's ranks send what an outer atom wants.
        level_of = dict(zip(self.goal, self.frame.levels))
        yield from self._parked(
            [a for a in self.misplaced if level_of.get(self.slots[a], 0) > self.frame.levels[a]]
        )
        yield from self._freed(sorted(reversed(self.misplaced), key=lambda atom: self.goal[atom] != FREE))

    def _by_need(self, atoms: Iterable[int]) -> list[int]:
        """First the atoms whose goal is there for the taking, then those that have one."""
        return sorted(atoms, key=lambda atom: (self.goal[atom] not in self.wanted, self.goal[atom] < 0))

    def _assigned(
        self, side: int, slots: list[int], atoms: Iterable[int], pool: Sequence[int]
    ) -> State | None:
        """The slots with each atom on the first place of the pool that fits; None if one finds none."""
        places, sizes = self.space.places, self.space.frames[side].sizes
        held = mask_of(slots)
        for atom in atoms:
            for place in pool:
                if places.sizes[place] == sizes[atom] and not (1 << place | places.clashes[place]) & held:
                    slots[atom] = place
                    held |= 1 << place
                    break
            else:
                return None
        return State(side, tuple(slots), held)

    def _placed(self, movers: Sequence[int], pools: Iterable[Sequence[int]]) -> Iterator[State | None]:
        """The movers on places that are not held now: their own goals, or else each pool's in turn."""
        slots, rest = list(self.slots), []
        for atom in movers:
            slots[atom] = self.goal[atom]
            if slots[atom] not in self.open_goals:
                slots[atom] = FREE
                rest += [atom]
        for pool in pools if rest else [()]:
            yield self._assigned(self.state.side, slots[:], rest, pool)

    def _parked(self, atoms: Sequence[int]) -> Iterator[State | None]:
        """Some of the atoms on new places: a split, a permute or a reduce-scatter."""
        for movers in self.frame.subsets(atoms)[:-1]:
            yield from self._placed(movers, self.parking)
            if self.space.places.uneven_mask:  # an uneven goal must wait for the places above it
                slots = [FREE if atom in movers else slot for atom, slot in enumerate(self.slots)]
                yield self._assigned(self.state.side, slots, movers, self.spare)

    def _freed(self, atoms: Sequence[int]) -> Iterator[State]:
        """Some of the atoms set free: a concat or an all-reduce."""
        for movers in self.frame.subsets(atoms)[:-1]:
            yield state_of(self.state.side, [FREE if a in movers else s for a, s in enumerate(self.slots)])

    def _runs(self) -> Iterator[State]:
        """Each unbroken run of misplaced atoms: set free, at its goal, or parked on another run."""
        places = self.space.places
        atom_on = {self.slots[atom]: atom for atom in self.misplaced}
        vacant = [run for pool in (self.wanted, self.spare) for run in places.runs(mask_of(pool))]
        for run in places.runs(mask_of(list(atom_on))):
            for first, last in itertools.combinations(range(len(run) + 1), 2):
                movers = [atom_on[place] for place in run[first:last]]
                parkings = [other[: len(movers)] for other in vacant if len(other) >= len(movers)]
                for new in ([FREE] * len(movers), [self.goal[atom] for atom in movers], *parkings):
                    slots = list(self.slots)
                    for atom, slot in zip(movers, new):
                        fits = slot == FREE or (
                            slot not in slots and slot >= 0 and places.sizes[slot] == self.frame.sizes[atom]
                        )
                        if not fits:
                            break
                        slots[atom] = slot
                    else:
                        yield state_of(self.state.side, slots)

    def _relocations(self) -> Iterator[State]:
        """The same places on other atoms, up to each level: on its goal, for a place that has one."""
        space, frame, goal = self.space, self.space.frames[-1], self.space.goal.slots
        now = space.slots_in_last_frame(self.state)
        held = [place for place in self.slots if place >= 0]
        for top in sorted({0, *frame.levels}, reverse=True):
            movable = [a for a, slot in enumerate(now) if slot != PENDING and frame.levels[a] <= top]
            slots = [FREE if atom in movable else slot for atom, slot in enumerate(now)]
            for atom in movable:
                if goal[atom] in held and goal[atom] not in slots:
                    slots[atom] = goal[atom]
            # The other places go to atoms that will trade them for a goal, or to the cheapest to gather.
            for preference in (
                lambda a: (goal[a] < 0, now[a] < 0, frame.levels[a]),
                lambda a: (frame.levels[a], goal[a] < 0),
                lambda a: (goal[a] < 0, -frame.levels[a]),
                lambda a: (goal[a] >= 0, frame.levels[a]),
            ):
                moved = list(slots)
                for atom in sorted((a for a in movable if slots[a] == FREE), key=preference):
                    fitting = (
                        p for p in held if p not in moved and space.places.sizes[p] == frame.sizes[atom]
                    )
                    moved[atom] = next(fitting, FREE)
                yield state_of(space.last, moved)
        if not self.unreduced:
            yield from self._tails()

    def _tails(self) -> Iterator[State]:
        """The goal, but for reductions still to do and for free atoms that a last concat will free."""
        space, goal = self.space, self.space.goal
        now = space.slots_in_last_frame(self.state)
        base = [FREE if slot == FILLED else slot for slot in goal.slots]
        for atom in self.unreduced:
            base[atom] = PENDING
        keeps = [slot in self.unwanted and not space.places.clashes[slot] & goal.held for slot in now]
        loose = sorted((a for a, slot in enumerate(base) if slot == FREE), key=lambda a: not keeps[a])
        pools = [self.unwanted + self.spare, self.spare + self.unwanted] if self.unwanted else [self.spare]
        if self.clashing:
            pools.append(self.clashing + self.unwanted + self.spare)
        for holders in space.frames[-1].subsets(loose):
            slots = [now[a] if a in holders and keeps[a] else slot for a, slot in enumerate(base)]
            rest = [atom for atom in holders if not keeps[atom]]
            yield from filter(None, (self._assigned(space.last, list(slots), rest, pool) for pool in pools))

    def _landings(self) -> Iterator[State]:
        """The goal, with some inner atoms elsewhere, so that all of a domain's links share what enters it.

        The first to go elsewhere are those whose goal an outer atom holds now.
        """
        space, frame, goal = self.space, self.space.frames[-1], self.space.goal.slots
        if self.unreduced:
            return
        outermost = max(frame.levels, default=0)
        level_of = dict(zip(self.slots, self.frame.levels))
        inner = [a for a, slot in enumerate(goal) if slot >= 0 and frame.levels[a] < outermost]
        inner.sort(key=lambda atom: -level_of.get(goal[atom], 0))
        near = [place for place in self.unwanted if level_of[place] < outermost]
        for movers in frame.subsets(inner)[:-1]:
            for pool in (near + self.spare, self.spare) if near else (self.spare,):
                slots = [FREE if atom in movers or slot == FILLED else slot for atom, slot in enumerate(goal)]
                if state := self._assigned(space.last, slots, movers, pool):
                    yield state

    def _stages(self) -> Iterator[State]:
        """The atoms on one side of a level at their goals, and those they displace on what they leave."""
        levels = self.frame.levels
        movable = [atom for atom, slot in enumerate(self.slots) if slot != PENDING]
        for top, outer in itertools.product(sorted(set(levels))[:-1], (True, False)):
            side = [atom for atom in movable if (levels[atom] > top) == outer]
            # An inner stage must not disturb the outer atoms.
            barred = [] if outer else [self.slots[atom] for atom in movable if atom not in side]
            arriving = [atom for atom in side if self.goal[atom] >= 0 and self.goal[atom] not in barred]
            taken = [self.goal[atom] for atom in arriving]
            left = [self.slots[a] for a in arriving if self.slots[a] >= 0 and self.slots[a] not in taken]
            displaced = [a for a in movable if a not in arriving and self.slots[a] in taken]
            slots = [
                self.goal[a] if a in arriving else FREE if a in displaced else slot
                for a, slot in enumerate(self.slots)
            ]
            for pool in (left + self.wanted + self.spare, self.wanted + self.spare + left):
                if state := self._assigned(self.state.side, list(slots), displaced, pool):
                    yield state


def every_state(space: StateSpace, state: State) -> Iterator[State]:
    """All that one portable step could lead to, for meshes small enough to try everything."""
    places, slots = space.places, state.slots
    frame, goal = space.frames[state.side], space.goals[state.side]
    unheld = [p for p, clash in enumerate(places.clashes) if not (1 << p | clash) & state.held]
    holding = [atom for atom, slot in enumerate(slots) if slot >= 0]
    unreduced = [atom for atom, slot in enumerate(slots) if slot == PENDING and goal[atom] != PENDING]
    for atoms in ([atom for atom, slot in enumerate(slots) if slot == FREE], holding, unreduced):
        for count in range(1, len(atoms) + 1):
            for movers in itertools.combinations(atoms, count):
                options = [[p for p in unheld if places.sizes[p] == frame.sizes[atom]] for atom in movers]
                for chosen in ((FREE,) * count, *itertools.product(*options)):
                    if chosen[0] == FREE or len(set(chosen)) == count:
                        new = dict(zip(movers, chosen))
                        yield state_of(state.side, [new.get(atom, slot) for atom, slot in enumerate(slots)])
    for side in {state.side, state.side if unreduced else space.last}:
        now = slots if side == state.side else space.slots_in_last_frame(state)
        for held in itertools.combinations(range(len(places.sizes)), len(holding)):
            if not places.same_cut(state.held, mask_of(held)):
                continue
            for takers in itertools.permutations([a for a, s in enumerate(now) if s != PENDING], len(held)):
                if all(space.frames[side].sizes[a] == places.sizes[p] for a, p in zip(takers, held)):
                    new = dict(zip(takers, held))
                    yield state_of(
                        side, [new.get(a, PENDING if s == PENDING else FREE) for a, s in enumerate(now)]
                    )
