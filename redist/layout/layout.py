"""A layout: which part of a tensor, and which partial term, each rank holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from redist.dtypes import REDUCTIONS
from redist.errors import RedistError, listed, one_of, shown
from redist.layout import notation
from redist.layout.blocks import PLAIN, UNEVEN_RULES, Blocks, Cut, cut_dimension
from redist.layout.checks import TensorMap, axis_names, check_axes, checked_cuts, checked_shape, normal_cuts
from redist.layout.mesh import Mesh
from redist.value import Value


class Piece(NamedTuple):
    """A box of the tensor, and its place in a rank's buffer: `buffer[local] == tensor[box]`."""

    box: tuple[slice, ...]
    local: tuple[slice, ...]


class Layout(Value):
    """A tensor of `shape` spread over `mesh`.

    `tensor_map` has an entry for each dimension: None, an axis, or several axes, major first.
    Along the `unreduced` axes, ranks hold partial terms that still await `reduce`. Along all other
    axes they hold copies. `uneven` is the rule for sizes that do not divide.

    Three options map a dimension's number to a special way of cutting it: `cuts` to its cut points,
    `align` to a block size that is never split, and `segments` to the parts of a fused dimension,
    each a size or `(size, heads)`, which are cut separately.
    """

    mesh: Mesh
    shape: tuple[Any, ...]
    tensor_map: TensorMap
    unreduced: tuple[str, ...]
    reduce: str
    uneven: str
    _cuts: tuple[Cut, ...]  # empty if all are plain

    def __init__(
        self,
        mesh: Mesh,
        shape: Iterable[Any],
        tensor_map: Iterable[str | Iterable[str] | None],
        *,
        unreduced: str | Iterable[str] = (),
        reduce: str = "sum",
        uneven: str = "ceil",
        cuts: Mapping[int, Sequence[int]] | None = None,
        align: Mapping[int, int] | None = None,
        segments: Mapping[int, Sequence[int | Sequence[int]]] | None = None,
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise RedistError(f"mesh must be a redist.Mesh, not {shown(mesh)}")
        sizes = checked_shape(shape)
        entries = tuple([axis_names("tensor_map", entry) for entry in listed("tensor_map", tensor_map)])
        if len(entries) != len(sizes):
            raise RedistError(
                f"tensor_map has {len(entries)} entries, but the shape has {len(sizes)} dimensions; "
                "give one entry for each, empty where it is not cut"
            )
        pending = axis_names(
            "unreduced", list(unreduced) if type(unreduced) in (set, frozenset) else unreduced
        )
        check_axes(mesh, entries, pending)
        one_of("reduce", reduce, REDUCTIONS)
        one_of("uneven rule", uneven, UNEVEN_RULES)
        special = (
            checked_cuts(mesh, sizes, entries, cuts, align, segments) if cuts or align or segments else ()
        )
        in_mesh_order = tuple([name for name in mesh.names if name in pending]) if pending else ()
        self._fill(mesh, sizes, entries, in_mesh_order, reduce, uneven, special)

    def _fill(
        self,
        mesh: Mesh,
        shape: tuple[Any, ...],
        tensor_map: TensorMap,
        unreduced: tuple[str, ...],
        reduce: str,
        uneven: str,
        cuts: tuple[Cut, ...],
    ) -> None:
        reduce = reduce if unreduced else "sum"
        self.__dict__.update(
            mesh=mesh,
            shape=shape,
            tensor_map=tensor_map,
            unreduced=unreduced,
            reduce=reduce,
            uneven=uneven,
            _cuts=cuts,
            _key=(mesh._key, shape, tensor_map, unreduced, reduce, uneven, cuts),
        )

    @classmethod
    def parse(cls, text: str, *, mesh: Mesh | None = None, shape: Iterable[Any] | None = None) -> Layout:
        """The layout that `str()` prints as `text`. `mesh` and `shape` serve where the text has none."""
        fields = {"mesh": mesh, "shape": shape} | notation.parse_layout(text)
        for name, example in (("shape", "of (8, 16)"), ("mesh", "on dp=2, tp=4")):
            if fields[name] is None:
                raise RedistError(f"the layout {shown(text)} has no {name}; add one, as in '{example}'")
        return cls(**fields)  # type: ignore[arg-type]

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """The shape of a rank's buffer."""
        return tuple(int(blocks.sizes[b]) for blocks, b in zip(self._blocks, self._block_of(rank)))

    def pieces(self, rank: int) -> list[Piece]:
        """The boxes that make up a rank's buffer: one, unless it is empty or has segments."""
        sides = []
        for blocks, block in zip(self._blocks, self._block_of(rank)):
            intervals = blocks.intervals(block)
            ends = itertools.accumulate(stop - start for start, stop in intervals)
            sides.append([(slice(a, b), slice(end - (b - a), end)) for (a, b), end in zip(intervals, ends)])
        return [
            Piece(tuple(box for box, _ in side), tuple(local for _, local in side))
            for side in itertools.product(*sides)
        ]

    def term(self, rank: int) -> int:
        """Which partial term a rank holds: its index along the unreduced axes."""
        return self._index(self.unreduced, self._position(rank))

    def _position(self, rank: int) -> int:
        position = self.mesh._position(rank)
        if position is None:
            raise RedistError(f"rank {shown(rank)} is not in the layout's mesh")
        return position

    def _index(self, axes: Iterable[str], position: int) -> int:
        index = 0
        for stride, size in map(self.mesh._digits.__getitem__, axes):
            index = index * size + position // stride % size
        return index

    def _block_of(self, rank: int) -> list[int]:
        position = self._position(rank)
        return [self._index(axes, position) for axes in self.tensor_map]

    def _count(self, axes: Iterable[str]) -> int:
        digits = self.mesh._digits
        return math.prod([digits[axis].size for axis in axes])

    def _cut(self, dim: int) -> Cut:
        return self._cuts[dim] if self._cuts else PLAIN

    def _is_even(self, dim: int) -> bool:
        """Whether a dimension is cut into equal, contiguous blocks."""
        count = self._count(self.tensor_map[dim])
        return count == 1 or (self._cut(dim) == PLAIN and self.shape[dim] % count == 0)

    @property
    def _all_even(self) -> bool:
        digits = self.mesh._digits
        for size, axes in zip(self.shape, self.tensor_map):
            for axis in axes:
                size, rest = divmod(size, digits[axis].size)
                if rest:
                    return False
        return not self._cuts

    @cached_property
    def _blocks(self) -> tuple[Blocks, ...]:
        if self._is_dynamic:
            raise RedistError(f"the shape {self.shape} is dynamic; bind the plan to real sizes first")
        digits = self.mesh._digits
        return tuple(
            cut_dimension(length, tuple(digits[axis].size for axis in axes), self.uneven, self._cut(dim))
            for dim, (length, axes) in enumerate(zip(self.shape, self.tensor_map))
        )

    @property
    def _largest_tile(self) -> int:
        if not self._cuts and self.uneven == "ceil":
            return math.prod(
                [-(-size // self._count(axes)) for size, axes in zip(self.shape, self.tensor_map)]
            )
        return math.prod(blocks.largest for blocks in self._blocks)

    @property
    def _terms(self) -> int:
        return self._count(self.unreduced)

    @property
    def _copy_axes(self) -> list[str]:
        used = {*self.unreduced, *itertools.chain(*self.tensor_map)}
        return [name for name in self.mesh.names if name not in used]

    @property
    def _is_dynamic(self) -> bool:
        return type(sum(self.shape)) is not int

    def _with_shape(self, shape: tuple[Any, ...]) -> Layout:
        return unchecked_layout(self.mesh, shape, *self._key[2:])

    def _map_text(self) -> str:
        """The notation without the shape and the mesh."""
        return notation.map_text(self.tensor_map, self._cuts, self.unreduced, self.reduce, self.uneven)

    def __str__(self) -> str:
        return f"{self._map_text()} of {notation.shape_text(self.shape)} on {notation.mesh_text(self.mesh)}"

    def _repr_html_(self) -> str:
        from redist.display import (
            layout_html,
        )  # Jupyter asks the object itself, so this import must run outward

        return layout_html(self)

    def __repr__(self) -> str:
        return f"Layout.parse({str(self)!r})"


def unchecked_layout(
    mesh: Mesh,
    shape: tuple[Any, ...],
    tensor_map: TensorMap,
    unreduced: tuple[str, ...],
    reduce: str = "sum",
    uneven: str = "ceil",
    cuts: tuple[Cut, ...] = (),
) -> Layout:
    """A layout from parts that a planner knows to be valid and in normal form."""
    layout = object.__new__(Layout)
    layout._fill(mesh, shape, tensor_map, unreduced, reduce, uneven, cuts and normal_cuts(cuts))
    return layout
