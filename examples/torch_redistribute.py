"""Redistribute tensors on an even number of ranks: with NCCL if each has a GPU, else with gloo.

One machine:

    torchrun --standalone --nproc-per-node 4 examples/torch_redistribute.py

Many, on each of them:

    torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_HOST:29400 \\
        examples/torch_redistribute.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import redist
import redist.torch


def say(*words):
    if dist.get_rank() == 0:
        print(*words, flush=True)


def main():
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    cluster = "h100" if device == "cuda" else "loopback"
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks % 2:
        raise SystemExit(f"this example needs an even number of ranks, not {ranks}")

    mesh = init_device_mesh(device, (2, ranks // 2), mesh_dim_names=("dp", "tp"))
    whole = torch.arange(1024.0 * 512, device=device).reshape(1024, 512)
    weight = distribute_tensor(whole, mesh, [Shard(0), Shard(1)]).requires_grad_()

    # In place of weight.redistribute(mesh, [Shard(1), Shard(0)]).
    swapped = redist.torch.redistribute(weight, mesh, [Shard(1), Shard(0)], cluster=cluster)
    swapped.square().sum().backward()
    assert torch.equal(swapped.full_tensor(), whole) and torch.equal(weight.grad.full_tensor(), 2 * whole)
    say("Swapped the axes, and took the gradient back.")

    # To the upper half of the ranks, which DTensor refuses. The others are left with empty tensors.
    upper = DeviceMesh(device, range(ranks // 2, ranks))
    moved = redist.torch.redistribute(weight.detach(), upper, [Shard(1)], cluster=cluster)
    assert torch.equal(moved.full_tensor(), whole) if rank >= ranks // 2 else moved.to_local().numel() == 0
    say(f"Moved the tensor to the ranks {upper.mesh.tolist()}.")

    # Without DTensor: a plan, and each rank's plain tensor.
    line = redist.Mesh({"x": ranks})
    source, target = (redist.Layout(line, whole.shape, cut) for cut in (["x", None], [None, "x"]))
    plan = redist.plan(source, target, dtype=whole.dtype, cluster=cluster)
    columns = redist.torch.run(plan, whole[source.pieces(rank)[0].box], check=True)
    assert torch.equal(columns, whole[target.pieces(rank)[0].box])
    say(f"Turned rows into columns.\n{plan}")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
