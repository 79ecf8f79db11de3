"""GPT-2 from FSDP on 4 ranks to tensor parallel on 2 others, and a forward pass in that form.

Names are those of the `openai-community/gpt2` checkpoint, whose matrices are (inputs, outputs).
"""

import torch
import torch.distributed as dist
from torch.nn import functional

from redist.model import describe_model

TRAINERS, ENGINES = (0, 1, 2, 3), (4, 5)


def describe(weights):
    """The model that `redist.plan_model` takes, from a state dict with the global shapes."""
    width = weights["wte.weight"].shape[1]
    fused = f"tp:segments({width}, {width}, {width})"  # queries, keys and values
    return describe_model(
        weights,
        source={"mesh": f"dp={len(TRAINERS)}", "layouts": {"*": "dp"}},
        target={
            "mesh": f"tp={len(ENGINES)} ranks{ENGINES}",
            "layouts": {
                "*.c_attn.weight": f"_, {fused}",
                "*.c_attn.bias": fused,
                "*.c_fc.weight": "_, tp",
                "*.{c_fc.bias,c_proj.weight}": "tp",
                "wte.weight": "tp",
                "*": "_",
            },
        },
    )


def logits(weights, tokens, *, heads, vocabulary, group):
    """This rank's columns of the logits, from its shards. All ranks of the engines' `group` must call."""

    def summed(partial):
        dist.all_reduce(partial, group=group)
        return partial

    def normed(x, name):
        return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def widened(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def narrowed(x, name):
        return summed(x @ weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    embedding = weights["wte.weight"]
    rows = tokens - group.rank() * -(-vocabulary // group.size())
    is_mine = (rows >= 0) & (rows < len(embedding))
    x = summed(embedding[rows * is_mine] * is_mine[:, None]) + weights["wpe.weight"][: len(tokens)]
    for layer in range(sum(name.endswith("ln_1.weight") for name in weights)):
        fused = widened(normed(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        queries, keys, values = fused.view(len(tokens), 3, heads // group.size(), -1).permute(1, 2, 0, 3)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + narrowed(torch.cat(attended.unbind(), 1), f"h.{layer}.attn.c_proj")
        hidden = widened(normed(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        x = x + narrowed(functional.gelu(hidden, approximate="tanh"), f"h.{layer}.mlp.c_proj")
    return normed(x, "ln_f") @ embedding.T
