"""How DTensor cuts one dimension, and what a Layout calls that.

Mesh dimensions cut in turn, left to right. Each divides what is left into `factor` chunks and takes
its own part of every chunk; a plain Shard has a factor of 1.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Runs = list[tuple[int, int]]


class Stride(NamedTuple):
    axis: str
    size: int
    factor: int


def axis_order(strides: Sequence[Stride]) -> list[Stride] | None:
    """The axes, major first, if the factors do no more than reorder them, as FSDP2's do."""
    order: list[Stride] = []
    for stride in reversed(strides):
        majors = [math.prod(major.size for major in order[:count]) for count in range(len(order) + 1)]
        if stride.factor not in majors:
            return None
        order.insert(majors.index(stride.factor), stride)
    return order


def held_runs(length: int, strides: Sequence[Stride]) -> list[Runs]:
    """The intervals that each block holds; blocks count through the axes, the first being major."""
    # With uneven sizes, cutting in the reordered axes' turn differs a little, and is what FSDP2 does.
    in_turn = [stride._replace(factor=1) for stride in axis_order(strides) or ()] or strides
    blocks = [[(0, length)]]
    for _, size, factor in in_turn:
        blocks = [part for runs in blocks for part in _parts(runs, size, factor)]
    sizes = {axis: size for axis, size, _ in in_turn}
    return [joined(blocks[block]) for block in renumbered(sizes, [stride.axis for stride in strides])]


def renumbered(sizes: Mapping[str, int], axes: Sequence[str]) -> list[int]:
    """The numbers of blocks that count through `sizes`, listed by counting through `axes`."""
    numbers = np.arange(math.prod(sizes.values())).reshape([*sizes.values()])
    return numbers.transpose([list(sizes).index(axis) for axis in axes]).ravel().tolist()


def _parts(runs: Runs, size: int, factor: int) -> Iterator[Runs]:
    chunks = [_chunks(chunk, size) for chunk in _chunks(runs, factor)]
    for part in range(size):
        yield [run for chunk in chunks for run in chunk[part]]


def _chunks(runs: Runs, count: int) -> list[Runs]:
    """`torch.chunk` of the runs laid end to end, with empty chunks at the end to make up `count`."""
    width = -(-sum(stop - start for start, stop in runs) // count)
    chunks: list[Runs] = [[] for _ in range(count)]
    placed = 0
    for start, stop in runs:
        while start < stop:
            taken = min(stop - start, width - placed % width)
            chunks[placed // width].append((start, start + taken))
            start, placed = start + taken, placed + taken
    return chunks


def segments_and_cuts(blocks: Sequence[Runs]) -> tuple[list[int], list[int]]:
    """A Layout's `segments` and `cuts` for such blocks: a segment ends where the block number falls."""
    widths: list[list[int]] = []
    previous = len(blocks)
    for start, stop, block in sorted((*run, block) for block, runs in enumerate(blocks) for run in runs):
        if block < previous:
            widths.append([0] * len(blocks))
        widths[-1][block] += stop - start
        previous = block
    edges = itertools.accumulate(itertools.chain(*widths))
    return list(map(sum, widths)), [edge for count, edge in enumerate(edges, 1) if count % len(blocks)]


def guessed_factors(blocks: Sequence[Runs], sizes: Sequence[int]) -> list[int]:
    """The factors that would give these blocks, if any do: how often each axis returns to its first part."""
    factors = []
    for size in sizes:
        part = len(blocks) // size
        in_first = sorted((run, block < part) for block, runs in enumerate(blocks) for run in runs)
        factors.append(max(1, sum(first for first, _ in itertools.groupby(flag for _, flag in in_first))))
        blocks = blocks[:part]
    return factors


def joined(runs: Runs) -> Runs:
    """The same indices, with runs that touch made one."""
    starts, stops = {start for start, _ in runs}, {stop for _, stop in runs}
    return list(zip(sorted(starts - stops), sorted(stops - starts)))
