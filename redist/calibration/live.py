"""Times plans of one step on the running job, as `redist.torch.run` carries them out."""

from __future__ import annotations

import os
import socket
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
from typing import Any, TypeVar

import numpy as np

from redist.calibration.sweeps import OPS, Sweep
from redist.errors import RedistError, missing_package
from redist.plans import Plan

try:
    import torch
    import torch.distributed as dist

    from redist.torch import run
except ImportError:
    raise missing_package("measuring a live job", "torch") from None

T = TypeVar("T")
_SMALLEST_BYTES = 2**10
_ROUNDS = 5
_BYTES_IN_A_BURST = 2**20  # small steps run several times over, to hide the ranks' ragged start


@contextmanager
def torchrun_group() -> Iterator[int]:
    """Join the job that torchrun started, on GPUs if there is one for each process. Yields the rank."""
    on_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= int(
        os.environ.get("LOCAL_WORLD_SIZE", 1)
    )
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()


class Job:
    """The default process group. Every rank must make the same calls."""

    def __init__(self) -> None:
        if not dist.is_initialized():
            raise RedistError("there is no process group; call torch.distributed.init_process_group first")
        self.size = dist.get_world_size()
        if self.size < 2:
            raise RedistError("one process has nothing to measure; start two or more")
        on_gpus = "nccl" in dist.get_backend_config()
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpus else torch.device("cpu")
        self.usual_bytes = 2**28 if on_gpus else 2**24
        names: list[Any] = [None] * self.size
        dist.all_gather_object(names, socket.gethostname())
        counts = [len(list(ranks)) for _, ranks in groupby(names)]
        if len(set(counts)) > 1 or len(counts) > len(set(names)):
            raise RedistError("a profile needs the same number of consecutive ranks on each host")
        self.hosts, self.node_size = len(counts), counts[0]

    def from_first_rank(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box)
        return box[0]

    def measure(self, largest: int) -> list[Sweep]:
        """Each collective on each shape of group. All groups of a shape run at once, as in a plan."""
        sizes = [largest >> shift for shift in range(0, (largest // _SMALLEST_BYTES).bit_length(), 2)][::-1]
        sweeps, plans = [], []
        for members, stride in self._shapes():
            hosts = tuple(Counter(member * stride // self.node_size for member in range(members)).values())
            unit = 4 * members**2
            chunks = sorted({max(1, size // unit) for size in sizes})
            for collective, op in OPS.items():
                sweeps.append(Sweep("live", collective, hosts, tuple(unit * chunk for chunk in chunks), ()))
                plans += [_probe(op, self.size, members, stride, chunk) for chunk in chunks]
        seconds = iter(self.time(plans))
        return [sweep._replace(seconds=tuple(islice(seconds, len(sweep.sizes)))) for sweep in sweeps]

    def _shapes(self) -> list[tuple[int, int]]:
        """Members and their stride: pairs and all of a node, then the same across nodes, then everyone."""
        node, hosts = self.node_size, self.hosts
        shapes = [(2 - node % 2, 1), (node, 1), (2 - hosts % 2, node), (hosts, node), (self.size, 1)]
        return [shape for shape in dict.fromkeys(shapes) if shape[0] > 1]

    def time(self, plans: Sequence[Plan], rounds: int = _ROUNDS) -> list[float]:
        """The median time of each plan on its slowest rank. They take turns, so noise falls on all alike."""
        rank = dist.get_rank()
        times = torch.zeros(rounds + 1, len(plans), dtype=torch.float64)
        for turn in range(rounds + 1):  # the first warms up
            for number, plan in enumerate(plans):
                dtype = getattr(torch, plan.dtype)
                shard = torch.ones(plan.source.local_shape(rank), dtype=dtype, device=self.device)
                burst = min(4, max(1, _BYTES_IN_A_BURST // plan.cost.tile_bytes)) if turn else 1
                dist.barrier()
                start = self._now()
                for _ in range(burst):
                    run(plan, shard)
                times[turn, number] = (self._now() - start) / burst
        times = times.to(self.device)
        dist.all_reduce(times, dist.ReduceOp.MAX)
        return [statistics.median(column) for column in times[1:].T.tolist()]

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def _probe(op: str, world: int, members: int, stride: int, chunk: int) -> Plan:
    """One step over groups of `members` ranks, on a buffer of `members**2 * chunk` floats."""
    ranks = np.arange(world).reshape(-1, members, stride)
    groups = ranks.swapaxes(1, 2).reshape(-1, members)
    mesh = {"arrangement": list(ranks.shape), "axes": ["outer", "group", "inner"]}
    maps: list[Any] = [[[], []], [["group"], []], [[], ["group"]]]
    whole, rows, columns = (mesh | {"tensor_map": tensor_map} for tensor_map in maps)
    pending = whole | {"unreduced": ["group"]}
    source, target = {
        "concat": (rows, whole),
        "permute": (rows, columns),
        "all_reduce": (pending, whole),
        "reduce_scatter": (pending, rows),
        "relocate": (rows, rows | {"ranks": np.roll(ranks, -1, 1).ravel().tolist()}),
    }[op]
    pairs = np.stack([groups, np.roll(groups, -1, 1)], -1).reshape(-1, 2)
    wiring = {"pairs": pairs.tolist()} if op == "relocate" else {"groups": groups.tolist()}
    shape = [members * (members if op in ("permute", "relocate") else 1), members * chunk]
    problem = {"shape": shape, "dtype": "float32", "source": source, "target": target}
    return Plan.from_dict(problem | {"steps": [{"op": op, "result": target, **wiring}]})
