"""The layouts that a search may pass through, in a form that is quick to change and compare.

A state gives each atom of a frame a slot: the place that it holds, or FREE, or PENDING. Its size
depends on the number of atoms, never on the number of devices.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from redist.infer.factored_mesh import Frame, atoms_of
from redist.infer.greedy import can_stay_pending
from redist.infer.places import Places
from redist.infer.spans import Dimension
from redist.layout import Layout, digits_of, rank_order
from redist.layout.layout import unchecked_layout
from redist.layout.mesh import boundaries, factored

FREE = -1  # ranks along the atom hold copies
PENDING = -2  # they hold partial terms
FILLED = -3  # in a goal: the atom starts a reduction at the very end, so it may hold anything until then

Slots = tuple[int, ...]


class State(NamedTuple):
    side: int  # the frame: 0 is the source's, and the last is the target's
    slots: Slots
    held: int  # the places in `slots`, as a mask


def mask_of(slots: Sequence[int]) -> int:
    held = 0
    for slot in slots:
        if slot >= 0:
            held |= 1 << slot
    return held


def state_of(side: int, slots: Sequence[int]) -> State:
    return State(side, tuple(slots), mask_of(slots))


class StateSpace:
    """One frame if the two meshes refine to the same atoms, and otherwise one for each end."""

    def __init__(self, source: Layout, target: Layout, domains: tuple[int, ...]) -> None:
        self.source, self.target = source, target
        self.same_order = rank_order(source.mesh) == rank_order(target.mesh)
        first = atoms_of(source.mesh, target.mesh, domains)
        second = first if source.mesh == target.mesh else atoms_of(target.mesh, source.mesh, domains)
        if self.same_order and first == second:
            self.frames = [Frame([source.mesh, target.mesh], first, domains)]
        else:
            self.frames = [Frame([source.mesh], first, domains), Frame([target.mesh], second, domains)]
        self.last = len(self.frames) - 1
        self.same_ranks = self.same_order or {*rank_order(source.mesh)} == {*rank_order(target.mesh)}
        # For each atom of the target's frame that the source's has too, its number there.
        self.twins = {
            b: first.index(atom) for b, atom in enumerate(second) if self.same_order and atom in first
        }

        ends = [(source, self.frames[0]), (target, self.frames[-1])]
        cutting = [[frame.atoms_in(end.mesh, axes) for axes in end.tensor_map] for end, frame in ends]
        primes = [
            [[frame.sizes[a] for a in atoms] for atoms in dims] for dims, (_, frame) in zip(cutting, ends)
        ]
        self.places = Places(
            (source, target), primes, Counter(self.frames[0].sizes) | Counter(self.frames[-1].sizes)
        )
        start, goal = ([FREE] * len(frame.atoms) for _, frame in ends)
        for slots, dims, places, (end, frame) in zip((start, goal), cutting, self.places.ends, ends):
            for atoms, held in zip(dims, places):
                for atom, place in zip(atoms, held):
                    slots[atom] = place
            for atom in frame.atoms_in(end.mesh, end.unreduced):
                slots[atom] = PENDING
        for atom, slot in enumerate(goal):
            stays = (
                atom in self.twins and start[self.twins[atom]] == PENDING and can_stay_pending(source, target)
            )
            if slot == PENDING and not stays:
                goal[atom] = FILLED
        self.start, self.goal = state_of(0, start), state_of(self.last, goal)
        # An atom that the target's frame lacks has no place to go to.
        goal_of_twin = {a: goal[b] for b, a in self.twins.items()}
        self.goals = [tuple(goal_of_twin.get(a, FREE) for a in range(len(first))), self.goal.slots][
            -len(self.frames) :
        ]

    def slots_in_last_frame(self, state: State) -> Sequence[int]:
        """What the atoms of the target's frame hold in a state, as far as its own frame has them."""
        if state.side == self.last:
            return state.slots
        return [state.slots[self.twins[b]] if b in self.twins else FREE for b in range(len(self.goal.slots))]

    def in_last_frame(self, state: State) -> State | None:
        """The same layout in the target's frame, if it uses only atoms that both frames have."""
        slots = self.slots_in_last_frame(state)
        same = len(slots) - slots.count(FREE) == len(state.slots) - state.slots.count(FREE)
        return state_of(self.last, slots) if same and self.same_ranks else None

    def likeness(self, state: State) -> Hashable:
        """Equal for states that differ only by swapping alike atoms, or places that the goal lacks.

        Such states have nearly the same future, so a search need only go on from the cheapest.
        """
        frame, goal = self.frames[state.side], self.goals[state.side]
        kinds = frame.kinds
        holder = dict(zip(state.slots, kinds))
        owner = dict(zip(goal, kinds))
        plain = self.places.interchangeable & ~(self.goal.held & ~mask_of(goal))
        return state.side, *sorted(
            (kind, slot < 0 and slot, 0)
            if slot == wanted
            else (
                kind,
                slot if slot < 0 else owner.get(slot, -4) if plain >> slot & 1 else -5 - slot,
                wanted if wanted < 0 else holder.get(wanted, -4),
            )
            for kind, slot, wanted in zip(kinds, state.slots, goal)
        )

    @property
    def end(self) -> State:
        """The target itself: the goal, with its new reductions started."""
        return state_of(self.last, [PENDING if slot == FILLED else slot for slot in self.goal.slots])

    def ends_in_one_view(self) -> tuple[Layout, Layout]:
        """The source and the target, in shapes as alike as their cuts allow."""
        if self.places.view(self.start.held, self.goal.held) is None:
            return self.source, self.target
        return self.layout(self.start, self.goal.held), self.layout(
            self.end, self.start.held, self.target.reduce
        )

    def layouts(self, before: State, after: State) -> tuple[Layout, Layout]:
        """Two states as layouts, of one shape unless the problem's own shapes keep them apart."""
        return self.layout(before, after.held), self.layout(after, before.held)

    def layout(self, state: State, other: int, reduce: str | None = None) -> Layout:
        """A state as a layout that a step can join to a state that holds the places `other`."""
        view = self.places.view(state.held, other)
        assert view is not None
        frame, slots = self.frames[state.side], state.slots
        follower = {a: b for dimension in view for a, b in zip(dimension.places, dimension.places[1:])}
        # Neighbouring atoms that act as one need no boundary between them.
        needed = {
            atom.stride
            for atom, slot, minor in zip(frame.atoms, slots, slots[1:])
            if minor != (follower.get(slot) if slot >= 0 else slot)
        }
        mesh = min(frame.meshes, key=lambda mesh: len(needed - boundaries(mesh)))
        mesh, _ = factored(mesh, needed)
        axis_at = {stride * size: name for name, (stride, size) in digits_of(mesh).items() if size > 1}
        axes: dict[int, list[str]] = {}
        for (stride, size), slot in zip(frame.atoms, slots):
            if stride * size in axis_at:
                axes.setdefault(slot, []).append(axis_at[stride * size])
        return unchecked_layout(
            mesh,
            tuple([dimension.length for dimension in view]),
            tuple([_axes_of(dimension, axes) for dimension in view]),
            tuple(axes.get(PENDING, ())),
            reduce or self.source.reduce,
            cuts=tuple([dimension.cut for dimension in view]),
        )


def _axes_of(dimension: Dimension, axes: dict[int, list[str]]) -> tuple[str, ...]:
    return tuple([axis for place in dimension.places for axis in axes.get(place, ())])
