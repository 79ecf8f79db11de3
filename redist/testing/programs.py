"""Checks foreign per-rank programs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from redist.base.dtypes import ITEMSIZE
from redist.cost import load_cluster
from redist.errors import RedistError, WrongPlanError
from redist.layout import Layout, term_count
from redist.layout.tiles import Tiles
from redist.testing.buffers import Buffer, Terms, differing, lined_up, reduced, regions, tile_of
from redist.testing.calls import read_programs
from redist.testing.machine import OPERATOR_OF, Machine, Process
from redist.testing.patches import LAST, side_by_side
from redist.testing.report import Report, checked_ends
from redist.verify.regions import fault, tile_text


def check_programs(
    source: Layout,
    target: Layout,
    programs: Mapping[int, Sequence[Sequence[Any]]],
    *,
    dtype: Any = "bfloat16",
    cluster: Any = "h100",
) -> Report:
    """Check each rank's list of calls, or raise WrongPlanError naming the step, rank and region.

    A call acts on the rank's one tile, in local coordinates:

        ("reshape", shape)            ("all_gather", group, dim)
        ("slice", start, stop)        ("all_to_all", group, split_dim, concat_dim)
        ("send", peer)                ("all_reduce", group)
        ("receive", peer)             ("reduce_scatter", group, dim)

    Parts are laid out in the order of `group`. Reductions use the source's `reduce`. A send does not
    wait, and keeps the tile; a receive replaces it. No tensor is allocated.
    """
    dtype = checked_ends(source, target, dtype)
    if callable(cluster):
        raise RedistError("a cost function prices steps, not calls; pass a cluster's name or file")
    cluster = load_cluster(cluster)
    machine = Machine(source, read_programs(programs), ITEMSIZE[dtype], cluster)
    cost = machine.run()
    tiles = Tiles(target)
    processes = [machine.processes.get(rank) or Process(rank, (), [None]) for rank in target.mesh.ranks]
    try:
        for position, process in enumerate(processes):
            _check_regions(process, tiles, position)
        for family in tiles.holder:
            _check_terms(source, target, [[processes[position] for position in copy] for copy in family.T])
    except WrongPlanError as error:
        last = len(next(process.calls for process in processes if process.rank == error.rank))
        place = f"after step {last}, the last" if last else "with no steps"
        message = f"{place}, the target is not reached: {error}"
        raise WrongPlanError(message, step=error.step or last or None, rank=error.rank) from None
    outlines = dict.fromkeys(tuple(_outline(process)) for process in machine.processes.values())
    return Report(source, target, dtype, cluster, cost, tuple(outlines))


def _outline(process: Process) -> Iterator[str]:
    """The operator that each call amounts to."""
    for call, (old, new) in zip(process.calls, itertools.pairwise(process.history)):
        if call.op == "slice":
            yield "split" if old and new and new.size < old.size else "reshape"
        else:
            yield OPERATOR_OF.get(call.op, call.op)


def _check_regions(process: Process, tiles: Tiles, position: int) -> None:
    rank, target = process.rank, tiles.layout
    wanted, held = tile_of(target, rank), process.history[-1]
    if held is None or held.shape != wanted.shape:
        has = "nothing" if held is None else f"a tile of shape {held.shape}"
        raise fault(rank, f"should have {tile_text(tiles, position)}, of shape {wanted.shape}, but has {has}")
    for patch, _ in side_by_side(held.patches, wanted.patches):
        if wrong := differing(patch):
            other, right = regions(wrong, target.shape)
            error = fault(rank, f"should have {right}, but has another region, {other}")
            had = [bool(buffer and buffer.holds(wrong.first[LAST])) for buffer in process.history]
            if had[-1]:
                error.args = (f"{error}; the parts of its tile are out of order",)
            elif any(had):
                error.step = step = len(had) - had[::-1].index(True)
                error.args = (f"{error}; step {step} ({process.calls[step - 1].op}) dropped the right one",)
            raise error


def _check_terms(source: Layout, target: Layout, copies: Sequence[Sequence[Process]]) -> None:
    """`copies` lists, for each copy of one tile of the target, the holders of its terms."""
    kinds = {source.reduce, target.reduce}
    if term_count(source) > 1 and len(kinds) > 1 and kinds != {"sum", "mean"}:
        # Unlike reductions do not mix, so the source's must be over before the target's starts.
        for process in itertools.chain(*copies):
            _check_complete(source, target, process.rank, process.buffer)
        if term_count(target) == 1 or target.reduce not in ("sum", "prod"):
            return
    first = copies[0]
    total = first[0].buffer
    if len(first) > 1:
        total = reduced([p.buffer for p in first], [p.rank for p in first], target.reduce, target.shape)
    _check_complete(source, target, first[0].rank, total)
    for copy in copies[1:]:
        for process, original in zip(copy, first):
            if process.buffer.patches == original.buffer.patches:
                continue
            if len(first) == 1:
                _check_complete(source, target, process.rank, process.buffer)
            for patch in lined_up(
                [process.buffer, original.buffer], [process.rank, original.rank], target.shape
            ):
                if patch.terms[0] != patch.terms[1]:
                    region = regions(patch, target.shape)[0]
                    raise fault(
                        process.rank, f"holds other terms of {region} than its copy, rank {original.rank}"
                    )


def _check_complete(source: Layout, target: Layout, rank: int, buffer: Buffer) -> None:
    for patch in buffer.patches:
        if wrong := _wrong_term(patch.terms, term_count(source), source.reduce):
            raise fault(rank, wrong.format(region=regions(patch, target.shape)[0]))


@lru_cache(maxsize=64)  # the members of a group all end with the same terms
def _wrong_term(terms: Terms, count: int, reduce: str) -> str | None:
    weights, share = dict(terms), Fraction(1, count if reduce == "mean" else 1)
    for term in range(count):
        if term not in weights:
            return f"is missing term {term} of {{region}}: it has {len(weights)} of the {count}"
    for term in range(count):
        if weights[term] != share:
            return f"has term {term} of {{region}} counted {weights[term] / share} times"
    return None
