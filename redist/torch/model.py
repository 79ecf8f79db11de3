"""Runs a model plan between state dicts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from redist.errors import RedistError, located, shown
from redist.model import ModelPlan
from redist.model.programs import Message, Round
from redist.torch.agreement import check_agreement
from redist.torch.groups import backends, group_of, wire_device
from redist.torch.model_tensors import Shard, Tensors, check_writable, local_tensors
from redist.torch.wire import post, wait


class _Role:
    """All that one rank needs of a plan, worked out at its first transfer."""

    def __init__(self, plan: ModelPlan, rank: int) -> None:
        plan.verify()
        self.rank, self.rounds = rank, plan.program(rank)
        self.staging = max((sum(m.nbytes for m in (*r.sends, *r.receives)) for r in self.rounds), default=0)
        self.sources: dict[str, Shard | None] = {}
        self.targets: dict[str, Shard | None] = {}
        for names, source, target, dtype in plan._groups:
            for shards, layout in ((self.sources, source), (self.targets, target)):
                is_member = rank in layout.mesh.ranks
                shard = Shard(layout, layout.local_shape(rank), getattr(torch, dtype)) if is_member else None
                shards.update(dict.fromkeys(names, shard))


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
    if rank not in plan._ranks:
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
    wire = _wire(home)
    check_agreement(str(plan._key), fault, plan._ranks, wire)

    if out is None:
        shards = {name: shard for name, shard in role.targets.items() if shard}
        targets = {name: torch.empty(s.shape, dtype=s.dtype, device=home) for name, s in shards.items()}
    with torch.inference_mode():  # in which an engine's weights may have been made
        arena = torch.empty(role.staging, dtype=torch.uint8, device=wire)
        for round_ in role.rounds:
            _run_round(round_, {"source": sources, "target": targets}, arena, group_of(plan._ranks, wire))
    return targets if out is None else {name: out[name] for name in targets}


def _role(plan: ModelPlan, rank: int) -> _Role:
    if plan not in _roles or _roles[plan].rank != rank:
        _roles[plan] = _Role(plan, rank)
    return _roles[plan]


def _check_job(plan: ModelPlan) -> None:
    if not isinstance(plan, ModelPlan):
        raise RedistError(f"plan must be a ModelPlan from redist.plan_model, not {shown(plan)}")
    backends()
    last, size = max(plan._ranks, default=0), dist.get_world_size()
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
        return wire_device(torch.device("cpu"))
    return home if home.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


def _run_round(round_: Round, tensors: Mapping[str, Tensors], arena: torch.Tensor, group: Any) -> None:
    sizes = [message.nbytes for message in (*round_.sends, *round_.receives)]
    buffers = iter(arena.split([*sizes, len(arena) - sum(sizes)]))
    outgoing = [(message, next(buffers)) for message in round_.sends]
    incoming = [(message, next(buffers)) for message in round_.receives]
    for message, buffer in outgoing:
        for part, staged in _views(message, buffer, tensors):
            staged.copy_(part)
    works = post(group, [(m.peer, flat) for m, flat in outgoing], [(m.peer, flat) for m, flat in incoming])
    for old, new in round_.copies:
        tensors[new.side][new.name][new.index].copy_(tensors[old.side][old.name][old.index])
    wait(works)
    for message, buffer in incoming:
        for part, staged in _views(message, buffer, tensors):
            part.copy_(staged)


def _views(
    message: Message, buffer: torch.Tensor, tensors: Mapping[str, Tensors]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each part of a message in its tensor, and in the buffer."""
    for part, staged in zip(message.parts, buffer.split([part.nbytes for part in message.parts])):
        view = tensors[part.side][part.name][part.index]
        if staged.storage_offset() % view.itemsize:  # padding would count as staging, so there is none
            view = view.unsqueeze(-1).view(torch.uint8)
        yield view, staged.view(view.dtype).view(view.shape)
