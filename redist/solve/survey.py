"""A close estimate of an exchange on a small mesh, from one table of all pairs of ranks.

It takes a tenth of the time of building the step and choosing its senders, so the search can afford
it for each candidate that has no closed form.
"""

from __future__ import annotations

import math

import numpy as np

from redist.cost import PairTraffic
from redist.cost.traffic import level_between
from redist.infer.spans import Dimension
from redist.infer.states import FREE, PENDING, State, StateSpace
from redist.layout import rank_array

MAX_DEVICES = 128


class Survey:
    def __init__(self, space: StateSpace, domains: tuple[int, ...]) -> None:
        self.space, self.levels = space, len(domains) + 1
        ranks = [rank_array(frame.mesh) for frame in space.frames]
        # The level between an old and a new position of each pair of frames; -1 within one rank.
        self.level = [
            [level_between(old[:, None], new, domains) - (old[:, None] == new) for new in ranks]
            for old in ranks
        ]
        self.coordinates = [
            np.array(
                [np.arange(frame.mesh.size) // stride % size for stride, size in frame.atoms], np.int64
            ).reshape(-1, frame.mesh.size)
            for frame in space.frames
        ]

    def traffic(self, before: State, after: State, itemsize: float) -> PairTraffic:
        """Each piece comes from the nearest copies, in equal shares. The states must share a view."""
        places = self.space.places
        old_view, new_view = places.view(before.held, after.held), places.view(after.held, before.held)
        assert old_view is not None and new_view is not None
        old_blocks, old_counts = self._blocks(before, old_view)
        new_blocks, new_counts = self._blocks(after, new_view)
        copies = math.prod(
            n for n, slot in zip(self.space.frames[before.side].sizes, before.slots) if slot == FREE
        )
        holders = np.lexsort(old_blocks).reshape(-1, copies)

        old_blocks, new_blocks = old_blocks[:, holders[:, 0], None], new_blocks[:, None, :]
        low = np.maximum(old_blocks * new_counts, new_blocks * old_counts)
        high = np.minimum((old_blocks + 1) * new_counts, (new_blocks + 1) * old_counts)
        nbytes = (np.maximum(high - low, 0) / old_counts).prod(0) * (places.tile(after.held) * itemsize)

        level = self.level[before.side][after.side][holders]
        nearest = level.min(1)
        nbytes *= nearest >= 0
        chosen = level == nearest[:, None]
        share = chosen / chosen.sum(1, keepdims=True)
        loads = []
        for at in range(self.levels):
            moving = nbytes * (nearest == at)
            loads.append(float(max(moving.sum(0).max(), (share @ moving[:, :, None]).max())))
        peers = max((nbytes > 0).sum(0).max(), (share @ (nbytes > 0)[:, :, None]).max())
        return PairTraffic(tuple(loads), math.ceil(peers - 1e-9))

    def _blocks(self, state: State, view: list[Dimension]) -> tuple[np.ndarray, np.ndarray]:
        """Each position's block in each dimension, and the block counts. Terms are one more dimension."""
        sizes = self.space.frames[state.side].sizes
        cutting = [[state.slots.index(place) for place in dimension.places] for dimension in view]
        cutting.append([atom for atom, slot in enumerate(state.slots) if slot == PENDING])
        weights, counts = np.zeros((len(cutting), len(sizes)), np.int64), []
        for dim, atoms in enumerate(cutting):
            count = 1
            for atom in reversed(atoms):
                weights[dim, atom] = count
                count *= sizes[atom]
            counts.append(count)
        return weights @ self.coordinates[state.side], np.array(counts)[:, None, None]
