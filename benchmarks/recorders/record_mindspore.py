"""Record what MindSpore's redistribution planner does (made with mindspore 2.10.0).

    record_mindspore.py peers       plan the corpus      -> */peers/mindspore.jsonl
    record_mindspore.py reference   small raw op lists   -> */reference/mindspore_operator_lists.jsonl

`peers` tries every configuration and keeps, per problem, the correct plan that receives the
fewest elements per device (ties: lower peak, then fewer collectives).
"""

import json
import math
import os
import pickle
import random
import signal
import statistics
import sys
import time
from pathlib import Path

os.environ.setdefault("GLOG_v", "4")  # planner failures are recorded, not logged

import mindspore as ms
import numpy as np
from mindspore._c_expression import TensorTransform
from mindspore.parallel._tensor import _expand_layout

DATA = Path(
    os.environ.get("DATA", Path(__file__).resolve().parent.parent / "data")
)  # holds corpus/ and peers/
# name: (the call's bool flag, enable_alltoall). AlltoAll needs both; the flag also merges operators.
CONFIGS = {"alltoall": (True, True), "merged": (True, False), "plain": (False, False)}
MATRICES = [
    [2],
    [4],
    [8],
    [2, 2],
    [2, 4],
    [4, 2],
    [2, 2, 2],
    [6],
    [2, 3],
    [3, 2],
    [12],
    [3, 4],
    [2, 6],
    [2, 3, 2],
    [16],
    [4, 4],
    [2, 8],
    [2, 4, 2],
    [4, 2, 2],
    [2, 2, 2, 2],
    [4, 1, 2],
    [1, 4],
]


def isolated_plan(source, target, dev_list, config):
    """Plan in a forked child: the planner is a singleton that keeps state, and it can crash or hang."""
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            signal.alarm(10)
            with open(writer, "wb") as pipe:
                pickle.dump(plan(source, target, dev_list, config), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        reply = pipe.read()
    status = os.waitpid(child, 0)[1]
    if status:
        print(f"{config} ended by {signal.Signals(status & 127).name}: {source} -> {target}", file=sys.stderr)
        return dict.fromkeys(dev_list), None
    return pickle.loads(reply)


def plan(source, target, dev_list, config):
    """Each rank's operator list (None where MindSpore raises) and the median seconds of one call."""
    flag, alltoall = CONFIGS[config]
    ms.set_auto_parallel_context(enable_alltoall=alltoall)
    call = TensorTransform.get_instance().transform_tensor_sharding

    def timed(rank):  # nothing is cached, so every call plans from scratch
        start = time.perf_counter()
        try:
            operators = call(source, target, dev_list, flag, rank)
        except RuntimeError:
            operators = None
        return operators, time.perf_counter() - start

    lists = {rank: timed(rank)[0] for rank in dev_list}
    return lists, statistics.median(timed(dev_list[0])[1] for _ in range(9))


def local_shape(layout):
    matrix, tensor_map, shape = layout
    return [size if axis < 0 else size // matrix[-1 - axis] for size, axis in zip(shape, tensor_map)]


def shapes_along(shape, operators):
    """The local shape before the first operator and after each one."""
    shapes = [shape]
    for name, args in operators:
        shape = list(shape)
        if name == "Reshape":
            shape = args
        elif name == "StridedSlice":
            shape = [end - begin for begin, end in zip(args, args[len(shape) : 2 * len(shape)])]
        elif name == "AllConcat":
            shape[args[-1]] *= len(args) - 1
        else:  # AlltoAll
            shape[args[1]] //= args[0]
            shape[args[2]] *= args[0]
        shapes.append(shape)
    return shapes


def group_of(name, args):
    return args[:-1] if name == "AllConcat" else args[3:]


def global_index(layout, device, flat):
    """Row-major position in the whole tensor of element `flat` of the shard at dev_list[device]."""
    matrix, tensor_map, shape = layout
    local, place = local_shape(layout), np.unravel_index(device, matrix)
    index = [
        i if axis < 0 else i + place[-1 - axis] * size
        for i, axis, size in zip(np.unravel_index(flat, local), tensor_map, local)
    ]
    return np.ravel_multi_index(index, shape)


def is_correct(source, target, dev_list, lists, samples=1024):
    """Trace output elements of every rank back to their origin (all of them if the shard is small)."""
    if None in lists.values():
        return False
    shapes = shapes_along(local_shape(source), lists[dev_list[0]])
    if shapes[-1] != local_shape(target):
        return False
    size = math.prod(shapes[-1])
    picks = np.arange(size) if size <= samples else np.random.default_rng(0).integers(size, size=samples)
    device, flat = np.repeat(np.arange(len(dev_list)), len(picks)), np.tile(picks, len(dev_list))
    wanted, position = global_index(target, device, flat), {rank: i for i, rank in enumerate(dev_list)}
    try:
        for step, (name, args) in reversed(list(enumerate(lists[dev_list[0]]))):
            before, after = shapes[step], shapes[step + 1]
            if name == "Reshape":
                if math.prod(before) != math.prod(after):
                    return False
                continue
            index, rows = np.array(np.unravel_index(flat, after)), [lists[r][step][1] for r in dev_list]
            if name == "StridedSlice":
                index += np.array(rows)[device, : len(before)].T
            else:
                groups = np.array([[position[r] for r in group_of(name, row)] for row in rows])
                dim = args[-1] if name == "AllConcat" else args[2]
                member, index[dim] = np.divmod(index[dim], before[dim])
                if name == "AlltoAll":
                    index[args[1]] += (groups[device] == device[:, None]).argmax(1) * after[args[1]]
                device = groups[device, member]
            flat = np.ravel_multi_index(index, before)
    except (KeyError, ValueError):  # a rank outside dev_list, or an index outside the shard
        return False
    return bool((global_index(source, device, flat) == wanted).all())


def expand(layout, shape):
    axes = layout["axes"][::-1]
    nested = [[axes.index(a) for a in dim] or -1 for dim in layout["tensor_map"]]
    return _expand_layout(layout["arrangement"], nested, layout.get("shape", shape))


def ranks_of(layout):
    return layout.get("ranks", list(range(math.prod(layout["arrangement"]))))


def why_unsupported(problem):
    """MindSpore does not reject what it cannot express (it may crash), so ask before calling it."""
    for layout in problem["source"], problem["target"]:
        sizes, shape = dict(zip(layout["axes"], layout["arrangement"])), layout.get("shape", problem["shape"])
        if any(sizes[a] > 1 for a in layout.get("unreduced", ())):
            return "its layouts cannot express pending reductions"
        if not shape or any(
            n == 0 or n % math.prod(sizes[a] for a in dim) for n, dim in zip(shape, layout["tensor_map"])
        ):
            return "its layouts need even, non-empty shards"
    if ranks_of(problem["source"]) != ranks_of(problem["target"]):
        return "source and target must share one device list"
    return None


def summarise(source, lists):
    first = next(iter(lists.values()))
    sizes = [math.prod(shape) for shape in shapes_along(local_shape(source), first)]
    steps = [
        {
            "kind": "all_gather" if name == "AllConcat" else "all_to_all",
            "groups": sorted({tuple(group_of(*operators[i])) for operators in lists.values()}),
            "in_elements": sizes[i],
            "out_elements": sizes[i + 1],
        }
        for i, (name, _) in enumerate(first)
        if name in ("AllConcat", "AlltoAll")
    ]
    return {"peak_elements": max(sizes), "steps": steps}


def merit(record):
    received = sum(s["out_elements"] - s["out_elements"] // len(s["groups"][0]) for s in record["steps"])
    return received, record["peak_elements"], len(record["steps"])


def peer_record(problem):
    head = {"name": problem["name"], "peer": "mindspore", "version": ms.__version__}
    if reason := why_unsupported(problem):
        return {**head, "status": "unsupported", "note": reason}
    source, target = (expand(problem[side], problem["shape"]) for side in ("source", "target"))
    dev_list, good, bad = ranks_of(problem["source"]), {}, []
    for config in CONFIGS:
        lists, seconds = isolated_plan(source, target, dev_list, config)
        if is_correct(source, target, dev_list, lists):
            good[config] = {"plan_seconds": round(seconds, 7), **summarise(source, lists)}
        else:
            bad.append(f"{config} {'fails' if None in lists.values() else 'gives wrong shards'}")
    if not good:
        return {**head, "status": "error", "note": "; ".join(bad)}
    best = min(good, key=lambda config: merit(good[config]))
    return {**head, "status": "ok", "note": "; ".join([f"config {best}", *bad]), **good[best]}


def random_layout(rng, matrix, shape):
    tensor_map = [-1] * len(shape)
    for axis in rng.sample(range(len(matrix)), len(matrix)):
        free = [d for d, size in enumerate(shape) if tensor_map[d] < 0 and size % matrix[-1 - axis] == 0]
        if free and rng.random() < 0.85:
            tensor_map[rng.choice(free)] = axis
    return matrix, tensor_map, shape


def random_problem(rng, kind):
    matrix = other = rng.choice(MATRICES)
    count = math.prod(matrix)
    if kind == "other_matrix" or (kind == "reshape" and rng.random() < 0.4):
        other = rng.choice([m for m in MATRICES if math.prod(m) == count and m != matrix] or [[*matrix, 1]])
    sizes = [1, 6, 6, 12, 12] if count % 3 == 0 else [1, 2, 4, 4, 8, 8, 16]
    shape = new_shape = [rng.choice(sizes) for _ in range(rng.choice([1, 2, 2, 3, 3, 4, 5]))]
    if kind == "reshape":
        new_shape = [math.prod(shape)]
        for _ in range(rng.randrange(3)):
            factor = rng.choice([f for f in range(1, 17) if new_shape[-1] % f == 0])
            new_shape[-1:] = [factor, new_shape[-1] // factor]
    dev_list = list(range(count))
    if kind == "offset_devices":
        dev_list = (
            [rank + count * 3 for rank in dev_list] if rng.random() < 0.5 else list(range(5, 5 + count))
        )
    elif kind == "scattered_devices":
        dev_list = rng.choice([list(range(0, 2 * count, 2)), rng.sample(range(2 * count), count)])
    return random_layout(rng, matrix, shape), random_layout(rng, other, new_shape), dev_list


def reference_records(seed, total, seen):
    rng = random.Random(seed)
    kinds = ["same_matrix"] * 10 + ["other_matrix"] * 6 + ["reshape"] * 6 + ["offset_devices"] * 2
    kinds.append("scattered_devices")
    for number in range(total):
        kind = kinds[number % len(kinds)]
        while True:
            source, target, dev_list = random_problem(rng, kind)
            key = repr((source, target))
            if (
                key not in seen
                and source != target
                and math.prod(source[2]) <= 1024
                and max(source[1] + target[1]) >= 0
                and (kind == "reshape") == (source[2] != target[2])
            ):
                break
        seen.add(key)
        fields = ("dev_matrix", "tensor_map", "shape")
        record = {
            "name": f"{kind}-{number + 1:03}",
            "from": dict(zip(fields, source)),
            "to": dict(zip(fields, target)),
            "dev_list": dev_list,
        }
        ranks = sorted({dev_list[0], rng.choice(dev_list), dev_list[-1]})
        for config in ("plain", "alltoall"):
            lists, _ = isolated_plan(source, target, dev_list, config)
            record[config] = {
                "correct": is_correct(source, target, dev_list, lists),
                "operators": {rank: lists[rank] for rank in ranks},
            }
        yield record


def write(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))


def main(mode, seed=1, total=150):
    if mode == "peers":
        files = sorted((DATA / "corpus").glob("*.jsonl"))
        problems = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        write(DATA / "peers" / "mindspore.jsonl", map(peer_record, problems))
    else:
        write(DATA / "reference" / "mindspore_operator_lists.jsonl", reference_records(seed, total, set()))


if __name__ == "__main__":
    if sys.argv[1:2] not in (["peers"], ["reference"]):
        sys.exit(__doc__)
    main(sys.argv[1], *map(int, sys.argv[2:]))
