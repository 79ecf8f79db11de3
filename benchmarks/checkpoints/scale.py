"""Time and peak memory of whole processes on checkpoints that are large in one way each.

    python benchmarks/checkpoints/scale.py FOLDER [CASE ...]

PyTorch and safetensors write the inputs, in FOLDER. `ten-times` needs 19 GiB of disk.
"""

import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

from convert import measured

TENSORS, FILES = 45_000, 256
LIMIT = ["--memory-limit", "64MiB"]
LAYER = {
    "q": (2048, 2048),
    "kv": (512, 2048),
    "o": (2048, 2048),
    "gate_up": (11264, 2048),
    "down": (2048, 5632),
}
CASES = {
    "many-safetensors": [["inspect"], ["convert", "--dry-run"], ["convert"]],
    "many-dcp": [["inspect"], ["convert", "--dry-run"], ["convert"]],
    "one-tensor": [["convert", *LIMIT], ["convert", "--to", "dcp", "--dtype", "bfloat16", *LIMIT]],
    "transposed": [["convert", *LIMIT]],
    "ten-times": [["convert", *LIMIT]],
}


def write(case, folder):
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file

    def save(state, files=1):
        writer = dcp.FileSystemWriter(folder, sync_files=False, thread_count=files)
        with warnings.catch_warnings(action="ignore"):
            dcp.save(state, storage_writer=writer, no_dist=True)

    names = [f"model.layers.{n // 768}.mlp.experts.{n // 3 % 256}.w{n % 3}.weight" for n in range(TENSORS)]
    if case == "many-safetensors":
        places = {
            name: f"model-{1 + n * FILES // TENSORS:05}-of-{FILES:05}.safetensors"
            for n, name in enumerate(names)
        }
        for file in set(places.values()):
            save_file({name: torch.rand(16, 8) for name in names if places[name] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    elif case == "many-dcp":
        save({name: torch.rand(16, 8) for name in names}, FILES)
    elif case == "ten-times":
        layer = {name: torch.rand(shape).bfloat16() for name, shape in LAYER.items()}
        save({f"layers.{n}.{name}": tensor for n in range(110) for name, tensor in layer.items()}, 4)
    else:
        tensor = torch.rand(50_257, 5120)
        save({"embedding": tensor.T if case == "transposed" else tensor})


def main(folder, *cases):
    source, output = Path(folder, "source"), Path(folder, "output")
    for case in cases or CASES:
        source.mkdir(parents=True)
        subprocess.run([sys.executable, __file__, "--write", case, source], check=True)
        mebibytes = sum(file.stat().st_size for file in source.iterdir()) / 2**20
        for verb, *flags in CASES[case]:
            paths = [source] if verb == "inspect" else [source, output]
            seconds, memory = measured([sys.executable, "-m", "redist", verb, *paths, *flags])
            print(
                f"{case} ({mebibytes:.0f} MiB): {verb} {' '.join(flags)}: {seconds:.1f} s, {memory:.0f} MiB"
            )
            shutil.rmtree(output, ignore_errors=True)
        shutil.rmtree(source)


if __name__ == "__main__":
    write(sys.argv[2], Path(sys.argv[3])) if sys.argv[1] == "--write" else main(*sys.argv[1:])
