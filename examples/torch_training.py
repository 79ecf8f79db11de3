"""Train a small transformer twice, with DTensor's redistributions and with redist's, and compare.

    torchrun --standalone --nproc-per-node 4 examples/torch_training.py [--compile] [--mixup]

It uses FSDP2, tensor and sequence parallelism, and activation checkpointing. The model knows nothing
of redist: only `main` names it. `--mixup` changes the layout between the blocks.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import redist.torch

WORDS, WIDTH, HEAD_WIDTH, BLOCKS = 64, 32, 8, 2
LENGTH = 64
BY_SEQUENCE = Shard(1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        projections = (self.query, self.key, self.value)
        heads = [project(x).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for project in projections]
        return self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return checkpoint(self.layers, x, use_reentrant=False)

    def layers(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Mixup(nn.Module):
    """Blends each sample with another of the whole batch, so each rank needs all samples of a few tokens."""

    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh

    def forward(self, x):
        usual, whole_batch = [Shard(0), BY_SEQUENCE], [BY_SEQUENCE, BY_SEQUENCE]
        x = DTensor.from_local(x, self.mesh, usual).redistribute(self.mesh, whole_batch).to_local()
        x = 0.9 * x + 0.1 * x.flip(0)
        return DTensor.from_local(x, self.mesh, whole_batch).redistribute(self.mesh, usual).to_local()


class Transformer(nn.Module):
    def __init__(self, between_blocks):
        super().__init__()
        self.embedding, self.blocks = (
            nn.Embedding(WORDS, WIDTH),
            nn.ModuleList(Block() for _ in range(BLOCKS)),
        )
        self.between_blocks = between_blocks
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, words):
        first, *others = self.blocks
        # torch 2.13 loses the gradient of a collective's result that enters a graph before it was waited for.
        x = first(self.embedding(words).clone())
        for block in others:
            x = block(self.between_blocks(x))
        return self.head(self.norm(x)).log_softmax(-1)


def parallel_model(mesh, mixup, backend):
    """`backend` is that of torch.compile, or None."""
    torch.manual_seed(0)
    model = Transformer(Mixup(mesh) if mixup else nn.Identity()).to(mesh.device_type)
    styles = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=BY_SEQUENCE),
        "blocks.*.*_norm": SequenceParallel(),
        "blocks.*.attention": PrepareModuleInput(
            input_layouts=BY_SEQUENCE, desired_input_layouts=Replicate()
        ),
        "blocks.*.attention.query": ColwiseParallel(),
        "blocks.*.attention.key": ColwiseParallel(),
        "blocks.*.attention.value": ColwiseParallel(),
        "blocks.*.attention.out": RowwiseParallel(output_layouts=BY_SEQUENCE),
        "blocks.*.up": ColwiseParallel(input_layouts=BY_SEQUENCE),
        "blocks.*.down": RowwiseParallel(output_layouts=BY_SEQUENCE),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=BY_SEQUENCE, output_layouts=Replicate()),
    }
    parallelize_module(model, mesh["tp"], styles)
    if backend:  # block by block, since FSDP2's hooks run between graphs
        for block in model.blocks:
            block.layers = torch.compile(block.layers, backend=backend, fullgraph=True)
        model.between_blocks = torch.compile(model.between_blocks, backend=backend, fullgraph=True)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh["dp"])
    return model


def trainer(mesh, mixup=False, backend=None, replica_batch=16):
    """A function that takes one step, and returns the loss and this rank's gradients."""
    model = parallel_model(mesh, mixup, backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    data = torch.Generator().manual_seed(mesh.get_local_rank("dp"))

    def step():
        starts = torch.randint(WORDS, (replica_batch, 1), generator=data)
        words = ((starts + torch.arange(LENGTH + 1)) % WORDS).to(mesh.device_type)  # the task is to count
        optimizer.zero_grad()
        loss = F.nll_loss(model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss.detach(), [parameter.grad.to_local() for parameter in model.parameters()]

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--compile", nargs="?", const="inductor", metavar="BACKEND")
    parser.add_argument("--mixup", action="store_true")
    parser.add_argument("--cluster", help="a profile's name or file")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    cluster = args.cluster or ("h100" if device == "cuda" else "loopback")

    step = trainer(mesh, args.mixup, args.compile)
    expected = [step() for _ in range(args.steps)]

    step = trainer(mesh, args.mixup, args.compile)
    with redist.torch.enabled(cluster=cluster):
        got = [step() for _ in range(args.steps)]
    torch.testing.assert_close(got, expected)

    with redist.torch.trace(cluster=cluster) as report:
        step()
    if dist.get_rank() == 0:
        print(report)
        print(f"The loss fell from {got[0][0]:.3f} to {got[-1][0]:.3f}, with DTensor's losses and gradients.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
