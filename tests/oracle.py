"""What layouts mean, in plain numpy on their JSON records. Shares no code with redist."""

import functools
import itertools
import math

import ml_dtypes
import numpy as np

COMBINE = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


def ceil_split(items, parts):
    width = -(-len(items) // parts)
    return [items[part * width : (part + 1) * width] for part in range(parts)]


def split_by_rule(items, sizes, rule):
    if rule == "balanced":
        return np.array_split(items, math.prod(sizes))
    blocks = [items]
    for size in sizes if rule == "nested" else [math.prod(sizes)]:
        blocks = [part for block in blocks for part in ceil_split(block, size)]
    return blocks


def blocks_of(layout, dim, length):
    """The indices that each block of a dimension holds."""
    size_of = dict(zip(layout["axes"], layout["arrangement"]))
    sizes = [size_of[axis] for axis in layout["tensor_map"][dim]]
    count, key = math.prod(sizes), str(dim)
    points = list(layout["cuts"][key]) if key in layout.get("cuts", {}) else None
    blocks, begin = [[] for _ in range(count)], 0
    for segment in layout.get("segments", {}).get(key, [length]):
        size, heads = segment if isinstance(segment, list) else (segment, None)
        unit = size // heads if heads else layout.get("align", {}).get(key, 1)
        indices = np.arange(size)
        if heads and heads < count:
            parts = [head for head in np.split(indices, heads) for _ in range(count // heads)]
        elif points is not None:
            parts = np.split(indices, [points.pop(0) - begin for _ in range(count - 1)])
        else:
            units = split_by_rule(np.arange(-(-size // unit)), sizes, layout.get("uneven", "ceil"))
            parts = [indices[np.isin(indices // unit, held)] for held in units]
        for block, part in zip(blocks, parts):
            block.extend(part + begin)
        begin += size
    return [np.array(block, int) for block in blocks]


def holdings(layout, shape):
    """Each rank, with its term and the index of its shard in the whole tensor."""
    shape = layout.get("shape", shape)
    size_of = dict(zip(layout["axes"], layout["arrangement"]))
    blocks = [blocks_of(layout, dim, length) for dim, length in enumerate(shape)]
    ranks = layout.get("ranks") or itertools.count()
    for rank, coordinates in zip(ranks, np.ndindex(*layout["arrangement"])):
        at = dict(zip(layout["axes"], coordinates))

        def number(axes, at=at):
            return functools.reduce(lambda total, axis: total * size_of[axis] + at[axis], axes, 0)

        index = np.ix_(*(blocks[dim][number(axes)] for dim, axes in enumerate(layout["tensor_map"])))
        yield rank, number(layout.get("unreduced", [])), index


def reduced(terms, layout):
    reduce = layout.get("reduce", "sum")
    if terms[0].dtype.kind not in "biuc":
        terms = [term.astype(np.float64) for term in terms]
    total = functools.reduce(COMBINE[reduce], terms)
    return np.asarray(total / len(terms) if reduce == "mean" else total)


def make_shards(problem, seed=0):
    """A random tensor, negative numbers included, and the source's shards of it."""
    rng, source = np.random.default_rng(seed), problem["source"]
    shape = source.get("shape", problem["shape"])
    dtype = np.dtype(getattr(ml_dtypes, problem["dtype"], problem["dtype"]))
    held = list(holdings(source, shape))
    count = 1 + max(term for _, term, _ in held)
    if dtype.kind == "b":
        chance = 0.5 ** (1 / count)
        terms = [
            rng.random(shape) < (chance if source.get("reduce") in ("and", "min") else 1 - chance)
            for _ in range(count)
        ]
    elif source.get("reduce") == "prod":
        terms = [rng.choice([-1, 1, 2], shape, p=[0.45, 0.45, 0.1]) for _ in range(count)]
    else:
        spread = 1000 if dtype.itemsize > 2 else 4
        terms = [rng.integers(-spread, spread, shape) for _ in range(count)]
    terms = [np.asarray(term).astype(dtype) for term in terms]
    return reduced(terms, source), {rank: np.asarray(terms[term][index]) for rank, term, index in held}


def check_shards(problem, whole, shards):
    """Assert that shards are the target's of `whole`: copies bit-identical, and the terms adding up."""
    target = problem["target"]
    whole = whole.reshape(target.get("shape", problem["shape"]))
    held = list(holdings(target, whole.shape))
    assert sorted(shards) == sorted(rank for rank, _, _ in held)
    terms = [np.zeros(whole.shape, shards[held[0][0]].dtype) for _ in range(1 + max(t for _, t, _ in held))]
    for rank, term, index in held:
        assert shards[rank].shape == np.shape(whole[index]), f"rank {rank}"
        assert shards[rank].dtype.name == problem["dtype"]
        terms[term][index] = shards[rank]
    for rank, term, index in held:
        assert terms[term][index].tobytes() == shards[rank].tobytes(), f"rank {rank} differs from its copy"
    if "mean" in (problem["source"].get("reduce"), target.get("reduce")):
        tolerance = 1e-2 if terms[0].itemsize > 2 else 0.5
        np.testing.assert_allclose(reduced(terms, target), whole, atol=tolerance)
    else:
        np.testing.assert_array_equal(reduced(terms, target), whole)
