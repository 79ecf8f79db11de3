"""MindSpore's layouts and raw lists read with numpy alone, and random problems in that notation."""

import math

import numpy as np

DEVICE_COUNTS = [1, 2, 4, 4, 6, 8, 8, 8, 12, 12, 16, 16, 16, 18, 24, 32, 36, 64]


def axes_of(entry):
    return [axis for axis in (entry if isinstance(entry, list | tuple) else [entry]) if axis >= 0]


def shards(layout, dev_list):
    """Each rank's shard of a tensor whose elements are 0, 1, 2, ..."""
    matrix, tensor_map, shape = layout
    whole, result = np.arange(math.prod(shape)).reshape(shape), {}
    for rank, place in zip(dev_list, np.ndindex(*matrix), strict=True):
        result[rank] = whole
        for dim, entry in enumerate(tensor_map):
            for axis in axes_of(entry):
                result[rank] = np.split(result[rank], matrix[-1 - axis], dim)[place[-1 - axis]]
    return result


def applied(lists, held):
    """The shards after all ranks have run their lists in step."""
    for step in zip(*lists.values(), strict=True):
        operators = dict(zip(lists, step))
        held = {rank: _apply(rank, operators, held) for rank in lists}
    return held


def _apply(rank, operators, held):
    name, ints = operators[rank]
    if name == "Reshape":
        return held[rank].reshape(ints)
    if name == "StridedSlice":
        return held[rank][tuple(map(slice, *np.reshape(ints, (3, -1))))]
    group = ints[:-1] if name == "AllConcat" else ints[3:]
    if rank not in group or any(operators[member] != operators[rank] for member in group):
        raise ValueError(f"the group {group} of rank {rank} would hang")
    if name == "AllConcat":
        return np.concatenate([held[member] for member in group], ints[-1])
    count, split, concat = ints[:3]
    return np.concatenate([np.split(held[m], count, split)[group.index(rank)] for m in group], concat)


def same_shards(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[r], second[r]) for r in first)


def gives_target(source, target, dev_list, lists):
    return same_shards(applied(lists, shards(source, dev_list)), shards(target, dev_list))


def random_factors(rng, number, count):
    factors = []
    for _ in range(count - 1):
        divisors = [d for d in range(2, min(number, 33)) if number % d == 0]
        factors.append(rng.choice(divisors) if divisors and rng.random() < 0.85 else 1)
        number //= factors[-1]
    return rng.sample([*factors, number], count)


def random_layout(rng, matrix, shape, nested):
    tensor_map, left = [[] for _ in shape], list(shape)
    for axis in rng.sample(range(len(matrix)), len(matrix)):
        size = matrix[-1 - axis]
        free = [dim for dim, axes in enumerate(tensor_map) if left[dim] % size == 0 and (nested or not axes)]
        if free and rng.random() < 0.85:
            dim = rng.choice(free)
            tensor_map[dim].append(axis)
            left[dim] //= size
    return matrix, [axes if len(axes) > 1 else (axes or [-1])[0] for axes in tensor_map], shape


def random_problem(rng, *, nested=False, scattered=False):
    """A source, a target and a device list. Half change the matrix, and a third change the shape."""
    count = rng.choice(DEVICE_COUNTS)
    matrix = random_factors(rng, count, rng.randint(1, 4))
    other = matrix if rng.random() < 0.5 else random_factors(rng, count, rng.randint(1, 4))
    dims = rng.choice([1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8, 13])
    sizes = [1, 2, 3, 4, 6, 6, 12, 12, 18, 24] if count % 3 == 0 else [1, 2, 4, 4, 8, 8, 12, 16, 32, 64]
    shape = [rng.choice(sizes) for _ in range(dims)]
    while math.prod(shape) > 2**14:
        shape[shape.index(max(shape))] = 2
    new_shape = shape if rng.random() < 0.67 else random_factors(rng, math.prod(shape), rng.randint(1, 4))
    first = rng.choice([0, 0, 0, 5, count * 3])
    dev_list = rng.sample(range(2 * count), count) if scattered else list(range(first, first + count))
    return random_layout(rng, matrix, shape, nested), random_layout(rng, other, new_shape, nested), dev_list
