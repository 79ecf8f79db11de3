"""`DTensor.redistribute`, by redist's plans."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._prims_common import make_contiguous_strides_for
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from redist.dtypes import ITEMSIZE
from redist.errors import RedistError, one_of, shown
from redist.layout import Layout
from redist.planner import plan
from redist.torch.arithmetic import plain_dtype
from redist.torch.layouts import checked_placements, is_convertible, nested_layout, spelling_of
from redist.torch.program import run

PLANNING_OPTIONS = ("cluster", "ops", "memory_limit")


class Request(NamedTuple):
    device_mesh: DeviceMesh
    placements: tuple[Placement, ...]
    sent_dtype: torch.dtype
    result_dtype: torch.dtype
    backward_dtype: torch.dtype
    check: bool
    options: dict[str, Any]
    strides_as_order: bool | None = None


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
    placements = checked_placements(placements, device_mesh.ndim, dtensor.ndim)
    if (device_mesh, placements) != (source_mesh, dtensor.placements):
        dtensor = _without_foreign_partials(dtensor)
    dtype = forward_dtype or dtensor.dtype
    request = Request(
        device_mesh, placements, dtype, dtype, backward_dtype or dtensor.dtype, check, planning_options
    )
    return _Redistribute.apply(dtensor, request)


class _Redistribute(torch.autograd.Function):
    """The whole tensor keeps its value, so the gradient is just moved back, as often as is asked."""

    @staticmethod
    def forward(ctx: Any, dtensor: DTensor, request: Request) -> DTensor:
        ctx.back = Request(
            *spelling_of(dtensor),
            request.backward_dtype,
            dtensor.dtype,
            request.backward_dtype,
            request.check,
            request.options,
            _strides_as_order(dtensor),
        )
        return _moved(dtensor, request)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None]:  # type: ignore[override]
        back = ctx.back
        # As in DTensor, a gradient stays pending where it already is, but is never made so.
        held = (
            gradient.placements if gradient.device_mesh == back.device_mesh else [None] * len(back.placements)
        )
        placements = tuple(
            Replicate() if wanted.is_partial() and wanted != has else wanted
            for wanted, has in zip(back.placements, held)
        )
        if placements != held:
            gradient = _without_foreign_partials(gradient)
        return _Redistribute.apply(gradient, back._replace(placements=placements)), None


def _moved(dtensor: DTensor, request: Request) -> DTensor:
    local = dtensor._local_tensor
    local = (local.wait() if isinstance(local, AsyncCollectiveTensor) else local).to(request.sent_dtype)
    ends = spelling_of(dtensor), (request.device_mesh, request.placements)
    moves = ends[0] != ends[1]
    if moves or request.check:
        source, target = (_layout(*end, dtensor.shape, dist.get_rank()) for end in ends)
        known = str(local.dtype).removeprefix("torch.") in ITEMSIZE or source.unreduced or target.unreduced
        shard = local if known else local.resolve_conj().view(plain_dtype(local.dtype))
        moved = run(plan(source, target, dtype=shard.dtype, **request.options), shard, check=request.check)
        # Outside the mesh, the backward of `to_local` fails unless the empty tensor has every dimension.
        local = local.new_empty([0] * max(1, dtensor.ndim)) if moved is None else moved.view(local.dtype)
    stride = dtensor.stride()
    if moves:
        local, stride = local.contiguous(), make_contiguous_strides_for(dtensor.shape)
    spec = DTensorSpec(
        request.device_mesh,
        request.placements,
        TensorMeta(dtensor.shape, stride, request.result_dtype),
        use_strided_shard_as_shard_order=request.strides_as_order if moves else _strides_as_order(dtensor),
    )
    return DTensor(local.to(request.result_dtype), spec, requires_grad=dtensor.requires_grad)


def _strides_as_order(dtensor: DTensor) -> bool | None:
    """DTensor's note on whether its _StridedShards reorder axes or come from a view."""
    strided = any(isinstance(placement, _StridedShard) for placement in dtensor.placements)
    return dtensor._spec.use_strided_shard_as_shard_order if strided else None


@lru_cache(maxsize=1024)
def _layout(
    device_mesh: DeviceMesh, placements: tuple[Placement, ...], shape: torch.Size, rank: int
) -> Layout:
    """`rank` is in the key as a slice of a mesh means other ranks on each."""
    return nested_layout(device_mesh, placements, shape)


def _without_foreign_partials(dtensor: DTensor) -> DTensor:
    """Have DTensor finish what only it knows how to, such as a masked embedding or a norm."""
    mixed = Partial("avg") if {Partial("sum"), Partial("avg")} <= {*dtensor.placements} else None
    finished = tuple(p if is_convertible(p) and p != mixed else Replicate() for p in dtensor.placements)
    return dtensor if finished == dtensor.placements else dtensor.redistribute(placements=finished)
