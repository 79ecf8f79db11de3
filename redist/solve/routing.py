"""Exchanges between two states of one frame, worked out atom by atom.

A receiver's sender is fixed along each atom in one of three ways. An atom whose place the receiver
also holds *follows* the receiver's atom for that place. An atom whose place it does not hold is
*open*: the receiver hears from all ranks along it. A free atom may follow any atom of its size.
"""

from __future__ import annotations

from redist.cost import PairTraffic
from redist.infer.factored_mesh import Frame
from redist.infer.states import FREE, PENDING, Slots

OPEN = -1


def routes(frame: Frame, before: Slots, after: Slots) -> list[list[int]]:
    """For each atom the one that it follows: a balanced choice, and if it differs, a near one.

    Balanced: no two atoms follow the same one, so every rank sends as much as it receives.
    Near: free atoms above the levels that data must cross follow themselves, so nothing goes further.
    """
    holder = {place: atom for atom, place in enumerate(after) if place >= 0}
    fixed = [atom if slot == PENDING else holder.get(slot, OPEN) for atom, slot in enumerate(before)]
    if FREE not in before:
        return [fixed]
    levels = frame.levels
    follower = {leader: atom for atom, leader in enumerate(fixed) if leader != OPEN}
    reach = max(
        [levels[a] for a, leader in enumerate(fixed) if leader != a and before[a] != FREE], default=-1
    )
    balanced, near = list(fixed), list(fixed)
    for atom, slot in enumerate(before):
        if slot == FREE:
            leader = atom
            while leader in follower:
                leader = follower[leader]
            balanced[atom] = leader
            near[atom] = atom if levels[atom] > reach else leader
    return [balanced] if near == balanced else [balanced, near]


def route_traffic(frame: Frame, route: list[int], tile_bytes: float, levels: int) -> PairTraffic:
    """The busiest links of an exchange, if the frame is aligned and the places do not clash."""
    heard, served = [1] * levels, [1] * levels
    heard_off, served_off = [False] * levels, [False] * levels  # some rank is not its own peer there
    for atom, (leader, size, level) in enumerate(zip(route, frame.sizes, frame.levels)):
        if leader != atom:
            if leader == OPEN:
                heard[level] *= size
            else:
                heard_off[level] = True
            if atom in route:
                served_off[level] = True
            else:
                served[level] *= size
    messages, fan_in, fan_out = [], 1, 1
    for level in range(levels):
        into = fan_in * (heard[level] - (not heard_off[level]))
        out = fan_out * (served[level] - (not served_off[level]))
        messages.append(max(into, out))
        fan_in *= heard[level]
        fan_out *= served[level]
    peers = max(fan_in - (True not in heard_off), fan_out - (True not in served_off))
    return PairTraffic(tuple([count * tile_bytes / fan_in for count in messages]), peers)
