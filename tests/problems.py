"""Problem records for tests: the corpus, and seeded random ones."""

import json
import math
import random
from pathlib import Path

from redist.plans.problems import problem_from_dict

ROOT = Path(__file__).parent.parent
CORPUS = ROOT / "benchmarks" / "data" / "corpus"
ARRANGEMENTS = [
    *(
        [1],
        [2],
        [3],
        [4],
        [5],
        [6],
        [8],
        [12],
        [2, 2],
        [2, 3],
        [3, 2],
        [4, 2],
        [2, 4],
        [1, 4],
        [3, 4],
        [4, 4],
    ),
    *([6, 2], [2, 6], [2, 2, 2], [2, 1, 3], [2, 3, 2], [2, 2, 4], [3, 3], [4, 6], [6, 4]),
]
REDUCTIONS = {
    "float32": ["sum", "sum", "mean", "max", "min", "prod"],
    "int32": ["sum", "max", "min", "prod", "and", "or"],
    "bool": ["and", "or", "max"],
    "complex64": ["sum", "mean"],
    "bfloat16": ["sum", "max"],
    "float8_e4m3fn": ["max", "min"],
}


def corpus(*suites):
    return [
        json.loads(line) for suite in suites for line in (CORPUS / f"{suite}.jsonl").read_text().splitlines()
    ]


def ends(record):
    """The source and the target of a record, as layouts."""
    return problem_from_dict(record)[:2]


def random_layout(rng, arrangement, dimensions, pending=0.0):
    axes = list("abcdefgh"[: len(arrangement)])
    layout = {"arrangement": list(arrangement), "axes": axes, "tensor_map": [[] for _ in range(dimensions)]}
    for axis in rng.sample(axes, len(axes)):
        if rng.random() < pending:
            layout.setdefault("unreduced", []).append(axis)
        elif dimensions and rng.random() < 0.75:
            rng.choice(layout["tensor_map"]).append(axis)
    return layout


def block_counts(layout):
    size_of = dict(zip(layout["axes"], layout["arrangement"]))
    return [math.prod(size_of[axis] for axis in axes) for axes in layout["tensor_map"]]


def even_problem(seed, arrangements=ARRANGEMENTS, dimensions=3, scales=(1, 1, 2, 3, 4, 8)):
    """An evenly divided problem on one set of ranks, sometimes across meshes or with pending sums."""
    rng = random.Random(seed)
    first = rng.choice(arrangements)
    second = (
        first
        if rng.random() < 0.7
        else rng.choice([a for a in arrangements if math.prod(a) == math.prod(first)])
    )
    count = rng.randint(1, dimensions)
    source, target = (
        random_layout(rng, first, count, rng.choice([0, 0, 0.4])),
        random_layout(rng, second, count),
    )
    shape = [
        math.lcm(*counts) * rng.choice(scales) for counts in zip(block_counts(source), block_counts(target))
    ]
    return {"name": f"even-{seed}", "shape": shape, "dtype": "float32", "source": source, "target": target}


def any_problem(seed, arrangements=ARRANGEMENTS):
    """A small problem that may mix every feature of layouts."""
    rng = random.Random(seed)
    dtype = rng.choice(["float32", "float32", "int32", *REDUCTIONS])
    shape = [
        rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 12, 24])
        for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3]))
    ]
    if shape and rng.random() < 0.03:
        shape[rng.randrange(len(shape))] = 0
    first = rng.choice(arrangements)
    alike = [a for a in arrangements if math.prod(a) == math.prod(first)]
    second = rng.choice(rng.choice([[first], [first], alike, arrangements]))
    other_shape = _reshaped(rng, shape) if rng.random() < 0.25 else shape
    source = _any_layout(rng, first, shape, dtype)
    target = _any_layout(rng, second, other_shape, dtype) | {"shape": other_shape}
    if rng.random() < 0.3:
        for layout in rng.choice([[source], [target], [source, target]]):
            count = math.prod(layout["arrangement"])
            layout["ranks"] = rng.choice(
                [rng.sample(range(count + rng.choice([0, 0, 9])), count), list(range(4, 4 + count))]
            )
        if first == second and "ranks" in source and rng.random() < 0.5:
            target["ranks"] = source["ranks"]
    return {"name": f"any-{seed}", "shape": shape, "dtype": dtype, "source": source, "target": target}


def _reshaped(rng, shape):
    if 0 in shape:
        return rng.sample([0, 3, 2], 3)
    rest, sizes = math.prod(shape), []
    for _ in range(rng.randint(0, 2)):
        sizes.append(rng.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= sizes[-1]
    return [*sizes, rest]


def _any_layout(rng, arrangement, shape, dtype):
    layout = random_layout(rng, arrangement, len(shape), rng.choice([0, 0, 0.4]))
    layout["uneven"] = rng.choice(["ceil", "nested", "balanced"])
    if "unreduced" in layout:
        layout["reduce"] = rng.choice(REDUCTIONS[dtype])
    for dim, (length, count) in enumerate(zip(shape, block_counts(layout))):
        kind = rng.random()
        if kind < 0.04:
            layout.setdefault("cuts", {})[str(dim)] = sorted(rng.randint(0, length) for _ in range(count - 1))
        elif kind < 0.08:
            layout.setdefault("align", {})[str(dim)] = rng.randint(2, 4)
        elif kind < 0.16 and length > 1:
            last = rng.randint(1, length - 1)
            heads = rng.choice(
                [n for n in range(1, last + 1) if last % n == 0 and (n >= count or count % n == 0)]
            )
            layout.setdefault("segments", {})[str(dim)] = [length - last, rng.choice([last, [last, heads]])]
    return layout
