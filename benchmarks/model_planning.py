"""Describes, plans and verifies Llama-3-70B and DeepSeek-V3, each in a process of its own.

python benchmarks/model_planning.py [CASE ...]

Planning time and memory are measured; the transfer's time and its floor are modelled on `reference`.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import tomllib
from functools import cache, partial
from pathlib import Path

from redist import Layout, Mesh
from redist.base.text import bytes_text, seconds_text, table
from redist.model import ModelPlan, describe_model, plan_model, read_model, recipe

EXAMPLES = Path(__file__).parent.parent / "examples"
HIDDEN, LAYERS, DENSE_LAYERS, EXPERTS, VOCABULARY = 7168, 61, 3, 256, 129280
ROWS, COLUMNS, WHOLE = 0, 1, None


def deepseek_tensors():
    """Each (name, shape, layer, expert, the dimension that tensor parallelism cuts)."""

    def mlp(prefix, width):
        yield f"{prefix}.gate_proj", (width, HIDDEN), ROWS
        yield f"{prefix}.up_proj", (width, HIDDEN), ROWS
        yield f"{prefix}.down_proj", (HIDDEN, width), COLUMNS

    attention = [
        ("input_layernorm", (HIDDEN,), WHOLE),
        ("post_attention_layernorm", (HIDDEN,), WHOLE),
        ("self_attn.q_a_proj", (1536, HIDDEN), WHOLE),
        ("self_attn.q_a_layernorm", (1536,), WHOLE),
        ("self_attn.q_b_proj", (24576, 1536), ROWS),
        ("self_attn.kv_a_proj_with_mqa", (576, HIDDEN), WHOLE),
        ("self_attn.kv_a_layernorm", (512,), WHOLE),
        ("self_attn.kv_b_proj", (32768, 512), ROWS),
        ("self_attn.o_proj", (HIDDEN, 16384), COLUMNS),
    ]
    sparse = [("mlp.gate", (EXPERTS, HIDDEN), WHOLE), ("mlp.gate.bias", (EXPERTS,), WHOLE)]
    sparse += mlp("mlp.shared_experts", 2048)
    yield "embed_tokens", (VOCABULARY, HIDDEN), 0, None, ROWS
    yield "norm", (HIDDEN,), LAYERS - 1, None, WHOLE
    yield "lm_head", (VOCABULARY, HIDDEN), LAYERS - 1, None, ROWS
    for layer in range(LAYERS):
        for name, shape, cut in [*attention, *(mlp("mlp", 18432) if layer < DENSE_LAYERS else sparse)]:
            yield f"layers.{layer}.{name}", shape, layer, None, cut
        for expert in range(0 if layer < DENSE_LAYERS else EXPERTS):
            for name, shape, cut in mlp(f"mlp.experts.{expert}", 2048):
                yield f"layers.{layer}.{name}", shape, layer, expert, cut


@cache
def layout(axes, ranks, shape, dim):
    """Dimension `dim` is cut along the last axis."""
    return Layout(
        Mesh(dict(axes), ranks), shape, [axes[-1][0] if d == dim else None for d in range(len(shape))]
    )


def pipeline_trainer(shape, layer, expert, cut):
    """4 stages of 64 ranks. Each expert is on one rank of its stage; the rest is FSDP over the stage."""
    first = layer * 4 // LAYERS * 64
    if expert is None:
        return layout((("dp", 64),), range(first, first + 64), shape, ROWS)
    return layout((("ep", 1),), range(first + expert // 4, first + expert // 4 + 1), shape, WHOLE)


def fsdp_trainer(shape, layer, expert, cut):
    """Every tensor, each expert's too, is cut over all 256 ranks."""
    return layout((("dp", 256),), range(256), shape, ROWS)


def four_engines(shape, layer, expert, cut):
    """4 engines of 32 ranks, with 8 experts on each rank; the rest is tensor parallel in each node."""
    if expert is None:
        return layout((("dp", 16), ("tp", 8)), range(256, 384), shape, cut)
    return layout((("engine", 4),), range(256 + expert // 8, 384, 32), shape, WHOLE)


def one_engine(shape, layer, expert, cut):
    """One engine with 2 experts on each of its 128 ranks, and a copy of everything else."""
    if expert is None:
        return layout((("dp", 128),), range(256, 384), shape, WHOLE)
    return layout((("ep", 1),), range(256 + expert // 2, 257 + expert // 2), shape, WHOLE)


def deepseek(source, target):
    return {name: (source(*about), target(*about), "bfloat16") for name, *about in deepseek_tensors()}


def llama(source, target):
    """The example's tensors and layouts, on other meshes."""
    record = tomllib.loads((EXAMPLES / "llama3_70b.toml").read_text())
    return describe_model(
        **record | {"source": record["source"] | source, "target": record["target"] | target}
    )


def deepseek_from_megatron():
    record = tomllib.loads((EXAMPLES / "deepseek_v3.toml").read_text())
    record["recipe"] = recipe(**record["recipe"], source="megatron")
    return describe_model(**record | {"source": {"mesh": "pp=4, ep=32, tp=2"}})


ONE_RANK = {"mesh": "dp=1", "layouts": {"*": "_"}}
CASES = {
    "llama": partial(read_model, EXAMPLES / "llama3_70b.toml"),
    "llama-4096-to-1024": partial(llama, {"mesh": "dp=4096"}, {"mesh": "engine=128, tp=8 ranks(4096..5119)"}),
    "llama-gather": partial(llama, {}, ONE_RANK),
    "llama-scatter": partial(llama, ONE_RANK, {"mesh": "dp=64", "layouts": {"*": "dp"}}),
    "deepseek-fsdp-vllm-fp8": partial(read_model, EXAMPLES / "deepseek_v3.toml"),
    "deepseek-megatron-vllm-fp8": deepseek_from_megatron,
    "deepseek-pipeline-4-engines": partial(deepseek, pipeline_trainer, four_engines),
    "deepseek-pipeline-1-engine": partial(deepseek, pipeline_trainer, one_engine),
    "deepseek-fsdp-4-engines": partial(deepseek, fsdp_trainer, four_engines),
    "deepseek-fsdp-1-engine": partial(deepseek, fsdp_trainer, one_engine),
}


def measure(case):
    wall, cpu = time.perf_counter(), time.process_time()
    tensors = CASES[case]()
    plan = plan_model(tensors, cluster="reference", staging_limit="1GiB")
    plan.verify()
    ratio = plan.cost.seconds / plan.floor
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with tempfile.TemporaryDirectory() as folder:
        plan.save(path := Path(folder, "plan.json"))
        assert ModelPlan.load(path) == plan
        saved = path.stat().st_size
    measured = [
        f"{len(plan.tensors):,}",
        f"{wall:.2f} s",
        f"{cpu:.2f} s",
        bytes_text(peak),
        bytes_text(saved),
    ]
    modelled = [bytes_text(plan.cost.staging_bytes), seconds_text(plan.cost.seconds), f"{ratio:.3f}"]
    return [case, *measured, plan.rounds, *modelled]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(measure, parser.parse_args().cases or CASES, chunksize=1)
    head = ["case", "tensors", "wall", "CPU", "memory", "file", "rounds", "staging", "modelled", "over floor"]
    print(table([head, *rows], right=range(1, len(head))))
