"""The cheapest portable plan, by Dijkstra over every layout and the yardstick's prices.

A layout is a tensor map over the mesh's prime factors, with the factors that are still unreduced.
"""

import heapq
import itertools
import math

import numpy as np
from sympy import factorint

from benchmarks.yardstick import seconds


def factored(problem):
    """The prime sizes, and both ends as (tensor map, unreduced) over their numbers."""
    sizes, parts = [], {}
    for axis, size in zip(problem["source"]["axes"], problem["source"]["arrangement"]):
        primes = factorint(size, multiple=True)
        parts[axis] = range(len(sizes), len(sizes) + len(primes))
        sizes += primes

    def layout(record):
        tensor_map = tuple(tuple(p for axis in axes for p in parts[axis]) for axes in record["tensor_map"])
        return tensor_map, frozenset(p for axis in record.get("unreduced", []) for p in parts[axis])

    return sizes, layout(problem["source"]), layout(problem["target"])


def cheapest_seconds(problem, itemsize, tile_limit=math.inf):
    sizes, source, target = factored(problem)
    shape, axes = problem["shape"], range(len(sizes))
    ranks = np.arange(math.prod(sizes)).reshape(sizes)

    def counts(tensor_map):
        return [math.prod(sizes[axis] for axis in held) for held in tensor_map]

    def tile(tensor_map):
        return math.prod(shape) // math.prod(counts(tensor_map))

    maps = {
        tuple(tuple(a for a in order if dims[a] == dim) for dim in range(len(shape)))
        for dims in itertools.product(range(-1, len(shape)), repeat=len(sizes))
        for order in itertools.permutations(axes)
    }
    maps = [m for m in maps if all(n % c == 0 for n, c in zip(shape, counts(m))) and tile(m) <= tile_limit]

    def collective(kind, over, before, after):
        order = [a for a in axes if a not in over] + sorted(over)
        groups = ranks.transpose(order).reshape(-1, math.prod(sizes[a] for a in over)).tolist()
        step = {"kind": kind, "groups": groups, "in_elements": tile(before), "out_elements": tile(after)}
        return seconds(step, itemsize)

    def moves(before, pending):
        for count in range(1, len(pending) + 1):
            for over in itertools.combinations(pending, count):
                yield collective("all_reduce", over, before, before), (before, pending - set(over))
        for after in maps:
            common = [
                len(list(itertools.takewhile(lambda p: p[0] == p[1], zip(b, a))))
                for b, a in zip(before, after)
            ]
            gone, new = ({a for held, n in zip(m, common) for a in held[n:]} for m in (before, after))
            both = any(len(b) > n < len(a) for b, a, n in zip(before, after, common))
            if new & pending:
                if new <= pending and not gone:
                    yield collective("reduce_scatter", new, before, after), (after, pending - new)
            elif not gone:
                yield 0, (after, pending)
            elif not new:
                yield collective("all_gather", gone, before, after), (after, pending)
            elif gone == new and not both:
                yield collective("all_to_all", gone, before, after), (after, pending)
            elif counts(before) == counts(after):
                step = {"kind": "collective_permute", "groups": [[0, 1]], "in_elements": tile(after)}
                yield seconds(step, itemsize), (after, pending)

    queue, done, order = [(0, 0, source)], set(), itertools.count(1)
    while queue:
        spent, _, layout = heapq.heappop(queue)
        if layout == target:
            return spent
        if layout not in done:
            done.add(layout)
            for price, after in moves(*layout):
                heapq.heappush(queue, (spent + price, next(order), after))
    return math.inf
