"""redist inside a training step, against DTensor, on gloo ranks. The contenders take turns.

    torchrun --standalone --nproc-per-node 2 benchmarks/torch_step.py small
    python benchmarks/testbed.py --nodes 2 --per-node 2 -- python benchmarks/torch_step.py overlap
    python benchmarks/testbed.py --nodes 2 --per-node 2 -- python benchmarks/torch_step.py step

`small` times calls on a few bytes, `overlap` an asynchronous call beside other work, and `step` the
transformer of examples/torch_training.py. A time is the median, over the repeats, of the slowest rank's.
"""

import argparse
import contextlib
import logging
import os
import runpy
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import redist.torch
from redist.base.text import seconds_text, table
from redist.cost.profiles import cluster_from_dict


def testbed_cluster():
    node = {
        "name": "node",
        "size": int(os.environ["LOCAL_WORLD_SIZE"]),
        "bandwidth": float(os.environ["INSIDE"]),
    }
    network = {"name": "network", "bandwidth": float(os.environ["ACROSS"])}
    return cluster_from_dict(
        {"name": "testbed", "levels": [at | {"latency": 2e-4} for at in (node, network)]}
    )


def medians(jobs, repeats, calls=1):
    """Seconds for one call of each job, which is a context and a function."""
    times = torch.zeros(len(jobs), 1 + repeats, dtype=torch.float64)
    for repeat in range(1 + repeats):
        for number, (context, job) in list(enumerate(jobs))[:: (-1) ** repeat]:
            with context():
                if calls > 1:
                    job()  # a block is entered once for many calls, so its first is not typical
                dist.barrier()
                start = time.perf_counter()
                for _ in range(calls):
                    job()
                times[number, repeat] = (time.perf_counter() - start) / calls
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times[:, 1:].quantile(0.5, dim=1).tolist()  # the first round plans and compiles


def plain(job):
    return contextlib.nullcontext, job


def small(args):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    yield "move", "DTensor", "enabled()", "direct"
    rows, columns, whole, pending = Shard(0), Shard(1), Replicate(), Partial()
    for old, new in [(rows, whole), (pending, whole), (pending, rows), (rows, columns), (whole, rows)]:
        tensor = DTensor.from_local(torch.ones(mesh.size(), mesh.size()), mesh, [old])

        def theirs(tensor=tensor, new=new):
            tensor.redistribute(mesh, [new])

        def ours(tensor=tensor, new=new):
            redist.torch.redistribute(tensor, mesh, [new])

        jobs = [plain(theirs), (redist.torch.enabled, theirs), plain(ours)]
        base, *others = medians(jobs, args.repeats or 201, calls=4)
        yield f"{old} -> {new}", seconds_text(base), *(f"{other / base:.2f}" for other in others)


def overlap(args):
    mesh, cluster = init_device_mesh("cpu", (2, dist.get_world_size() // 2)), testbed_cluster()
    tensor = DTensor.from_local(torch.ones(360, 360), mesh, [Shard(0), Shard(1)])
    matrix = torch.ones(200, 200)

    def move(work=lambda: None, **options):
        result = redist.torch.redistribute(tensor, mesh, [Shard(1), Shard(0)], cluster=cluster, **options)
        work()
        result.to_local().sum()

    def multiply(times=200):
        for _ in range(times):
            matrix @ matrix

    transfer, unit = medians([plain(move), plain(multiply)], 3)
    yield "work", "transfer", "work alone", "both", "over the longer"
    works = {"sleep": lambda: time.sleep(transfer), "matmul": lambda: multiply(round(200 * transfer / unit))}
    for name, work in works.items():
        jobs = [move, work, lambda work=work: move(work, async_op=True)]
        *alone, both = medians(list(map(plain, jobs)), args.repeats or 5)
        yield name, *map(seconds_text, (*alone, both)), f"{both / max(alone):.2f}"


def step(args):
    trainer = runpy.run_path(Path(__file__).parents[1] / "examples" / "torch_training.py")["trainer"]
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    cluster = testbed_cluster()
    yield "model", "DTensor", "enabled()", "ratio", "saved", "trace() predicted", "error"
    for name, mixup in (("plain", False), ("mixup", True)):
        train = trainer(mesh, mixup, args.compile, args.batch)
        with redist.torch.trace(cluster=cluster) as report:
            train()
        jobs = [plain(train), (lambda: redist.torch.enabled(cluster=cluster), train)]
        theirs, ours = medians(jobs, args.repeats or 7)
        error = f"{(theirs - ours) / report.saving - 1:+.0%}" if report.saving else ""
        saved = f"{(theirs - ours) * 1e3:.0f} ms", f"{report.saving * 1e3:.0f} ms"
        yield name, seconds_text(theirs), seconds_text(ours), f"{ours / theirs:.2f}", *saved, error


def main():
    parts = {part.__name__: part for part in (small, overlap, step)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--batch", type=int, default=64, help="for each data-parallel replica")
    parser.add_argument("--compile", nargs="?", const="inductor", metavar="BACKEND")
    args = parser.parse_args()
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ.get("STORE"), rank=rank, world_size=ranks)
    rows = list(parts[args.part](args))
    if dist.get_rank() == 0:
        print(table(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
