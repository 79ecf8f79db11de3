"""GPT-2's shards in plain torch: the oracle for its transfer, in the tests and the benchmark."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from examples.gpt2 import ENGINES, TRAINERS
from tests.torch.pool import device_mesh


@functools.cache
def engine_group():
    return dist.new_group(ENGINES)


def fsdp_state(weights):
    """Each tensor as a DTensor cut by rows on the trainers, and nothing elsewhere."""
    mesh = device_mesh((len(TRAINERS),), TRAINERS)
    if dist.get_rank() not in TRAINERS:
        return {}
    return {name: distribute_tensor(w, mesh, [Shard(0)], src_data_rank=None) for name, w in weights.items()}


def engine_views(name, whole, engine):
    """The views of a tensor that make an engine's shard when joined along their last dimension."""
    if "c_attn" in name:
        return [part.chunk(len(ENGINES), -1)[engine] for part in whole.chunk(3, -1)]
    if "c_fc" in name:
        return [whole.chunk(len(ENGINES), -1)[engine]]
    if name.endswith(("c_proj.weight", "wte.weight")):
        return [whole.chunk(len(ENGINES))[engine]]
    return [whole]


def assert_bit_exact(shards, weights, engine):
    assert shards.keys() == weights.keys()
    for name, whole in weights.items():
        expected = torch.cat(engine_views(name, whole, engine), -1)
        assert torch.equal(shards[name].view(torch.int32), expected.view(torch.int32)), name
