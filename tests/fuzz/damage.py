"""Damages one file of a sample at random, and converts it. Run it to fuzz the readers:

    python -m tests.fuzz.damage SECONDS [SEED]

Anything but a result or a RedistError is a fault, and so is a wrong tensor from a format with checksums.
Archives are also packed again after the damage, so that it gets past their checksums to the pickles.
"""

import itertools
import os
import pickletools
import random
import shutil
import sys
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path

from redist import RedistError
from redist.checkpoint import compare, convert

SAMPLES = Path(__file__).parents[1] / "checkpoint/samples"
CASES = {
    **dict.fromkeys(["dcp_hsdp", "dcp_no_collectives", "dcp_hf_five_ranks", "hf_sharded"]),
    **dict.fromkeys(["per_rank_hsdp_adam", "per_rank_dp3_tp2"]),
    **dict.fromkeys(["deepspeed_zero1", "deepspeed_zero2_irregular", "deepspeed_zero3_irregular"]),
    "mindspore_three_stages/source_ckpt": SAMPLES / "mindspore_three_stages/source_strategy.ckpt",
    "mindspore_three_stages/source_safetensors": SAMPLES / "mindspore_three_stages/source_strategy.json",
}
NUMBERS = [
    b"\0",
    b"\1",
    b"\x7f",
    b"\xff",
    b"\xff" * 4,
    b"\xff" * 8,
    b"0",
    b"-1",
    b"9" * 12,
    b"1.5",
    b"[]",
    b"null",
]
STEPS = [
    b"N",
    b")",
    b"}",
    b"]",
    b"\x88",
    b"K\0",
    b"K\x03",
    b"J\xff\xff\xff\xff",
    b"J\xff\xff\xff\x7f",
    b"X\0\0\0\0",
]
STEPS += [b"\x8a\x08" + b"\x7f" * 8, b"G" + b"\x7f" * 8, b"C\1x", b"X\3\0\0\0\xed\xa0\x80", b"cos\nsystem\n"]


def damaged_bytes(data, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(len(data), rng.choice([400, 2000, 10**9])) + 1)
        new = rng.choice([rng.randbytes(1), rng.choice(NUMBERS), data[rng.randrange(len(data) + 1) :][:9]])
        data = data[:at] + new + data[at + (len(new) if rng.random() < 0.8 else rng.randrange(12)) :]
    return data


def damaged_pickle(data, rng):
    """One value stands in another's place, so the pickle is still well formed."""
    steps = list(pickletools.genops(data))
    values = [
        (start, stop)
        for (step, _, start), (_, _, stop) in itertools.pairwise(steps)
        if not step.stack_before and len(step.stack_after) == 1 and step.name != "MARK"
    ]
    (start, stop), other = rng.choice(values), rng.choice(values)
    return data[:start] + rng.choice([rng.choice(STEPS), data[slice(*other)]]) + data[stop:]


def damage(path, rng):
    """Says whether the damage is one that the file's checksums were left to see."""
    data = path.read_bytes()
    if path.name.endswith(".metadata") and rng.random() < 0.7:
        path.write_bytes(damaged_pickle(data[:2] + data[11:], rng))  # without its frame's length
    elif path.suffix == ".pt" and rng.random() < 0.7:
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, member in members.items():
                change = rng.choice([damaged_pickle, damaged_pickle, damaged_bytes])
                archive.writestr(name, change(member, rng) if name.endswith("data.pkl") else member)
    else:
        path.write_bytes(damaged_bytes(data, rng))
        return path.suffix in (".pt", ".distcp")
    return False


def trial(sample, seed, folder):
    rng, strategy = random.Random(seed), CASES[sample]
    source, output = folder / sample, folder / "output"
    if not source.exists():
        shutil.copytree(
            SAMPLES / sample, source, ignore=shutil.ignore_patterns("expected.json", "*config.json")
        )
    path = rng.choice(sorted(path for path in source.rglob("*") if path.is_file()))
    original = path.read_bytes()
    checksummed = damage(path, rng)
    try:
        convert(
            source,
            output,
            to=rng.choice(["hf", "dcp", "mindspore"]),
            source_strategy=strategy,
            memory_limit=1,
        )
    except RedistError:
        assert not list(folder.glob("output*"))
        return "refused"
    finally:
        path.write_bytes(original)
    assert not checksummed or compare(source, output)
    shutil.rmtree(output)
    return "converted"


if __name__ == "__main__":
    os.fsync = lambda descriptor: None
    outcomes, end = Counter(), time.monotonic() + float(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        for seed in itertools.count(int(sys.argv[2]) if sys.argv[2:] else 0):
            sample, start = list(CASES)[seed % len(CASES)], time.process_time()
            try:
                outcomes[trial(sample, seed, Path(name))] += 1
                assert time.process_time() - start < 3, "it was slow"
            except Exception as error:
                print(sample, seed, ascii(error)[:200], flush=True)
                outcomes["faults"] += 1
                for left in Path(name).glob("output*"):
                    shutil.rmtree(left)
            if time.monotonic() > end:
                sys.exit(print(dict(outcomes)) or outcomes["faults"] > 0)
