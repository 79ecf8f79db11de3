"""Checks that the frameworks' own loaders accept what redist writes. It needs what the tests do without.

    python benchmarks/checkpoints/real_readers.py transformers      # downloads GPT-2
    python benchmarks/checkpoints/real_readers.py mindspore         # with numpy 1.26, for bfloat16

`redist` must be on the PATH; it may belong to another Python.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

SAMPLES = Path(__file__).parents[2] / "tests/checkpoint/samples"
GPT2 = "openai-community/gpt2"


def convert(*args):
    subprocess.run(["redist", "convert", *map(str, args)], check=True)


def transformers(folder):
    sys.path.append(str(Path(__file__).with_name("recorders")))
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard
    from torch_common import launch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)  # the ranks are forked
    model, tokenizer = AutoModelForCausalLM.from_pretrained(GPT2), AutoTokenizer.from_pretrained(GPT2)
    text = "The checkpoint was saved on four ranks, and"
    logits = model(**tokenizer(text, return_tensors="pt")).logits
    model.config.save_pretrained(folder / "dcp")
    tokenizer.save_pretrained(folder / "dcp")

    def save():
        for module in (*model.transformer.h, model):
            fully_shard(module)
        dcp.save(model.state_dict(), checkpoint_id=folder / "dcp")

    launch(save, 4)
    convert(folder / "dcp", folder / "hf")
    loaded, problems = AutoModelForCausalLM.from_pretrained(folder / "hf", output_loading_info=True)
    assert not any(problems.values()), problems
    tokens = AutoTokenizer.from_pretrained(folder / "hf")(text, return_tensors="pt")
    assert torch.equal(loaded(**tokens).logits, logits)
    print("GPT-2 from four FSDP2 ranks gives the original logits, bit for bit.")


def mindspore(folder):
    import mindspore as ms
    import numpy as np

    def values(path, form):
        loaded = ms.load_checkpoint(str(path), format=form)
        return {name: (p.shape, p.float().asnumpy().tobytes()) for name, p in loaded.items()}

    for sample in sorted(SAMPLES.glob("mindspore_*")):
        for form, to in (("ckpt", "mindspore"), ("safetensors", "mindspore-safetensors")):
            output = folder / f"{sample.name}-{form}"
            ends = [(f"--{side}-strategy", sample / f"{side}_strategy.ckpt") for side in ("source", "target")]
            convert(sample / f"source_{form}", output, "--to", to, *ends[0], *ends[1])
            for theirs in sample.glob(f"target_{form}/*/*"):
                (ours,) = (output / theirs.parent.name).iterdir()
                assert values(ours, form) == values(theirs, form), ours

    large = np.arange(3 * 50_000_001, dtype=np.int32).reshape(3, -1)  # in two slices, cut within a row
    state = [{"name": "large", "data": ms.Tensor(large)}, {"name": "scalar", "data": ms.Tensor(2.5)}]
    for form, extras in (("ckpt", {"note": "text"}), ("safetensors", {})):
        source = folder / f"large.{form}"
        ms.save_checkpoint(state, str(source), format=form, crc_check=True, append_dict=extras)
        convert(source, folder / form, "--to", "mindspore")
        loaded = ms.load_checkpoint(str(folder / form / "rank_0/checkpoint_0.ckpt"))
        assert np.array_equal(loaded.pop("large").asnumpy(), large)
        assert loaded["scalar"].shape == () and float(loaded.pop("scalar")) == 2.5 and loaded == extras
    print("MindSpore loads both its formats, with the values that its own converter wrote.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {"transformers": transformers, "mindspore": mindspore}[sys.argv[1]](Path(name))
