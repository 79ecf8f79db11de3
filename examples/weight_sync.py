"""A real Llama trains in float32 under FSDP2, and after each step goes to bfloat16 engines in another job.

    torchrun --standalone --nproc-per-node 2 examples/weight_sync.py trainer &
    torchrun --standalone --nproc-per-node 3 examples/weight_sync.py engine

It needs `transformers`, and downloads the model. The engines hold their weights as vLLM does. Each time,
their tensor-parallel forward pass must give the logits that `transformers` gives for the rounded weights.
"""

import argparse
import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

import redist.model
import redist.torch

TOKENS = torch.arange(16)[None] * 7 % 100


def train(args, recipe, bridge):
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    reference = copy.deepcopy(model).double()  # in float32, the order of sums alone moves the logits
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    sync = redist.torch.WeightSync(recipe, source=model.state_dict(), group=bridge)
    for _ in range(args.steps):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        sync()

        # Only for the check.
        reference.load_state_dict(
            {name: t.full_tensor().bfloat16() for name, t in model.state_dict().items()}
        )
        bridge.broadcast(reference(TOKENS).logits[0].detach().double(), 0).wait()


def serve(args, recipe, bridge, config):
    group = init_device_mesh("cpu", (dist.get_world_size() // args.tp, args.tp)).get_group(1)
    weights = empty_weights(config, args.tp)
    sync = redist.torch.WeightSync(
        recipe, target=weights, tp_rank=group.rank(), tp_size=args.tp, group=bridge
    )
    previous = torch.zeros(())
    for step in range(1, args.steps + 1):
        sync()
        logits = forward({name: t.double() for name, t in weights.items()}, config, group)

        bridge.broadcast(expected := torch.empty_like(logits), 0).wait()
        error, change = ((logits - other).abs().max() for other in (expected, previous))
        assert error < min(2e-3, change / 1000), f"the logits are off by {error}"
        if dist.get_rank() == 0:
            print(
                f"step {step}: the logits moved by {change:.1e}, and are within {error:.1e} of transformers'"
            )
        previous = logits


def empty_weights(config, tp):
    """One rank's parameters, in vLLM's names and shapes."""
    hidden, inner, head = config.hidden_size, config.intermediate_size // tp, config.head_dim
    queries, keys = config.num_attention_heads // tp, max(1, config.num_key_value_heads // tp)
    vocabulary = -(-config.vocab_size // 64) * 64 // tp
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.qkv_proj": ((queries + 2 * keys) * head, hidden),
        "self_attn.o_proj": (hidden, queries * head),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_up_proj": (2 * inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {
        "model.embed_tokens": (vocabulary, hidden),
        "model.norm": (hidden,),
        "lm_head": (vocabulary, hidden),
    }
    shapes |= {
        f"model.layers.{n}.{name}": s for n in range(config.num_hidden_layers) for name, s in layer.items()
    }
    weights = {f"{name}.weight": torch.full(s, torch.nan, dtype=torch.bfloat16) for name, s in shapes.items()}
    if config.tie_word_embeddings:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    return weights


def forward(weights, config, group):
    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"])

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def summed(x):
        dist.all_reduce(x, group=group)
        return x

    table = weights["model.embed_tokens.weight"]
    rows = TOKENS - group.rank() * len(table)
    x = summed(table[rows % len(table)] * ((rows >= 0) & (rows < len(table)))[..., None])
    rotation = LlamaRotaryEmbedding(config)(x, torch.arange(TOKENS.shape[1])[None])
    keys = max(1, config.num_key_value_heads // group.size())
    for layer in (f"model.layers.{n}" for n in range(config.num_hidden_layers)):
        qkv = linear(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.qkv_proj")
        q, k, v = qkv.unflatten(-1, (-1, config.head_dim)).transpose(1, 2).tensor_split([-2 * keys, -keys], 1)
        heads = F.scaled_dot_product_attention(
            *apply_rotary_pos_emb(q, k, *rotation), v, is_causal=True, enable_gqa=True
        )
        x = x + summed(linear(heads.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj"))
        gate, up = linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.gate_up_proj").chunk(
            2, -1
        )
        x = x + summed(linear(F.silu(gate) * up, f"{layer}.mlp.down_proj"))
    own = linear(norm(x, "model.norm"), "lm_head")[0]
    dist.all_gather(columns := [torch.empty_like(own) for _ in range(group.size())], own, group=group)
    return torch.cat(columns, 1)[:, : config.vocab_size].contiguous()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=["trainer", "engine"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trainer-ranks", type=int, default=2)
    parser.add_argument("--engine-ranks", type=int, default=3, help="of all engines together")
    parser.add_argument("--tp", type=int, default=3, help="the ranks of one engine")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--port", type=int, default=29600, help="where the two jobs meet on this machine")
    args = parser.parse_args()

    dist.init_process_group("gloo")  # each job's own
    rank = dist.get_rank() + args.trainer_ranks * (args.job == "engine")
    size = args.trainer_ranks + args.engine_ranks
    bridge = dist.ProcessGroupGloo(dist.TCPStore("127.0.0.1", args.port, size, rank == 0), rank, size)
    config = AutoConfig.from_pretrained(args.model)
    recipe = redist.model.recipe("vllm", config, dtype="bfloat16")
    if args.job == "trainer":
        train(args, recipe, bridge)
    else:
        serve(args, recipe, bridge, config)
    bridge.barrier().wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
