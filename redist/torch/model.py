"""Runs a model plan between state dicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from redist.base.value import key_of
from redist.errors import RedistError, located, shown
from redist.model import ModelPlan
from redist.model.plans import model_program, model_ranks
from redist.program import point_to_point
from redist.torch.agreement import check_agreement
from redist.torch.executor import Executor
from redist.torch.groups import backends, channel_for, tag_of
from redist.torch.model_tensors import Shard, check_writable, local_tensors


class _Role:
    """All that one rank needs of a plan, worked out at its first transfer."""

    def __init__(self, plan: ModelPlan, rank: int) -> None:
        plan.verify()
        self.rank, self.executor = rank, Executor(point_to_point(model_program(plan, rank), rank))
        self.sources: dict[str, Shard | None] = {}
        self.targets: dict[str, Shard | None] = {}
        for name, (source, target, dtype) in plan.tensors.items():
            for shards, layout in ((self.sources, source), (self.targets, target)):
                is_member = rank in layout.mesh.ranks
                shard = Shard(layout, layout.local_shape(rank), getattr(torch, dtype)) if is_member else None
                shards[name] = shard


_roles: WeakKeyDictionary[ModelPlan, _Role] = WeakKeyDictionary()


def transfer(
    plan: ModelPlan,
    state_dict: Mapping[str, Any] | None = None,
    *,
    out: Mapping[str, Any] | None = None,
    device: torch.device | str | None = None,
) -> dict[str, Any]:
    """Move a model as planned, and return this rank's target tensors. Every rank of the plan must call.

    `state_dict` has this rank's source tensors, and `out` the buffers to fill, each a DTensor or a
    local tensor. Without `out`, new local tensors are made on `device`: by default that of the
    tensors given, or else the process group's. Bad input on any rank raises on all, with nothing written.
    """
    _check_job(plan)
    rank = dist.get_rank()
    if rank not in model_ranks(plan):
        return {}
    fault, sources, targets, home = None, {}, {}, _home(None, [])
    try:
        role = _role(plan, rank)
        with located(f"rank {rank}"):
            with located("state_dict"):
                sources = local_tensors({} if state_dict is None else state_dict, role.sources, rank)
            with located("out"):
                if out is not None:
                    targets = local_tensors(out, role.targets, rank)
                    check_writable(sources, targets, role.sources, role.targets, rank)
            home = _home(device, [*targets.values(), *sources.values()])
    except RedistError as error:
        fault = error
    channel, digest = channel_for(model_ranks(plan), _wire(home)), key_of(plan)[0]
    check_agreement(digest, fault, channel)

    if out is None:
        shards = {name: shard for name, shard in role.targets.items() if shard}
        targets = {name: torch.empty(s.shape, dtype=s.dtype, device=home) for name, s in shards.items()}
    given = {
        f"{side}/{name}": t
        for side, end in (("source", sources), ("target", targets))
        for name, t in end.items()
    }
    with torch.inference_mode(), channel.reserved(tag_of(digest)):  # an engine's weights may need that mode
        role.executor.run(given, home, channel, tag_of(digest))
    return targets if out is None else {name: out[name] for name in targets}


def _role(plan: ModelPlan, rank: int) -> _Role:
    if plan not in _roles or _roles[plan].rank != rank:
        _roles[plan] = _Role(plan, rank)
    return _roles[plan]


def _check_job(plan: ModelPlan) -> None:
    if not isinstance(plan, ModelPlan):
        raise RedistError(f"plan must be a ModelPlan from redist.plan_model, not {shown(plan)}")
    backends()
    last, size = max(model_ranks(plan), default=0), dist.get_world_size()
    if last >= size:
        raise RedistError(f"the plan needs rank {last}, but the job has {size} ranks")


def _has_nccl() -> bool:
    return backends().get("cuda") == "nccl" and torch.cuda.is_available()


def _home(device: torch.device | str | None, tensors: Sequence[torch.Tensor]) -> torch.device:
    if device is None:
        device = tensors[0].device if tensors else "cuda" if _has_nccl() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:  # a torch without CUDA asserts
        raise RedistError(f"cannot use the device {shown(device)}: {error}") from None


def _wire(home: torch.device) -> torch.device:
    """Where messages lie. Its type follows from the process group alone, so that all ranks agree."""
    if not _has_nccl():
        return torch.device("cpu")
    return home if home.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
