"""Runs a plan on a plain tensor."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from redist.base.value import key_of
from redist.cost import topology_of
from redist.errors import RedistError, shown
from redist.ops import Reshape, Split, lowered
from redist.plans import Plan
from redist.program import SOURCE, TARGET, Copy, Part, Topology, point_to_point
from redist.torch import native
from redist.torch.agreement import check_agreement
from redist.torch.buffers import Buffers, unwrapped, wrapper_refusal
from redist.torch.executor import Executor
from redist.torch.groups import Channel, Ranks, backends, channel_for, place_in, tag_of


class _Step(NamedTuple):
    executor: Executor
    view: Part | None  # the part of its source that its result can simply be


class _Role(NamedTuple):
    """All that one rank needs of a plan."""

    ranks: Ranks
    shard_shape: tuple[int, ...] | None
    steps: tuple[_Step, ...]
    communicates: bool
    digest: int


def run(
    plan: Plan, shard: torch.Tensor | None, *, check: bool = False, group: Any = None
) -> torch.Tensor | None:
    """This rank's shard of the plan's target, or None if it is outside the target's mesh.

    Every rank of the two meshes must call; the plan's ranks are those of `group`, by default the whole job.
    A rank outside the source's mesh passes None, or an empty tensor on the device that it wants.
    `check` first makes sure, on all of them, that they have the same plan and the right shards.
    Autograd does not follow the call. A plan that moves nothing may return a view of `shard`.
    """
    if not isinstance(plan, Plan):
        raise RedistError(f"expected a redist.Plan, not {shown(plan)}")
    (rank, size), shard = place_in(group), unwrapped(shard)
    device = shard.device if isinstance(shard, torch.Tensor) else _default_device(group)
    channel = channel_for((), device, group)
    role = _role(plan, rank, topology_of(plan.cluster), group is None and channel.backend in native.BACKENDS)
    if role.ranks[-1] >= size:
        raise RedistError(f"the plan uses rank {role.ranks[-1]}, but the job has only {size} ranks")
    channel, dtype = channel._replace(ranks=role.ranks), getattr(torch, plan.dtype)
    fault = _fault(shard, role.shard_shape, dtype, rank)
    if check and rank in role.ranks:
        check_agreement(role.digest, fault, channel)
    if fault:
        raise fault
    if rank not in role.ranks:
        return None
    tile = None if shard is None or role.shard_shape is None else shard.detach().resolve_conj().resolve_neg()
    if role.communicates:
        with channel.reserved(tag_of(role.digest)):
            tile = _run_steps(role, tile, device, channel)
    else:
        tile = _run_steps(role, tile, device, channel)
    return None if tile is None else tile.view(dtype)


def _run_steps(
    role: _Role, tile: torch.Tensor | None, device: torch.device, channel: Channel
) -> torch.Tensor | None:
    for executor, view in role.steps:
        given, declared = {} if tile is None else {SOURCE: tile}, executor.program.buffers
        if view:
            tile = Buffers(declared, given, device).box(view).reshape(declared[TARGET].shape)
        else:
            buffers = executor.run(given, device, channel, tag_of(role.digest))
            tile = buffers.tensor(TARGET) if TARGET in declared else None
            del buffers  # or the last step's source would outlive the next
    return tile


@lru_cache(maxsize=1024)
def _role(plan: Plan, rank: int, topology: Topology, natively: bool) -> _Role:
    plan.verify()
    meshes = {plan.source.mesh, *(step.result.mesh for step in plan.steps)}
    ranks = tuple(sorted({member for mesh in meshes for member in mesh.ranks}))
    # Ranks that spell a collective out in different ways must not take each other's messages.
    spelling = (
        topology if any(ranks[0] // size != ranks[-1] // size for size in topology.domains) else Topology()
    )
    return _Role(
        ranks,
        plan.source.local_shape(rank) if rank in plan.source.mesh.ranks else None,
        tuple(_steps(plan, rank, topology, natively)),
        any(not isinstance(step, Reshape | Split) for step in plan.steps),
        key_of(plan)[0] ^ hash(spelling) % 2**61,
    )


def _steps(plan: Plan, rank: int, topology: Topology, natively: bool) -> Iterator[_Step]:
    moves = [step for step in plan.steps if step.op != "reshape"]
    for step in plan.steps:
        program = lowered(step, rank, plan.dtype)
        call = program.rounds[0].call if program.rounds else None
        if not (call and natively and native.can_run(call, plan.dtype)):
            program = point_to_point(program, rank, topology)
        # A first split stays a view of the caller's tensor, from which the next step copies what it needs.
        may_view = step.op == "reshape" or (step.op == "split" and step is moves[0] and len(moves) > 1)
        work = [work for round_ in program.rounds for work in round_.work] if may_view else []
        view = work[0].source if work and isinstance(work[0], Copy) and not work[0].source.picks else None
        yield _Step(Executor(program), view)


def _default_device(group: Any) -> torch.device:
    known = backends(group)
    if "nccl" not in known.values():
        return torch.device("cpu")
    if "cpu" in known:
        raise RedistError("the job has back ends for both CPU and GPU; pass an empty tensor on one, not None")
    return torch.device("cuda", torch.cuda.current_device())


def _fault(shard: object, shape: tuple[int, ...] | None, dtype: torch.dtype, rank: int) -> RedistError | None:
    if shard is None and shape is None:
        return None
    if not isinstance(shard, torch.Tensor):
        return RedistError(f"rank {rank}'s shard must be a tensor, not {shown(shard)}")
    if hasattr(shard, "placements") or shard.layout != torch.strided or shard.is_nested:
        return RedistError(
            f"rank {rank}'s shard must be a plain, dense tensor; for a DTensor use redist.torch.redistribute"
        )
    if refusal := wrapper_refusal(shard):
        return RedistError(f"rank {rank}'s shard {refusal}")
    if shape is None:
        outside = f"rank {rank} is outside the source's mesh; pass None or an empty tensor as its shard"
        return RedistError(outside) if shard.numel() else None
    if (shard.shape, shard.dtype) != (shape, dtype):
        return RedistError(
            f"rank {rank}'s shard is {shard.dtype}{list(shard.shape)}, "
            f"but the plan needs {dtype}{list(shape)}"
        )
    return None
