"""Process groups for sets of ranks, each made once, by its members alone.

`new_group` will not do. It needs every rank of the job, or, with local synchronisation, names the
group by how many groups the process has, so members with different pasts wait for each other for
ever. These groups are named by their ranks and kept out of that count.
"""

from __future__ import annotations

import hashlib
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from redist.errors import RedistError

Ranks = tuple[int, ...]

_groups: weakref.WeakKeyDictionary[Any, dict[Any, dist.ProcessGroup]] = weakref.WeakKeyDictionary()


def backends() -> dict[str, str]:
    """The job's back end for each type of device."""
    if not dist.is_initialized():
        raise RedistError("there is no process group; call torch.distributed.init_process_group first")
    return dict(entry.split(":") for entry in dist.get_backend_config().split(","))


def backend_for(device: torch.device) -> str:
    backend = backends().get(device.type)
    if backend not in ("gloo", "nccl"):
        raise RedistError(
            f"the process group has {backend or 'no back end'} for {device.type} tensors; "
            "redist runs on gloo and nccl"
        )
    return backend


def wire_device(device: torch.device) -> torch.device:
    """Where messages must lie: gloo sends only from host memory."""
    return device if backend_for(device) == "nccl" else torch.device("cpu")


def group_of(ranks: Ranks, device: torch.device) -> dist.ProcessGroup:
    """The group of the sorted `ranks`, for messages on a wire device. All of them must ask."""
    known = _groups.setdefault(dist.group.WORLD, {})
    if (ranks, device.type) not in known:
        known[ranks, device.type] = _new_group(ranks, device)
    return known[ranks, device.type]


def _new_group(ranks: Ranks, device: torch.device) -> dist.ProcessGroup:
    world: Any = dist.group.WORLD
    name = f"redist/{device.type}/{hashlib.sha256(repr(ranks).encode()).hexdigest()[:32]}"
    store = dist.PrefixStore(name, _world.pg_map[world][1])
    place = (store, ranks.index(dist.get_rank()), len(ranks))
    group = dist.ProcessGroup(*place)
    backend: Any
    if device.type == "cpu":
        kind = dist.ProcessGroup.BackendType.GLOO
        backend = dist.ProcessGroupGloo(*place, _timeout(world, "gloo"))
    else:
        kind = dist.ProcessGroup.BackendType.NCCL
        options = dist.ProcessGroupNCCL.Options()
        options._timeout, options.global_ranks_in_group = _timeout(world, "nccl"), list(ranks)
        backend = dist.ProcessGroupNCCL(*place, options)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    _world.pg_group_ranks[group] = {rank: number for number, rank in enumerate(ranks)}
    weakref.finalize(world, group.shutdown)
    if device.type != "cpu":  # NCCL connects at its first call, which every member must then join
        dist.all_reduce(torch.zeros(1, device=device), group=group)
    return group


def _timeout(world: Any, backend: str) -> Any:
    device_type = next(kind for kind, name in backends().items() if name == backend)
    running = world._get_backend(torch.device(device_type))
    return getattr(running, "wrapped_pg", running).options._timeout  # wrapped in torch's debug mode
