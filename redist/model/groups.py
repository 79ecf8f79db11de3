"""A model's tensors, with those that are alike taken together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from redist.base.dtypes import ITEMSIZE
from redist.base.text import bytes_text
from redist.errors import RedistError, located, shown
from redist.layout import Layout, is_dynamic
from redist.plans.problems import check_problem

MAX_BYTES = 2**56  # of all copies on all ranks, so that sums of bytes fit 64 bits


class Group(NamedTuple):
    """Tensors with the same layouts and dtype. They are planned as one tensor, stacked in this order."""

    names: tuple[str, ...]
    source: Layout
    target: Layout
    dtype: str

    @property
    def nbytes(self) -> int:
        return len(self.names) * math.prod(self.source.shape) * ITEMSIZE[self.dtype]


def grouped(tensors: Mapping[str, Any]) -> tuple[Group, ...]:
    """The groups of `{name: (source, target, dtype)}`, in an order that depends on the names alone."""
    if not isinstance(tensors, Mapping):
        raise RedistError(f"a model maps each name to (source, target, dtype), not {shown(tensors)}")
    for name in tensors:
        if not isinstance(name, str):
            raise RedistError(f"a tensor's name must be text, not {shown(name)}")
    alike = defaultdict(list)
    for name in sorted(tensors):
        entry = tensors[name]
        with located(name):
            if not isinstance(entry, tuple | list) or len(entry) != 3:
                raise RedistError(f"expected (source, target, dtype), not {shown(entry)}")
            alike[entry[0], entry[1], checked_dtype(*entry)].append(name)
    groups = tuple(Group(tuple(names), *key) for key, names in alike.items())
    check_size(groups)
    return groups


def checked_dtype(source: Any, target: Any, dtype: Any) -> str:
    """The dtype's name, if the layouts are those of a weight."""
    for side, layout in (("source", source), ("target", target)):
        if layout is None:
            raise RedistError(
                f"the tensor is missing from the {side}; give it a layout there, or leave it out"
            )
    name = check_problem(source, target, dtype)
    if source.unreduced or target.unreduced:
        raise RedistError("a model's tensors cannot have unreduced axes; reduce them first with redist.plan")
    if is_dynamic(source) or is_dynamic(target):
        raise RedistError("a model's tensors cannot have dynamic shapes; give their real sizes")
    if source.shape != target.shape:
        raise RedistError(
            f"the source is {source.shape} and the target {target.shape}; view both under one shape"
        )
    return name


def ranks_of(layouts: Iterable[Layout]) -> set[int]:
    return {rank for mesh in {layout.mesh for layout in layouts} for rank in mesh.ranks}


def check_size(groups: Sequence[Group]) -> None:
    if sum(group.nbytes * group.target.mesh.size for group in groups) > MAX_BYTES:
        raise RedistError(
            f"the model's size times its target ranks is over the limit of {bytes_text(MAX_BYTES)}"
        )
