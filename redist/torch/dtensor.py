"""`DTensor.redistribute`, by redist's plans."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from redist.base.dtypes import ITEMSIZE
from redist.errors import RedistError, one_of, shown
from redist.layout import Layout
from redist.planner import plan
from redist.torch.arithmetic import plain_dtype
from redist.torch.layouts import checked_placements, is_convertible, nested_layout, spelling_of
from redist.torch.running import run

PLANNING_OPTIONS = ("cluster", "ops", "memory_limit")


class End(NamedTuple):
    """Where a tensor lies, as a key for the caches."""

    device_mesh: DeviceMesh
    placements: tuple[Placement, ...]
    mesh_id: int  # equal meshes of two jobs in one process have other groups, and may have other ranks
    strides_as_order: bool | None = None  # DTensor's note on whether its _StridedShards come from a view


class Request(NamedTuple):
    target: End
    sent_dtype: torch.dtype
    result_dtype: torch.dtype
    backward_dtype: torch.dtype
    check: bool
    options: dict[str, Any]


@torch.compiler.disable
def redistribute(
    dtensor: DTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
    check: bool = False,
    **planning_options: Any,
) -> DTensor:
    """`dtensor.redistribute(device_mesh, placements)`, which may also name another mesh or a Partial.

    Every rank of the two meshes must call. `planning_options` are the `cluster`, `ops` and
    `memory_limit` of `redist.plan`. `check` first makes sure that the ranks have the same plan.
    `async_op` is accepted, but changes nothing: the result is always ready to use.
    """
    source_mesh, _ = spelling_of(dtensor)
    device_mesh = source_mesh if device_mesh is None else device_mesh
    if not isinstance(device_mesh, DeviceMesh):
        raise RedistError(f"device_mesh must be a DeviceMesh or None, not {shown(device_mesh)}")
    if device_mesh.device_type != source_mesh.device_type:
        raise RedistError(
            f"the tensor is on {source_mesh.device_type} and the new mesh on {device_mesh.device_type}; "
            "tensors stay on their device, so use meshes of one type"
        )
    for option in planning_options:
        one_of("option", option, PLANNING_OPTIONS)
    target = End(device_mesh, checked_placements(placements, device_mesh.ndim, dtensor.ndim), id(device_mesh))
    dtype = forward_dtype or dtensor.dtype
    request = Request(target, dtype, dtype, backward_dtype or dtensor.dtype, check, planning_options)
    return _Redistribute.apply(_without_foreign_partials(dtensor, target), request)


class _Redistribute(torch.autograd.Function):
    """The whole tensor keeps its value, so the gradient is just moved back, as often as is asked."""

    @staticmethod
    def forward(ctx: Any, dtensor: DTensor, request: Request) -> DTensor:
        source, target, shape = _end_of(dtensor), request.target, dtensor.shape
        ctx.back = request._replace(
            target=source, sent_dtype=request.backward_dtype, result_dtype=dtensor.dtype
        )
        local = dtensor._local_tensor
        local = (local.wait() if isinstance(local, AsyncCollectiveTensor) else local).to(request.sent_dtype)
        stays = _alike(source, target)
        if request.check or not stays:
            local = _moved(local, _layout(source, shape), _layout(target, shape), request)
        if stays:
            spec = _spec(source, shape, dtensor.stride(), request.result_dtype)
        else:
            local, spec = local.contiguous(), _spec(target, shape, None, request.result_dtype)
        return DTensor(local.to(request.result_dtype), spec, requires_grad=dtensor.requires_grad)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None]:
        target = ctx.back.target
        # As in DTensor, a gradient stays pending where it already is, but is never made so.
        placements = [
            Replicate()
            if wanted.is_partial()
            and (gradient.device_mesh != target.device_mesh or gradient.placements[dim] != wanted)
            else wanted
            for dim, wanted in enumerate(target.placements)
        ]
        back = ctx.back._replace(target=target._replace(placements=tuple(placements)))
        return _Redistribute.apply(_without_foreign_partials(gradient, back.target), back), None


def _moved(local: torch.Tensor, source: Layout, target: Layout, request: Request) -> torch.Tensor:
    as_it_is = source.unreduced or target.unreduced or str(local.dtype).removeprefix("torch.") in ITEMSIZE
    shard = local if as_it_is else local.resolve_conj().view(plain_dtype(local.dtype))
    moved = run(plan(source, target, dtype=shard.dtype, **request.options), shard, check=request.check)
    # Outside the mesh, the backward of `to_local` fails unless the empty tensor has every dimension.
    return local.new_empty([0] * max(1, len(target.shape))) if moved is None else moved.view(local.dtype)


def _end_of(dtensor: DTensor) -> End:
    device_mesh, placements = spelling_of(dtensor)
    strided = _StridedShard in map(type, dtensor.placements)
    note = dtensor._spec.use_strided_shard_as_shard_order if strided else None
    return End(device_mesh, placements, id(device_mesh), note)


def _alike(first: End, second: End) -> bool:
    return first.placements == second.placements and first.device_mesh == second.device_mesh


@lru_cache(maxsize=1024)
def _layout(end: End, shape: torch.Size) -> Layout:
    return nested_layout(end.device_mesh, end.placements, shape)


@lru_cache(maxsize=1024)
def _spec(end: End, shape: torch.Size, stride: tuple[int, ...] | None, dtype: torch.dtype) -> DTensorSpec:
    meta = TensorMeta(shape, stride or torch.empty(shape, device="meta").stride(), dtype)
    return DTensorSpec(
        end.device_mesh, end.placements, meta, use_strided_shard_as_shard_order=end.strides_as_order
    )


def _without_foreign_partials(dtensor: DTensor, target: End) -> DTensor:
    """Have DTensor finish what only it knows how to, such as a masked embedding or a norm."""
    kinds = {placement.reduce_op for placement in dtensor.placements if isinstance(placement, Partial)}
    if not kinds or _alike(_end_of(dtensor), target):
        return dtensor
    mixed = Partial("avg") if kinds == {"sum", "avg"} else None
    finished = tuple(p if is_convertible(p) and p != mixed else Replicate() for p in dtensor.placements)
    return dtensor if finished == dtensor.placements else dtensor.redistribute(placements=finished)
