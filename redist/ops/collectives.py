"""Steps that groups of ranks take together."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from redist.errors import WrongPlanError, check_keys
from redist.layout import Layout, Mesh, is_all_even, largest_tile, rank_array, rank_order
from redist.layout.mesh import Digit, read_digits
from redist.ops.action import shared_messages
from redist.ops.step import Step, number_table


class Groups(NamedTuple):
    """The ranks of a mesh whose positions differ only in `digits`, listed only when needed."""

    mesh: Mesh
    digits: tuple[Digit, ...]

    def table(self) -> np.ndarray:
        positions = np.arange(self.mesh.size)
        first = positions - sum(read_digits(positions, [digit]) * digit.stride for digit in self.digits)
        members = positions[first == 0]
        return rank_array(self.mesh)[positions[first == positions, None] + members]


class Collective(Step):
    _saved_keys = ("groups",)
    _groups: Groups | np.ndarray

    def __init__(self, source: Layout, result: Layout, groups: Groups | np.ndarray) -> None:
        self.__dict__.update(source=source, result=result, _groups=groups)

    @cached_property
    def groups(self) -> np.ndarray:
        """The ranks of each group, a row a group."""
        table = self._groups.table() if isinstance(self._groups, Groups) else self._groups
        table.flags.writeable = False
        return table

    @property
    def _members(self) -> int:
        groups = self._groups
        return math.prod(d.size for d in groups.digits) if isinstance(groups, Groups) else groups.shape[1]

    @property
    def _padded(self) -> int:
        """The elements of each message: uneven tiles are padded, as collectives need equal parts."""
        raise NotImplementedError

    def _lower(self, old: int | None, new: int | None) -> dict[str, Any]:
        if old is None or new is None:
            return {}
        rank = rank_order(self.source.mesh)[old]
        group = self.groups[np.flatnonzero((self.groups == rank).any(1))[0]]
        return {"group": tuple(group.tolist())} | self._in_group(group, old, new)

    def _in_group(self, group: np.ndarray, old: int, new: int) -> dict[str, Any]:
        overlap = self._overlap
        return {
            "sends": shared_messages(overlap, old, overlap.new.positions(group), sending=True),
            "receives": shared_messages(overlap, overlap.old.positions(group), new, sending=False),
            "padded": self._padded,
        }

    def _saved(self) -> dict[str, Any]:
        return {"groups": self.groups.tolist()}

    @classmethod
    def _load(cls, source: Layout, result: Layout, record: Mapping[str, Any]) -> Step:
        check_keys(record, ("groups",))
        groups = record["groups"]
        if isinstance(groups, list) and all(isinstance(group, list) for group in groups):
            for group in groups:
                if len(group) != len(groups[0]):
                    raise WrongPlanError(f"the groups {groups[0]} and {group} differ in size")
        return cls(source, result, number_table("groups", groups))


class Concat(Collective):
    """Joins a group's tiles: an all-gather."""

    op = "concat"

    @property
    def _padded(self) -> int:
        return largest_tile(self.source)


class Permute(Collective):
    """Moves axes between dimensions: an all-to-all."""

    op = "permute"

    @property
    def _padded(self) -> int:
        if isinstance(self._groups, Groups) and is_all_even(self.source) and is_all_even(self.result):
            return largest_tile(self.source) // self._members
        return math.prod(int(along.count.max(initial=0)) for along in self._overlap.dimensions)


class ReduceScatter(Collective):
    """Finishes a pending reduction over a group, each member keeping a part."""

    op = "reduce_scatter"

    @property
    def _padded(self) -> int:
        return largest_tile(self.result)

    def _in_group(self, group: np.ndarray, old: int, new: int) -> dict[str, Any]:
        return super()._in_group(group, old, new) | _reduction(self.source.reduce, len(group))


class AllReduce(Collective):
    """Finishes a pending reduction over a group."""

    op = "all_reduce"

    def _in_group(self, group: np.ndarray, old: int, new: int) -> dict[str, Any]:
        return _reduction(self.source.reduce, len(group))


def _reduction(reduce: str, members: int) -> dict[str, Any]:
    return {"reduce": "sum", "scale": Fraction(1, members)} if reduce == "mean" else {"reduce": reduce}
