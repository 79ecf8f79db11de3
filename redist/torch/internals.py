"""Every use of torch's private parts."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor as AsyncCollectiveTensor


def group_backends(group: Any) -> dict[str, Any]:
    """A group's back end for each type of device. A bare back end, such as ProcessGroupGloo, is its own."""
    if not isinstance(group, dist.ProcessGroup):
        return {"cuda" if group.name() == "nccl" else "cpu": group}
    return {device.type: group._get_backend(device) for device in group._device_types}


def timeout_of(group: Any, device: torch.device) -> timedelta:
    backends = group_backends(group)
    backend = backends.get(device.type) or next(iter(backends.values()))
    return getattr(backend, "wrapped_pg", backend).options._timeout  # wrapped in torch's debug mode


def coalesced(group: Any, device: torch.device, calls: list[tuple[Any, ...]]) -> list[dist.Work]:
    """NCCL's sends and receives, which must start together or wait for each other."""
    where = [device] * isinstance(group, dist.ProcessGroup)
    group._start_coalescing(*where)
    for call, *arguments in calls:
        call(*arguments)
    return [group._end_coalescing(*where)]


def new_registered_group(name: str, ranks: tuple[int, ...], device: torch.device) -> dist.ProcessGroup:
    """A group made by its members alone, which torch destroys and aborts with the rest.

    `new_group` will not do. It needs every rank of the job, or, with local synchronisation, names the
    group by how many groups the process has, so members with different pasts wait for each other for ever.
    """
    world: Any = c10d._world
    store = dist.PrefixStore(name, world.pg_map[dist.group.WORLD][1])
    place = (store, ranks.index(dist.get_rank()), len(ranks))
    group, timeout = dist.ProcessGroup(*place), timeout_of(dist.group.WORLD, device)
    backend: Any
    if device.type == "cpu":
        kind, backend = dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(*place, timeout)
    else:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout, options.global_ranks_in_group = timeout, list(ranks)
        kind, backend = dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL(*place, options)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    group._set_group_name(name)  # type: ignore[arg-type]
    c10d._register_process_group(name, group)  # type: ignore[arg-type]
    world.pg_map[group], world.pg_names[group] = (backend.name(), store), name
    world.pg_group_ranks[group] = {rank: number for number, rank in enumerate(ranks)}
    world.pg_backend_config[group], world.pg_to_tag[group] = f"{device.type}:{backend.name()}", f"user:{name}"
    world.tags_to_pg[f"user:{name}"] = [group]
    return group
