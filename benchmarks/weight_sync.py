"""WeightSync against what RL frameworks do, on the testbed's slow links. Needs root and iproute2.

    python benchmarks/weight_sync.py [--inside 8e6 --across 1e6]

A small Llama goes from float32 DTensors on 4 trainer ranks to 2 bfloat16 engines of 2 ranks on another node,
which are another job. The peer calls `full_tensor()`, casts, and broadcasts buckets from one trainer to the
engines, which take their slices. gloo's broadcast crosses between the nodes several times, so the peer also
runs at its best, crossing once as NCCL's would. The sync's results are checked against the peer's.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from real_links import LINK_SHARE, PROFILE
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import redist.model
import redist.torch
from redist.base.text import bytes_text, table

TRAINERS, ENGINES, TP = 4, 2, 2
HIDDEN, INNER, KEYS, LAYERS, VOCABULARY = 256, 688, 64, 4, 5003
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
SHAPES = {f"model.layers.{n}.{name}.weight": shape for n in range(LAYERS) for name, shape in LAYER.items()}
SHAPES |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (VOCABULARY, HIDDEN))
SHAPES |= {"model.norm.weight": (HIDDEN,)}
FUSED = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj") | dict.fromkeys(
    ["gate_proj", "up_proj"], "gate_up_proj"
)
BUCKET_ELEMENTS = 2**20


def engine_weights(whole, rank):
    parts = {}
    for name, tensor in whole.items():
        module = name.split(".")[-2]
        if module in ("embed_tokens", "lm_head"):
            tensor = torch.nn.functional.pad(tensor, (0, 0, 0, -VOCABULARY % 64))
        if tensor.ndim > 1:
            tensor = tensor.chunk(TP, int(module in ("o_proj", "down_proj")))[rank]
        parts.setdefault(name.replace(module, FUSED.get(module, module)), []).append(tensor)
    return {name: torch.cat(own) for name, own in parts.items()}


def buckets():
    names, elements = [], 0
    for name, shape in SHAPES.items():
        names.append(name)
        if (elements := elements + torch.Size(shape).numel()) >= BUCKET_ELEMENTS:
            yield names
            names, elements = [], 0
    yield names


def gather_and_broadcast(state, listeners, tp_rank, *, once=False):
    """A bucket's broadcast goes on while the next is gathered."""
    whole, works = {}, []
    for names in buckets():
        sizes = [torch.Size(SHAPES[name]).numel() for name in names]
        if state:
            flat = torch.cat([state[name].full_tensor().bfloat16().flatten() for name in names])
        else:
            flat = torch.empty(sum(sizes), dtype=torch.bfloat16)
        if listeners and not once:
            works.append(listeners.broadcast(flat, 0))
        elif listeners and state:
            works.append(listeners.send([flat], 1, 0))
        elif listeners:
            if listeners.rank() == 1:
                listeners.recv([flat], 0, 0).wait()
            works.append(dist.broadcast(flat, 0, async_op=True))
        whole |= {name: part.view(SHAPES[name]) for name, part in zip(names, flat.split(sizes))}
    for work in works:
        work.wait()
    return None if state else engine_weights(whole, tp_rank)


def timed(function, bridge):
    """From the first rank's start to the last one's end: it is one machine, with one clock."""
    bridge.barrier().wait()
    start, result, end = time.monotonic(), function(), time.monotonic()
    bridge.allreduce(span := torch.tensor([-start, end], dtype=torch.float64), dist.ReduceOp.MAX).wait()
    return float(span.sum()), result


def measure(args, cluster):
    rank, size, path = int(os.environ["RANK"]), TRAINERS + ENGINES * TP, os.environ["STORE"]
    is_trainer, tp_rank = rank < TRAINERS, rank % TP
    dist.init_process_group("gloo", f"{path}-{is_trainer}", rank=rank % TRAINERS, world_size=TRAINERS)
    store = dist.FileStore(path.removeprefix("file://"), -1)
    bridge, listeners = dist.ProcessGroupGloo(dist.PrefixStore("bridge", store), rank, size), None
    if rank == 0 or not is_trainer:
        place = max(0, rank - TRAINERS + 1), 1 + ENGINES * TP
        listeners = dist.ProcessGroupGloo(dist.PrefixStore("listeners", store), *place)
    state = weights = None
    if is_trainer:
        mesh = init_device_mesh("cpu", (TRAINERS,))
        state = {
            n: distribute_tensor(torch.randn(s), mesh, [Shard(0)], src_data_rank=None)
            for n, s in SHAPES.items()
        }
    else:
        weights = engine_weights(
            {n: torch.zeros(s, dtype=torch.bfloat16) for n, s in SHAPES.items()}, tp_rank
        )
    recipe = redist.model.recipe("vllm", CONFIG, dtype="bfloat16")
    sync = redist.torch.WeightSync(
        recipe, source=state, target=weights, tp_rank=tp_rank, tp_size=TP, group=bridge, cluster=cluster
    )
    ours = statistics.median(timed(sync, bridge)[0] for _ in range(args.repeats))
    theirs, due = timed(lambda: gather_and_broadcast(state, listeners, tp_rank), bridge)
    best, _ = timed(lambda: gather_and_broadcast(state, listeners, tp_rank, once=True), bridge)
    assert is_trainer or all(torch.equal(weights[name], tensor) for name, tensor in due.items())
    if rank == 0:
        # Every byte crosses once at least, over as many links as a node has.
        nbytes = 2 * sum(torch.Size(shape).numel() for shape in SHAPES.values())
        floor = nbytes / TRAINERS / args.across
        rows = {"floor": floor, "WeightSync": ours, "WeightSync, modelled": sync.plan.cost.seconds}
        rows |= {"full_tensor, cast, broadcast": theirs, "the same, crossing once": best}
        lines = [[name, f"{seconds:.2f} s", f"{seconds / floor:.3f}"] for name, seconds in rows.items()]
        print(f"{bytes_text(nbytes)} of bfloat16, in {sync.plan.rounds} rounds")
        print(table([["", "time", "over floor"], *lines], right=(1, 2)))
        print(f"WeightSync is {theirs / ours:.1f} and {best / ours:.1f} times as fast.")
    bridge.barrier().wait()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--inside", type=float, default=8e6, help="bytes a second for a rank, in its node")
    parser.add_argument("--across", type=float, default=1e6, help="and to the other node")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        options = [f"--per-node={TRAINERS}", f"--inside={args.inside}", f"--across={args.across}"]
        testbed = [sys.executable, Path(__file__).with_name("testbed.py"), *options]
        return subprocess.call([*testbed, "--", sys.executable, *sys.argv])
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as profile:
        rates = {name: LINK_SHARE * getattr(args, name) for name in ("inside", "across")}
        print(PROFILE.format(per_node=TRAINERS, **rates), file=profile, flush=True)
        measure(args, profile.name)
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
