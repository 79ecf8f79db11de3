"""Runs one rank's program on a plain tensor."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from redist.errors import RedistError, shown
from redist.ops import Action, Message
from redist.plans import Plan
from redist.torch import actions
from redist.torch.actions import Setting, is_box
from redist.torch.agreement import check_agreement
from redist.torch.arithmetic import plain_dtype
from redist.torch.groups import backend_for, backends, group_of, wire_device
from redist.torch.native import native_runner

_REDUCERS = {"all_reduce": actions.all_reduce, "reduce_scatter": actions.reduce_scatter}


class Program(NamedTuple):
    setting: Setting
    shard_shape: tuple[int, ...] | None
    actions: tuple[Action, ...]
    communicates: bool


def run(plan: Plan, shard: torch.Tensor | None, *, check: bool = False) -> torch.Tensor | None:
    """This rank's shard of the plan's target, or None if it is outside the target's mesh.

    Every rank of the two meshes must call; the plan's ranks are those of the default process group.
    A rank outside the source's mesh passes None, or an empty tensor on the device that it wants.
    `check` first makes sure, on all of them, that they have the same plan and the right shards.
    Autograd does not follow the call. A plan that moves nothing may return a view of `shard`.
    """
    if not isinstance(plan, Plan):
        raise RedistError(f"expected a redist.Plan, not {shown(plan)}")
    device = shard.device if isinstance(shard, torch.Tensor) else _default_device()
    backend, rank = backend_for(device), dist.get_rank()
    program = _lowered(plan, rank, device, backend)
    setting = program.setting
    if setting.ranks[-1] >= dist.get_world_size():
        raise RedistError(
            f"the plan uses rank {setting.ranks[-1]}, but the job has only {dist.get_world_size()} ranks"
        )
    fault = _fault(shard, program.shard_shape, setting.dtype, rank)
    if check and rank in setting.ranks:
        check_agreement(_description(plan), fault, setting.ranks, setting.wire)
    if fault:
        raise fault
    if rank not in setting.ranks:
        return None
    if program.communicates:  # here, since a rank with nothing to send is still needed to make the group
        group_of(setting.ranks, setting.wire)
    given = None if shard is None or program.shard_shape is None else shard.detach()
    result = _run_actions(program.actions, given, setting)
    return None if result is None else result.view(setting.dtype)


def _run_actions(
    program: tuple[Action, ...], shard: torch.Tensor | None, setting: Setting
) -> torch.Tensor | None:
    buffer = None if shard is None else shard.resolve_conj().resolve_neg().view(plain_dtype(setting.dtype))
    moves = [action for action in program if action.op != "reshape"]
    for action in program:
        old = setting.empty(0) if buffer is None else _shaped(buffer, action.old_view or ())
        # A first split stays a view of the caller's tensor, from which the next step copies what it needs.
        if _takes_one_box(action) and (action.op == "reshape" or (action is moves[0] and len(moves) > 1)):
            new = old[action.sends[0].index]
        else:
            new = setting.empty(0 if action.new_view is None else action.new_view)
            runner = native_runner(action, setting) or _REDUCERS.get(action.op, actions.move)
            if action.old_view is not None or action.new_view is not None:
                runner(action, old, new, setting)
        buffer = None if action.shape is None else _shaped(new, action.shape)
    return buffer


def _shaped(buffer: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return buffer if buffer.shape == shape else buffer.reshape(shape)


def _takes_one_box(action: Action) -> bool:
    return action.op in ("split", "reshape") and [sent.shape for sent in action.sends] == [action.new_view]


@lru_cache(maxsize=1024)
def _lowered(plan: Plan, rank: int, device: torch.device, backend: str) -> Program:
    plan.verify()
    meshes = {plan.source.mesh, *(step.result.mesh for step in plan.steps)}
    lowered = [
        replace(action, sends=_on(device, action.sends), receives=_on(device, action.receives))
        for action in plan.program(rank)
    ]
    ranks = tuple(sorted({member for mesh in meshes for member in mesh.ranks}))
    return Program(
        Setting(ranks, getattr(torch, plan.dtype), backend, device, wire_device(device)),
        plan.source.local_shape(rank) if rank in plan.source.mesh.ranks else None,
        tuple(lowered),
        any(step.op not in ("split", "reshape", "scale", "fill") for step in plan.steps),
    )


def _on(device: torch.device, messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """The messages, with their lists of indices as tensors."""

    def side(index: slice | np.ndarray) -> slice | torch.Tensor:
        return index if isinstance(index, slice) else torch.tensor(index, device=device)

    return tuple(m if is_box(m) else Message(m.peer, tuple(map(side, m.index)), m.shape) for m in messages)


@lru_cache(maxsize=256)
def _description(plan: Plan) -> str:
    record = plan.to_dict()
    return json.dumps([record[key] for key in ("shape", "dtype", "source", "target", "steps")])


def _default_device() -> torch.device:
    known = backends()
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
    if hasattr(shard, "placements") or shard.layout != torch.strided:
        return RedistError(
            f"rank {rank}'s shard must be a plain, dense tensor; for a DTensor use redist.torch.redistribute"
        )
    if shape is None:
        outside = f"rank {rank} is outside the source's mesh; pass None or an empty tensor as its shard"
        return RedistError(outside) if shard.numel() else None
    if (shard.shape, shard.dtype) != (shape, dtype):
        return RedistError(
            f"rank {rank}'s shard is {shard.dtype}{list(shard.shape)}, "
            f"but the plan needs {dtype}{list(shape)}"
        )
    return None
