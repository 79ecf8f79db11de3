"""An uneven all-to-all among many ranks, in stages, so that no rank has thousands of peers.

    rows over 1,536 ranks  ->  192 x 8 blocks  ->  16 x 96 blocks  ->  columns over 1,536 ranks

Each stage joins some neighbouring row blocks, and cuts each column block as many times again. A stage that
crosses nodes can leave the blocks on any ranks, so it leaves them where the next can stay inside nodes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from redist.cost import PairTraffic
from redist.infer import tuning
from redist.layout import Layout, Mesh, block_count, blocks_of, term_count
from redist.layout.blocks import PLAIN, Cut
from redist.layout.layout import unchecked_layout
from redist.layout.tiles import Tiles
from redist.ops import Exchange, Step
from redist.ops.transfers import round_robin_senders
from redist.solve.problem import SearchProblem


class Stage(NamedTuple):
    size: int
    is_near: bool  # it stays inside nodes


Stages = tuple[Stage, ...]


def staged_plans(problem: SearchProblem) -> Iterator[list[Step]]:
    """None, unless one dimension is cut in the source, and another in the target."""
    source, target = ends = problem.source, problem.target
    cut = [[dim for dim, axes in enumerate(end.tensor_map) if block_count(end, axes) > 1] for end in ends]
    if list(map(len, cut)) != [1, 1] or cut[0] == cut[1] or max(map(term_count, ends)) > 1:
        return
    (down,), (across,) = cut
    rows, columns = blocks_of(source)[down], blocks_of(target)[across]
    if rows.count < tuning.STAGED_PEERS or max(rows.start.shape[1], columns.start.shape[1]) > 1:
        return
    steps, old, new = np.arange(rows.count + 1), Tiles(source), Tiles(target)
    spaced_rows, spaced_columns = (steps * blocks.length // rows.count for blocks in (rows, columns))
    row_edges, column_edges = (np.append(blocks.start, blocks.length) for blocks in (rows, columns))
    # An end's own points spare a stage its slivers, and evenly spaced ones give the smallest tiles.
    near_edges = column_edges[np.searchsorted(column_edges, spaced_columns)]
    is_square = (rows.count, old.copies) == (columns.count, new.copies)
    choices = [(row_edges, near_edges), (spaced_rows, near_edges), (spaced_rows, spaced_columns)]
    first_ranks, last_ranks = (
        tiles.ranks[tiles.holder[:, 0].T].ravel().tolist() for tiles in (old, new if is_square else old)
    )

    def waypoint(stages: Stages, done: int, row_points: np.ndarray, column_points: np.ndarray) -> Layout:
        names = [f"stage{number}" for number in range(1, len(stages) + 1)]
        sizes, innermost = (
            dict(zip(names, (size for size, _ in stages))),
            names[done - stages[done - 1].is_near],
        )
        if done == 1 and stages[0].is_near:
            order, ranks = names[::-1], first_ranks
        else:
            order, ranks = sorted(names, key=innermost.__eq__), last_ranks
        joined = math.prod(sizes[name] for name in names[:done])
        tensor_map, cuts = [tuple[str, ...]()] * len(source.shape), [PLAIN] * len(source.shape)
        tensor_map[down], cuts[down] = (
            tuple(names[done:][::-1]),
            Cut(tuple(row_points[joined:-1:joined].tolist())),
        )
        tensor_map[across] = tuple(names[:done])
        cuts[across] = Cut(tuple(column_points[: -1 : rows.count // joined][1:].tolist()))
        mesh = Mesh({"copies": old.copies} | {name: sizes[name] for name in order}, ranks)
        return unchecked_layout(mesh, source.shape, tuple(tensor_map), (), cuts=tuple(cuts))

    plans: dict[tuple[Layout, ...], None] = {}
    for ends_near in {False, is_square}:
        stages = _quickest_stages(problem, rows.count, ends_near)
        for points in (
            [(row_edges, column_edges), (spaced_rows, column_edges)] if stages[-1].is_near else choices
        ):
            plans[source, *(waypoint(stages, done, *points) for done in range(1, len(stages))), target] = None
    for layouts in (layouts for layouts in plans if len(layouts) > 2):
        yield [
            Exchange(a, b, round_robin_senders(a, b) * (old.copies > 1))
            for a, b in itertools.pairwise(layouts)
        ]


def _quickest_stages(problem: SearchProblem, count: int, may_end_near: bool) -> Stages:
    """The way to factor `count` blocks that is quickest by a closed form."""
    cluster, tile = problem.cluster, math.prod(problem.source.shape) * problem.itemsize / count
    divisors, node = [n for n in range(2, count + 1) if count % n == 0], (*cluster.domains, 1)[0]

    @cache
    def seconds(stage: Stage) -> float:
        loads = [0.0] * len(cluster.levels)
        loads[0 if stage.is_near else -1] = tile
        return float(cluster.seconds(PairTraffic(tuple(loads), stage.size - stage.is_near)))

    @cache
    def best(left: int, may_be_near: bool) -> tuple[float, Stages]:
        stages = [Stage(size, False) for size in divisors if left % size == 0]
        stages += [
            Stage(size, True)
            for size, _ in stages
            if may_be_near and node % size == 0 and (size < left or may_end_near)
        ]
        rests = ((stage, *best(left // stage.size, not stage.is_near)) for stage in stages)
        return min(
            ((seconds(stage) + time, (stage, *rest)) for stage, time, rest in rests), default=(0.0, ())
        )

    return best(count, True)[1]
