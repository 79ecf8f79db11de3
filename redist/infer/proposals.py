"""The states worth trying next.

Trying every slot for every atom would swamp the search, so proposals are aimed. Atoms of one level
and size are nearly interchangeable: only how many of them move is varied. An atom that moves takes
its own goal if it can, and otherwise a place from one of a few pools.

A proposal says nothing of how to get there, or whether an operator can.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from redist.infer.space import FILLED, FREE, PENDING, Space, State, state_of


class Proposals:
    """What to try from one state."""

    def __init__(self, space: Space, state: State) -> None:
        self.space, self.state = space, state
        self.slots, self.goal = state.slots, space.goals[state.side]
        self.frame, self.last_frame = space.frames[state.side], space.frames[-1]
        self.atoms = range(len(self.slots))
        goal, held = space.goal, state.held
        # Frames list outer atoms first, and so do these pools.
        self.wanted = [place for place in goal.slots if place >= 0 and not held >> place & 1]
        self.unwanted = [place for place in self.slots if place >= 0 and not goal.held >> place & 1]
        taken = held | goal.held
        self.spare = [place for place in space.places.spare if not taken >> place & 1]
        self.spare += [place for place in space.start.slots if place >= 0 and not taken >> place & 1]
        self.unreduced = [a for a in self.atoms if self.slots[a] == PENDING and self.goal[a] != PENDING]
        self.free = [a for a in self.atoms if self.slots[a] == FREE]
        self.misplaced = [a for a in self.atoms if self.slots[a] >= 0 and self.slots[a] != self.goal[a]]

    def states(self, ops: Collection[str]) -> Iterator[State]:
        if ready := [a for a in self.free if self.goal[a] in self.wanted]:
            state = self._placed(ready, [])
            if state and self.space.places.tile(state.held):
                yield state  # costs nothing, and all that follows is smaller
                return
        if self.unreduced:
            yield from self._reductions()
            yield from self._splits()
        elif "exchange" in ops:
            yield from self._tails()
            yield from self._stages()
        else:
            yield from self._splits()
        if "exchange" not in ops or not self.unreduced:
            yield from self._concats(every="exchange" not in ops)
            yield from self._permutes()
        if "exchange" not in ops:
            yield from self._relocations()
            yield from filter(None, [self.space.in_last_frame(self.state)])

    def _subsets(self, atoms: Iterable[int], frame_side: int | None = None) -> Iterator[list[int]]:
        """Each way to take the first few of `atoms` from each level and size, the empty one too."""
        frame = self.frame if frame_side is None else self.space.frames[frame_side]
        kinds: dict[tuple[int, int], list[int]] = {}
        for atom in atoms:
            kinds.setdefault((frame.levels[atom], frame.sizes[atom]), []).append(atom)
        prefixes = [[same[:count] for count in range(len(same), -1, -1)] for same in kinds.values()]
        for choice in itertools.product(*prefixes):
            yield sum(choice, [])  # noqa: RUF017

    def _assign(self, side: int, slots: list[int], atoms: Iterable[int], pool: Sequence[int]) -> State | None:
        """Give each atom the first place of the pool that fits it and is not held yet."""
        places, sizes = self.space.places, self.space.frames[side].sizes
        held = 0
        for slot in slots:
            if slot >= 0:
                held |= 1 << slot
        for atom in atoms:
            for place in pool:
                if places.sizes[place] == sizes[atom] and not (
                    held >> place & 1 or places.clashes[place] & held
                ):
                    slots[atom] = place
                    held |= 1 << place
                    break
            else:
                return None
        return State(side, tuple(slots), held)

    def _placed(self, movers: Sequence[int], pool: Sequence[int]) -> State | None:
        """The movers on places that are not held now: their own goals, or else the pool's."""
        slots, rest, clashes = list(self.slots), [], self.space.places.clashes
        for atom in movers:
            goal = self.goal[atom]
            if goal in self.wanted and not clashes[goal] & self.state.held:
                slots[atom] = goal
            else:
                slots[atom] = FREE
                rest.append(atom)
        return self._assign(
            self.state.side, slots, rest, [p for p in pool if not clashes[p] & self.state.held]
        )

    def _parked(self, atoms: Iterable[int]) -> Iterator[State]:
        for movers in self._subsets(atoms):
            if movers:
                first = self._placed(movers, self.wanted + self.spare)
                second = self._placed(movers, self.spare + self.wanted) if self.wanted else None
                yield from filter(None, (first, second))

    def _by_need(self, atoms: Iterable[int]) -> list[int]:
        """First the atoms whose goal is there for the taking, then those that have one."""
        return sorted(atoms, key=lambda atom: (self.goal[atom] not in self.wanted, self.goal[atom] < 0))

    def _freed(self, atoms: Iterable[int]) -> State:
        slots = list(self.slots)
        for atom in atoms:
            slots[atom] = FREE
        return state_of(self.state.side, slots)

    def _splits(self) -> Iterator[State]:
        return self._parked(self._by_need(self.free))

    def _reductions(self) -> Iterator[State]:
        atoms = self._by_need(self.unreduced)
        yield from self._parked(atoms)
        yield from map(self._freed, filter(None, self._subsets(reversed(atoms))))

    def _concats(self, *, every: bool) -> Iterator[State]:
        atoms = [a for a in reversed(self.misplaced) if every or self.goal[a] == FREE]
        atoms.sort(key=lambda atom: self.goal[atom] != FREE)
        yield from map(self._freed, filter(None, self._subsets(atoms)))

    def _permutes(self) -> Iterator[State]:
        yield from self._parked(self._by_need(self.misplaced))
        # Trading unwanted places for wanted ones leaves only a relocation to do.
        yield from self._parked(self._by_need(a for a in self.misplaced if self.slots[a] in self.unwanted))

    def _relocations(self) -> Iterator[State]:
        """The same places on other atoms: each on its goal where it has one."""
        if self.unreduced and self.state.side != self.space.last:
            return
        space, frame, last = self.space, self.last_frame, self.space.last
        now = [self.slots[space.twins[b]] if b in space.twins else FREE for b in range(len(frame.atoms))]
        now = list(self.slots) if self.state.side == last else now
        held = [place for place in self.slots if place >= 0]
        for top in sorted(set(frame.levels) or {0}, reverse=True):
            movable = [a for a, slot in enumerate(now) if slot != PENDING and frame.levels[a] <= top]
            slots = [FREE if a in movable else slot for a, slot in enumerate(now)]
            for atom in movable:
                if space.goal.slots[atom] in held and space.goal.slots[atom] not in slots:
                    slots[atom] = space.goal.slots[atom]
            idle = [a for a in movable if slots[a] == FREE]
            for order in (
                lambda a: (space.goal.slots[a] < 0, now[a] < 0, frame.levels[a]),
                lambda a: (frame.levels[a], space.goal.slots[a] < 0),
                lambda a: (space.goal.slots[a] < 0, -frame.levels[a]),
            ):
                moved = list(slots)
                for place in held:
                    fitting = (
                        a for a in sorted(idle, key=order) if frame.sizes[a] == space.places.sizes[place]
                    )
                    if (
                        place not in moved
                        and (atom := next((a for a in fitting if moved[a] == FREE), -1)) >= 0
                    ):
                        moved[atom] = place
                yield state_of(last, moved)

    def _tails(self) -> Iterator[State]:
        """The goal with some of its free atoms still holding places, so that only a concat is left."""
        space, goal, last = self.space, self.space.goal.slots, self.space.last
        now = (
            self.slots
            if self.state.side == last
            else [self.slots[space.twins[b]] if b in space.twins else FREE for b in range(len(goal))]
        )
        clashes = space.places.clashes
        keeps = [slot in self.unwanted and not clashes[slot] & space.goal.held for slot in now]
        loose = sorted(
            (a for a, slot in enumerate(goal) if slot in (FREE, FILLED)), key=lambda a: not keeps[a]
        )
        for holders in self._subsets(loose, last):
            slots = [FREE if slot == FILLED else slot for slot in goal]
            for atom in holders:
                slots[atom] = now[atom] if keeps[atom] else FREE
            rest = [atom for atom in holders if not keeps[atom]]
            pools = (
                [self.unwanted + self.spare, self.spare + self.unwanted]
                if rest and self.unwanted
                else [self.spare]
            )
            yield from filter(None, (self._assign(last, list(slots), rest, pool) for pool in pools))

    def _stages(self) -> Iterator[State]:
        """The atoms on one side of a level at their goals, and the others taking what those leave."""
        levels = self.frame.levels
        for top in sorted(set(levels))[:-1]:
            for outer in (True, False):
                arriving = [a for a in self.atoms if (levels[a] > top) == outer and self.goal[a] >= 0]
                others = [a for a in self.atoms if (levels[a] > top) != outer and self.slots[a] != PENDING]
                slots = list(self.slots)
                for atom in arriving:
                    if outer or self.goal[atom] not in [self.slots[a] for a in others]:
                        slots[atom] = self.goal[atom]
                taken = [slots[atom] for atom in arriving]
                left = [self.slots[a] for a in arriving if self.slots[a] >= 0 and self.slots[a] not in taken]
                displaced = [a for a in others if slots[a] >= 0 and slots[a] in taken]
                for atom in displaced:
                    slots[atom] = FREE
                if len({s for s in slots if s >= 0}) == sum(s >= 0 for s in slots):
                    yield from filter(
                        None,
                        [self._assign(self.state.side, slots, displaced, left + self.wanted + self.spare)],
                    )
