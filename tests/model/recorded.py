"""The recorded cases, and what vLLM and Megatron make of whole tensors, in PyTorch's own words."""

import json
import re
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file

ENGINES = Path(__file__).parent / "engines"
MEGATRON_JOBS = Path(__file__).parent / "megatron_jobs"
CASES = sorted(path.name for path in ENGINES.iterdir() if path.is_dir())


def values(name, shape, seed, dtype):
    """Any 4093 elements in a row differ."""
    n = np.arange(int(np.prod(shape)), dtype=np.int64) + zlib.crc32(name.encode()) + seed
    bits = (0x3000 + n % 4093) << 16 | n % 65521 * (dtype == "float32")
    return torch.from_numpy(bits.astype(np.uint32).view(np.float32).reshape(shape))


class Case:
    def __init__(self, name, folder=ENGINES):
        self.folder, self.framework = folder / name, "megatron" if "megatron" in name else "vllm"
        self.config, about = (
            json.loads((self.folder / f"{n}.json").read_text()) for n in ("config", "source")
        )
        self.tp, self.ep, self.dtype = about["tp"], about["ep"], about["dtype"]
        self.whole = {n: values(n, shape, about["seed"], self.dtype) for n, shape in about["tensors"].items()}

    def rank(self, rank):
        return load_file(self.folder / f"rank-{rank}.safetensors")

    def names(self, kind):
        return self.noted(kind, 0)

    def noted(self, kind, rank):
        with safe_open(self.folder / f"rank-{rank}.safetensors", "pt") as file:
            return json.loads(file.metadata()[kind])


def bits(tensors):
    return {
        n: (t.dtype, t.shape, t.contiguous().flatten().view(torch.uint8).numpy().tobytes())
        for n, t in tensors.items()
    }


def stacked_experts(whole):
    """As transformers 5 has them in memory."""
    found, rest = defaultdict(list), {}
    kinds = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    for name in sorted(whole, key=lambda name: (len(name), name)):
        renamed = name.replace("block_sparse_moe", "mlp")
        if match := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)\.weight", renamed):
            found[match[1], kinds.get(match[2], match[2])].append(whole[name])
        else:
            rest[renamed] = whole[name]
    for prefix in {prefix for prefix, _ in found}:
        gate, up, down = (torch.stack(found[prefix, kind]) for kind in kinds.values())
        rest |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return rest


def megatron_rank(whole, config, layers, tp=(0, 1), ep=(0, 1), etp=(0, 1), vocabulary=None, grouped=False):
    """A Qwen3-MoE's stage with the given layers. `grouped` gives Transformer Engine's names."""

    def cut(tensor, dim=0, place=tp):
        return tensor.chunk(place[1], dim)[place[0]]

    def padded(tensor):
        return torch.nn.functional.pad(tensor, (0, 0, 0, (vocabulary or len(tensor)) - len(tensor)))

    state = {}
    if 0 in layers:
        state["embedding.word_embeddings.weight"] = cut(padded(whole["model.embed_tokens.weight"]))
    if config["num_hidden_layers"] - 1 in layers:
        state["decoder.final_layernorm.weight"] = whole["model.norm.weight"]
        state["output_layer.weight"] = cut(
            padded(whole.get("lm_head.weight", whole["model.embed_tokens.weight"]))
        )
    for number, layer in enumerate(layers):
        prefix = f"model.layers.{layer}."
        t = {
            n.removeprefix(prefix).removesuffix(".weight"): t
            for n, t in whole.items()
            if n.startswith(prefix)
        }
        heads = [t[f"self_attn.{n}_proj"].unflatten(0, (config["num_key_value_heads"], -1)) for n in "qkv"]
        norm = "self_attention.linear_qkv.layer_norm_weight" if grouped else "input_layernorm.weight"
        own = {
            norm: t["input_layernorm"],
            "self_attention.linear_qkv.weight": cut(torch.cat(heads, 1).flatten(0, 1)),
            "self_attention.linear_qkv._extra_state": None,
            "self_attention.linear_proj.weight": cut(t["self_attn.o_proj"], 1),
            "self_attention.q_layernorm.weight": t["self_attn.q_norm"],
            "self_attention.k_layernorm.weight": t["self_attn.k_norm"],
            "pre_mlp_layernorm.weight": t["post_attention_layernorm"],
            "mlp.router.weight": t["mlp.gate"],
        }
        for local, expert in enumerate(cut(torch.arange(len(t["mlp.gate"])), 0, ep).tolist()):
            gate, up, down = (t[f"mlp.experts.{expert}.{n}_proj"] for n in ("gate", "up", "down"))
            name = (
                f"mlp.experts.linear_fc%d.weight{local}"
                if grouped
                else f"mlp.experts.local_experts.{local}.linear_fc%d.weight"
            )
            own |= {name % 1: torch.cat([cut(gate, 0, etp), cut(up, 0, etp)]), name % 2: cut(down, 1, etp)}
        state |= {f"decoder.layers.{number}.{name}": tensor for name, tensor in own.items()}
    return state
