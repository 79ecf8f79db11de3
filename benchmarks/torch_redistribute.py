"""Time and peak memory of redist.torch.redistribute against DTensor's, on 4 gloo ranks of one machine.

    python benchmarks/torch_redistribute.py [--megabytes 16] [--repeats 7] [--all]

Every pair of layouts on a 2x2 mesh that needs traffic is run, the contenders taking turns. A time is
the median, over the repeats, of the slowest rank's. Memory needs Linux and glibc.
"""

import argparse
import ctypes
import itertools
import logging
import math
import platform
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, placement_types
from torch.distributed.tensor._collective_utils import shard_dim_alltoall

import redist
import redist.torch
from redist.base.text import table

RANKS = 4
SWAP = (Shard(0), Shard(1)), (Shard(1), Shard(0))
M_MMAP_THRESHOLD = -3


def real_all_to_all(tensor, gather_dim, shard_dim, mesh, mesh_dim):
    """What DTensor does on GPUs; on CPUs it gathers everything and keeps a part."""
    parts = torch.stack(tensor.chunk(mesh.size(mesh_dim), shard_dim))
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=mesh.get_group(mesh_dim))
    return received.flatten(0, 1) if gather_dim == 0 else torch.cat(received.unbind(), gather_dim)


def swap_by_hand(local):
    sizes = [len(local) * (rank == (0, 2, 1, 3)[dist.get_rank()]) for rank in range(RANKS)]
    result = torch.empty_like(local)
    dist.all_to_all_single(result, local, sizes, sizes)
    return result


def contenders(tensor, target, cluster):
    def dtensor(all_to_all):
        placement_types.shard_dim_alltoall = all_to_all
        return tensor.redistribute(placements=target).to_local()

    by_hand = {"by hand": lambda: swap_by_hand(tensor.to_local())}
    return {
        "redist": lambda: redist.torch.redistribute(tensor, None, target, cluster=cluster).to_local(),
        "DTensor": lambda: dtensor(shard_dim_alltoall),
        "DTensor, real all-to-all": lambda: dtensor(real_all_to_all),
    } | (by_hand if (tensor.placements, target) == SWAP else {})


def problems(mesh, side, cluster):
    """Each DTensor, a target that DTensor accepts for it, and redist's plan, where that sends anything."""
    whole = torch.randint(100, (side, side), generator=torch.Generator().manual_seed(0)).float()
    layouts = list(itertools.product([Replicate(), Shard(0), Shard(1), Partial()], repeat=2))
    for source in layouts:
        settled = [Replicate() if placement.is_partial() else placement for placement in source]
        local = distribute_tensor(whole, mesh, settled, src_data_rank=None).to_local()
        tensor = DTensor.from_local(local, mesh, source)
        for target in layouts:
            if all(old == new for old, new in zip(source, target) if new.is_partial()):
                ends = (redist.torch.to_layout(mesh, end, whole.shape) for end in (source, target))
                plan = redist.plan(*ends, dtype=whole.dtype, cluster=cluster)
                if plan.cost.bytes:
                    yield tensor, target, plan


def worst_rank(figures):
    figures = torch.tensor(figures, dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures


def seconds(moves, repeats):
    results = [move() for move in moves.values()]
    assert all(torch.equal(result, results[0]) for result in results)
    del results
    times = {name: [] for name in moves}
    for repeat in range(repeats):
        for name in random.Random(repeat).sample(list(moves), len(moves)):
            dist.barrier()
            start = time.perf_counter()
            moves[name]()
            times[name].append(time.perf_counter() - start)
    return dict(zip(moves, worst_rank(list(times.values())).quantile(0.5, dim=1).tolist()))


def peak_bytes(moves):
    """How far resident memory rises during each move, its result included."""

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    rises = []
    for move in moves.values():
        dist.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = resident("VmRSS")
        move()
        rises.append(max(resident("VmHWM") - before, 1024))
    return dict(zip(moves, worst_rank(rises).tolist()))


def measure(rank, folder, args):
    """A row for each pair, of times or of memory, which need different settings of the allocator."""
    if args.measuring == "memory":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # so that what is freed stops being resident
    torch.set_num_threads(1)
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
    dist.init_process_group("gloo", f"file://{folder}/{args.measuring}", rank=rank, world_size=RANKS)
    rows = {}
    for tensor, target, plan in problems(init_device_mesh("cpu", (2, 2)), args.side, args.cluster):
        moves = contenders(tensor, target, args.cluster)
        swap = (tensor.placements, target) == SWAP
        if args.measuring == "time":
            figures = seconds(moves, args.repeats * (5 if swap else 1))
        else:
            peak_bytes(moves)
            figures = peak_bytes(moves)
        rows[name_of(tensor.placements, target), "+".join(step.op for step in plan.steps)] = figures
    if rank == 0:
        torch.save(rows, f"{folder}/{args.measuring}.pt")
    dist.destroy_process_group()


def name_of(source, target):
    return " -> ".join(" ".join(re.sub(r"\(sum\)|[()]", "", str(p)) for p in end) for end in (source, target))


def report(rows, unit, scale, list_all):
    names = ["redist", "DTensor", "DTensor, real all-to-all"]
    swap = next(figures for (pair, _), figures in rows.items() if pair == name_of(*SWAP))
    print(f"Axis swap, {unit}:", "; ".join(f"{name} {value * scale:.1f}" for name, value in swap.items()))
    sets = {
        "axis swap": [swap],
        "no Partial": [figures for (pair, _), figures in rows.items() if "P" not in pair],
        "from Partial": [figures for (pair, _), figures in rows.items() if "P" in pair],
        "all": list(rows.values()),
    }
    summary = [["over redist's: geometric mean (least)", "pairs", *names[1:]]]
    for label, members in sets.items():
        ratios = [[figures[name] / figures["redist"] for figures in members] for name in names[1:]]
        means = [f"{statistics.geometric_mean(column):.2f} ({min(column):.2f})" for column in ratios]
        summary.append([label, str(len(members)), *means])
    print(table(summary))
    by_ratio = sorted(rows, key=lambda key: min(rows[key][name] for name in names[1:]) / rows[key]["redist"])
    listed = [
        [*key, *(f"{rows[key][name] * scale:.1f}" for name in names)]
        for key in by_ratio[: None if list_all else 5]
    ]
    print(table([[f"closest pairs, {unit}", "plan", *names], *listed]), end="\n\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=16, help="size of the float32 matrix, in MiB")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cluster", default="loopback")
    parser.add_argument("--all", action="store_true", help="list every pair")
    args = parser.parse_args()
    args.side = max(1, round(math.sqrt(args.megabytes * 2**20 / 4) / RANKS)) * RANKS
    print(f"{args.side} x {args.side} float32, torch {torch.__version__}, {platform.machine()}\n")
    with tempfile.TemporaryDirectory() as folder:
        for args.measuring, unit, scale in (("time", "ms", 1e3), ("memory", "MiB", 2**-20)):
            torch.multiprocessing.spawn(measure, (folder, args), RANKS)
            report(torch.load(f"{folder}/{args.measuring}.pt"), unit, scale, args.all)


if __name__ == "__main__":
    main()
