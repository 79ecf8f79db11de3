"""Record the plans XLA makes for the corpus (needs jax; fake CPU devices, nothing allocated).

    python benchmarks/recorders/record_xla.py

writes $DATA/peers/xla.jsonl, with JAX's default partitioner. Collectives are read
from the HLO as the SPMD partitioner leaves it, because the CPU backend later upcasts bf16
and splits all-to-alls into tuples. An all-reduce and the dynamic-slice after it count as one
reduce-scatter where the GPU pipeline fuses them (see `scatters`). `plan_seconds` is the CPU
time of lower + compile (code generation included), caches cleared, dumping off.

Checked once against a deviceless H100 compile (jax-cuda12-pjrt 0.10.2): the same collectives,
groups and sizes on every problem. That compile was quicker: median 0.05 s, worst 0.22 s.
"""

import contextlib
import json
import math
import os
import re
import tempfile
import time
from collections import namedtuple
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "1"  # keep the rematerialization warning

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

DATA = Path(
    os.environ.get("DATA", Path(__file__).resolve().parent.parent / "data")
)  # holds corpus/ and peers/
# Even splits, sums and ranks 0..N-1 only: hard_cases has fields this script does not read.
SUITES = ("cross_mesh", "models", "same_mesh", "unreduced")
COLLECTIVES = ("all-gather", "all-to-all", "reduce-scatter", "all-reduce", "collective-permute")
INSTRUCTION = re.compile(r"%(\S+) = (\w+)\[([\d,]*)\]\S* ([\w-]+)\((.*?)\)(.*)")
Op = namedtuple("Op", "dtype shape code operands literal attributes")


def load():
    files = [f for f in sorted((DATA / "corpus").glob("*.jsonl")) if f.stem in SUITES]
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def lower(problem, devices):
    explicit = bool(problem["source"].get("unreduced"))  # JAX has unreduced on Explicit axes only

    def sharding(layout):
        shape = layout["arrangement"]
        types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(shape)
        mesh = Mesh(np.reshape(devices[: math.prod(shape)], shape), layout["axes"], types)
        dims = (tuple(axes) or None for axes in layout["tensor_map"])
        return NamedSharding(mesh, PartitionSpec(*dims, unreduced=set(layout.get("unreduced", ()))))

    source, target = sharding(problem["source"]), sharding(problem["target"])
    move = jax.jit(lambda x: jax.reshard(x, target) if explicit else x, out_shardings=target)
    return move.lower(jax.ShapeDtypeStruct(problem["shape"], problem["dtype"], sharding=source))


@contextlib.contextmanager
def stderr_to(path):
    saved = os.dup(2)
    try:
        with open(path, "w") as file:
            os.dup2(file.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def ints(text):
    return [int(n) for n in re.findall(r"-?\d+", text or "")]


def parse(hlo):
    """The entry computation's instructions by name, in order, without the copies."""
    ops, aliases = {}, {}
    for line in hlo[hlo.index("\nENTRY ") :].split("\n}")[0].splitlines()[2:]:
        name, dtype, shape, code, inner, attributes = INSTRUCTION.search(line).groups()
        operands = [aliases.get(n, n) for n in re.findall(r"%([\w.-]+)", inner)]
        assert code not in ("call", "while", "conditional", "custom-call"), line
        if code == "copy":
            aliases[name] = operands[0]
        else:
            ops[name] = Op(dtype, ints(shape), code, operands, inner, attributes)
    return ops


def iota(text):
    """The ranks that `[2,4]` or `[2,4]T(1,0)` stands for."""
    shape, _, order = map(ints, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).ravel()


def groups_of(op):
    """Replica groups (or permute pairs) from any of XLA's three notations."""
    text = op.attributes
    if m := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", text):
        return [ints(group) for group in m[1].split("},")]
    if m := re.search(r"replica_groups=(\[.*?\])<=(\[.*?\](?:T\(.*?\))?)", text):
        return iota(m[2]).reshape(ints(m[1])).tolist()
    m = re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", text)
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", m[1])}
    ranks = np.arange(math.prod(sizes.values()))
    ids = ranks if m[2] is None else iota(m[2]) if "[" in m[2] else np.array(ints(m[2]))
    first, offsets = np.ones(len(ranks), bool), np.zeros(1, int)
    for name, major, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", m[3]):
        size = int(size or sizes[name])  # 'x':(major)size is a part of axis x
        stride = math.prod(list(sizes.values())[list(sizes).index(name) :]) // int(major or 1) // size
        first &= ranks // stride % size == 0
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return ids[np.add.outer(ranks[first], offsets)].tolist()


def offset(ops, name, rank):
    """The value that a slice offset takes on `rank`."""
    op = ops[name]
    args = [offset(ops, operand, rank) for operand in op.operands]
    return {
        "constant": lambda: np.array(ints(op.literal)).reshape(op.shape),
        "partition-id": lambda: rank,
        "dynamic-slice": lambda: args[0][args[1]],
        "reshape": lambda: args[0],
        "subtract": lambda: args[0] - args[1],
    }[op.code]()


def scatters(ops, reduce, user):
    """The rule of the GPU's ReduceScatterCreator: one sliced dim, member j keeps piece j."""
    dims = [d for d, (a, b) in enumerate(zip(reduce.shape, user.shape)) if a != b]
    if user.code != "dynamic-slice" or len(dims) != 1:
        return False
    piece, start = user.shape[dims[0]], user.operands[1 + dims[0]]
    return all(
        piece * len(group) == reduce.shape[dims[0]] and offset(ops, start, rank) == j * piece
        for group in groups_of(reduce)
        for j, rank in enumerate(group)
    )


def read_plan(hlo):
    ops = parse(hlo)
    dtype = next(op.dtype for op in ops.values() if op.code == "parameter")
    steps, notes = [], []
    for name, op in ops.items():
        if op.code not in COLLECTIVES:
            continue
        kind, out = op.code.replace("-", "_"), op
        users = [user for user in ops.values() if name in user.operands]
        if kind == "all_reduce" and len(users) == 1:
            if scatters(ops, op, users[0]):
                kind, out = "reduce_scatter", users[0]
                notes.append("all-reduce + slice counted as the GPU's reduce-scatter")
            elif users[0].code == "dynamic-slice":
                notes.append("all-reduce + slice that the GPU pass does not fuse")
        sizes = math.prod(ops[op.operands[0]].shape), math.prod(out.shape)
        steps.append(
            {"kind": kind, "groups": groups_of(op), "in_elements": sizes[0], "out_elements": sizes[1]}
        )
    peak = max(math.prod(op.shape) for op in ops.values() if op.dtype == dtype)
    return notes, {"peak_elements": peak, "steps": steps}


def partitioned_hlo(problem, folder):
    options = {"xla_dump_to": str(folder), "xla_dump_hlo_pass_re": "spmd-partitioning|call-inliner"}
    lower(problem, jax.devices()).compile(options | {"xla_dump_large_constants": True})
    return max(folder.glob("*.spmd-partitioner.after_*.txt")).read_text()


def record(problem):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "stderr")
        jax.clear_caches()
        start = time.process_time()
        try:
            with stderr_to(log):
                lower(problem, jax.devices()).compile()
                seconds = round(time.process_time() - start, 6)
                hlo = partitioned_hlo(problem, Path(folder))
        except Exception as error:
            status = "unsupported" if isinstance(error, NotImplementedError) else "error"
            empty = dict.fromkeys(("plan_seconds", "peak_elements", "steps"))
            return {"status": status, "note": repr(error)[:300]} | empty
        notes, plan = read_plan(hlo)
        if "involuntary full rematerialization" in log.read_text().lower():
            notes.insert(0, "involuntary full rematerialization")
    note = {"note": "; ".join(notes)} if notes else {}
    return {"status": "ok"} | note | {"plan_seconds": seconds} | plan


def main():
    problems = load()
    world_size = max(math.prod(p["source"]["arrangement"]) for p in problems)
    jax.config.update("jax_num_cpu_devices", world_size)
    record(problems[0])  # keep start-up out of the first timing
    path = DATA / "peers" / "xla.jsonl"
    path.parent.mkdir(exist_ok=True)
    with path.open("w", buffering=1) as out:
        for problem in problems:
            head = {"name": problem["name"], "peer": "xla", "version": f"jax {jax.__version__}"}
            print(json.dumps(head | record(problem), separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
