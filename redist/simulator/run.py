"""Runs every rank's actions on numpy arrays."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from redist.base.dtypes import KIND, identity, numpy_dtype
from redist.errors import RedistError
from redist.layout import Layout
from redist.ops import Action, Step

COMBINE = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


class Shards(dict[int, np.ndarray]):
    """Each rank's array. `bytes_moved` counts what the ranks sent each other, padding included."""

    bytes_moved = 0


def run_steps(source: Layout, steps: Sequence[Step], dtype: str, shards: Mapping[int, Any]) -> Shards:
    buffers = _checked_copies(source, dtype, shards)
    moved = 0
    for step in steps:
        actions = [step.action(rank) for rank in sorted({*step.source.mesh.ranks, *step.result.mesh.ranks})]
        network = _Network(dtype)
        for action in actions:
            if action.old_view is not None:
                network.send(action, buffers[action.rank].reshape(action.old_view))
        buffers = {a.rank: network.receive(a) for a in actions if a.shape is not None}
        moved += network.elements
    result = Shards(buffers)
    result.bytes_moved = moved * numpy_dtype(dtype).itemsize
    return result


def _checked_copies(layout: Layout, dtype: str, shards: Mapping[int, Any]) -> dict[int, np.ndarray]:
    if not isinstance(shards, Mapping):
        raise RedistError("shards must be a dict from each rank of the source to its array")
    given = {rank for rank, shard in shards.items() if shard is not None}
    if strangers := given - set(layout.mesh.ranks):
        raise RedistError(f"rank {strangers.pop()!r} is outside the source's mesh; pass no shard for it")
    if absent := set(layout.mesh.ranks) - given:
        raise RedistError(f"rank {min(absent)} has no shard; pass one for each rank of the source")
    try:
        copies = {rank: np.array(shards[rank]) for rank in layout.mesh.ranks}
    except ValueError as error:
        raise RedistError(f"each shard must be an array: {error}") from None
    for rank, shard in copies.items():
        if shard.shape != layout.local_shape(rank) or shard.dtype != numpy_dtype(dtype):
            raise RedistError(
                f"rank {rank}'s shard is {shard.dtype}{list(shard.shape)}, "
                f"but the plan needs {dtype}{list(layout.local_shape(rank))}"
            )
    return copies


class _Network:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.mail: dict[tuple[int, int], deque[np.ndarray]] = defaultdict(deque)
        self.reduced: dict[int, np.ndarray] = {}
        self.elements = 0

    def post(self, sender: int, receiver: int, values: np.ndarray, padded: int = 0) -> None:
        self.mail[sender, receiver].append(values)
        self.elements += max(values.size, padded) * (sender != receiver)

    def send(self, action: Action, buffer: np.ndarray) -> None:
        for message in action.sends:
            self.post(action.rank, message.peer, buffer[message.index], action.padded)
        if action.op == "all_reduce":
            self.post(action.rank, action.group[0], buffer)

    def combined(self, action: Action, receiver: int) -> np.ndarray:
        """The reduction of what a group sent to one member; narrow floats add up in float32."""
        terms = [self.mail[member, receiver].popleft() for member in action.group]
        if KIND[self.dtype] == "float" and terms[0].itemsize < 4:
            terms = [term.astype(np.float32) for term in terms]
        return functools.reduce(COMBINE[str(action.reduce)], terms)

    def receive(self, action: Action) -> np.ndarray:
        assert action.new_view is not None and action.shape is not None
        if action.op == "all_reduce":  # the first member reduces for all, so that all get the same bits
            first = action.group[0]
            if first not in self.reduced:
                self.reduced[first] = self.combined(action, first)
            self.post(first, action.rank, buffer := self.reduced[first])
        elif action.reduce:
            buffer = self.combined(action, action.rank)
        else:
            buffer = np.full(action.new_view, identity(action.fill or "or", self.dtype))
            for message in action.receives:
                buffer[message.index] = self.mail[message.peer, action.rank].popleft()
        if action.scale != 1:
            wide = buffer if buffer.itemsize > 2 else buffer.astype(np.float32)
            buffer = wide * action.scale.numerator / action.scale.denominator
        return np.array(buffer, numpy_dtype(self.dtype)).reshape(action.shape)
