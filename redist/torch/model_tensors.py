"""Checks a rank's state dicts against a model plan, and finds their local tensors."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from redist.errors import RedistError, located, shown
from redist.layout import Layout, block_indices, blocks_of
from redist.layout.strides import joined
from redist.torch.layouts import spelling_of, to_layout

Tensors = dict[str, torch.Tensor]


class Shard(NamedTuple):
    """What a plan expects of a rank's tensor."""

    layout: Layout
    shape: tuple[int, ...]
    dtype: torch.dtype


def local_tensors(given: Any, shards: Mapping[str, Shard | None], rank: int) -> Tensors:
    """The rank's own tensors. `shards` has every name of the plan, with None for those on other ranks."""
    if not isinstance(given, Mapping):
        raise RedistError(f"expected a dict from names to tensors, not {shown(given)}")
    for name in given:
        if name not in shards:
            raise RedistError(f"the plan has no tensor {name!r}; plan it too, or leave it out")
    tensors = {}
    for name, shard in shards.items():
        if shard is not None:
            if name not in given:
                raise RedistError(f"{name!r} is missing; the plan has a shard of it on this rank")
            with located(name):
                tensors[name] = _local(given[name], shard, rank)
    return tensors


def _local(tensor: Any, shard: Shard, rank: int) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        _check_spelling(*spelling_of(tensor), tensor.shape, shard.layout, rank)
        tensor = tensor._local_tensor
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.wait()
    if not isinstance(tensor, torch.Tensor):
        raise RedistError(f"expected a tensor or a DTensor, not {shown(tensor)}")
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise RedistError("the tensor is meta, sparse or lazily conjugated; give one that holds its values")
    both_empty = tensor.numel() == 0 == math.prod(shard.shape)
    if tensor.dtype != shard.dtype or (tensor.shape != shard.shape and not both_empty):
        raise RedistError(
            f"the shard is {tensor.dtype}{list(tensor.shape)}, "
            f"but the plan needs {shard.dtype}{list(shard.shape)}"
        )
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RedistError("the tensor's storage has been freed; restore it first")
    return tensor.detach()


@lru_cache(maxsize=4096)
def _check_spelling(device_mesh: Any, placements: Any, shape: torch.Size, planned: Layout, rank: int) -> None:
    actual = to_layout(device_mesh, placements, shape)
    if actual.unreduced or not _same_shard(actual, planned, rank):
        raise RedistError(f"the DTensor is {actual}, but the plan has {planned}")


def _same_shard(first: Layout, second: Layout, rank: int) -> bool:
    if first.shape != second.shape or rank not in first.mesh.ranks:
        return False
    runs = [
        [
            joined(blocks.intervals(block))
            for blocks, block in zip(blocks_of(layout), block_indices(layout, rank))
        ]
        for layout in (first, second)
    ]
    return runs[0] == runs[1] or not any(map(all, runs))


def check_writable(
    sources: Tensors, targets: Tensors, before: Mapping[str, Any], after: Mapping[str, Any], rank: int
) -> None:
    """Raise if writing a target could change a source, or another element of itself.

    A target may be its own source where the plan leaves that shard as it is.
    """
    spans = sorted((*_span(tensor), name) for name, tensor in sources.items() if tensor.numel())
    furthest = list(itertools.accumulate(((stop, name) for _, stop, name in spans), max))
    for name, tensor in targets.items():
        if not tensor.numel():
            continue
        if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride())):
            raise RedistError(f"{name}: the tensor is expanded, so its elements share memory; clone it")
        start, stop = _span(tensor)
        begun = bisect.bisect_left(spans, (stop,))
        if begun and furthest[begun - 1][0] > start:
            is_itself = name in sources and tensor.is_set_to(sources[name])
            if not (is_itself and _same_shard(before[name].layout, after[name].layout, rank)):
                other = furthest[begun - 1][1]
                raise RedistError(f"{name}: it shares memory with the source {other!r}; give it its own")


def _span(tensor: torch.Tensor) -> tuple[tuple[str, int], tuple[str, int]]:
    """The (device, address) of a tensor's first byte, and of the one after its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    device, address = str(tensor.device), tensor.data_ptr()
    return (device, address), (device, address + (last + 1) * tensor.itemsize)
