"""Model plans as JSON objects, in format 1."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from redist.cost import Cluster
from redist.cost.profiles import cluster_from_dict, cluster_to_dict
from redist.errors import RedistError, check_keys, listed, located, shown, whole_number
from redist.layout.checks import MAX_ELEMENTS
from redist.layout.mesh import MAX_RANK
from redist.layout.overlap import expand
from redist.model.groups import Group, check_size, checked_dtype
from redist.model.moves import MAX_ROUNDS, Boxes, Moves, joined, starts
from redist.ops.step import number_table
from redist.plans.problems import FORMAT, Problem, problem_from_dict, problem_to_dict

Fields = tuple[tuple[Group, ...], tuple[Boxes, ...], Moves, Cluster, int | None]

_MOVE = "[box, first, elements, round, from, to, ...]"
_SHARED = 5  # the numbers in a saved move before its receivers


def model_to_dict(
    groups: Sequence[Group], boxes: Sequence[Boxes], moves: Moves, cluster: Cluster, limit: int | None
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "tensors": sum(len(group.names) for group in groups),
        "staging_limit": limit,
        "cluster": cluster_to_dict(cluster),
        "groups": [
            {
                "names": list(group.names),
                **problem_to_dict(Problem(group.source, group.target, group.dtype)),
                "boxes": np.hstack(cells).tolist(),
                "moves": _move_rows(own),
            }
            for group, cells, own in zip(groups, boxes, moves.by_group(len(groups)))
        ],
    }


def _move_rows(moves: Moves) -> list[list[int]]:
    """Moves that differ only in their receiver share a row."""
    shared = np.column_stack([moves.box, moves.first, moves.elements, moves.round + 1, moves.sender])
    heads = np.flatnonzero(np.diff(shared, axis=0, prepend=-1).any(1))
    receivers, edges = moves.receiver.tolist(), [*heads.tolist(), len(shared)]
    return [row + receivers[low:high] for row, low, high in zip(shared[heads].tolist(), edges, edges[1:])]


def model_fields(record: Any) -> Fields:
    version = record.get("format", FORMAT) if isinstance(record, Mapping) else FORMAT
    if whole_number("format", version, 1) > FORMAT:
        raise RedistError(
            f"format {version} is newer than this redist reads (up to {FORMAT}); upgrade redist"
        )
    if isinstance(record, Mapping) and "groups" not in record:
        raise RedistError("the key 'groups' is missing: this is not a model plan; make one with plan_model")
    check_keys(record, ("format", "tensors", "staging_limit", "cluster", "groups"), ("about",))
    groups, boxes, moves = [], [], []
    for number, entry in enumerate(listed("groups", record["groups"])):
        with located(f"group {number + 1}"):
            check_keys(entry, ("names", "shape", "dtype", "source", "target", "boxes", "moves"))
            groups.append(_group(entry))
            boxes.append(_boxes(entry["boxes"], groups[-1].source.shape))
            moves.append(_moves(entry["moves"], number, len(boxes[-1].start)))
    check_size(groups)
    names = Counter(name for group in groups for name in group.names)
    if len(names) < names.total():
        raise RedistError(f"the tensor {shown(names.most_common(1)[0][0])} is listed twice; keep one")
    if len(names) != whole_number("tensors", record["tensors"]):
        raise RedistError(f"the groups name {len(names)} tensors of {record['tensors']}; save the plan again")
    with located("cluster"):
        cluster = cluster_from_dict(record["cluster"])
    limit = (
        None if record["staging_limit"] is None else whole_number("staging_limit", record["staging_limit"])
    )
    return tuple(groups), tuple(boxes), Moves(*joined(moves, len(Moves._fields))).in_order(), cluster, limit


def _group(entry: Mapping[str, Any]) -> Group:
    names = listed("names", entry["names"])
    if not names or not all(isinstance(name, str) for name in names):
        raise RedistError(f"names must list one or more names, not {shown(entry['names'])}")
    source, target, dtype, *_ = problem_from_dict(entry, ("names", "boxes", "moves"))
    return Group(names, source, target, checked_dtype(source, target, dtype))


def _boxes(rows: Any, shape: tuple[int, ...]) -> Boxes:
    table = number_table("boxes", rows, 2 * len(shape), most=MAX_ELEMENTS)
    boxes = Boxes(table[:, : len(shape)], table[:, len(shape) :])
    for row in np.flatnonzero(((boxes.shape == 0) | (boxes.start + boxes.shape > shape)).any(1)):
        raise RedistError(f"the box {table[row].tolist()} is empty or reaches outside the shape {shape}")
    return boxes


def _moves(given: Any, group: int, boxes: int) -> Moves:
    rows = listed("moves", given)
    for row in rows:
        if not isinstance(row, list | tuple) or len(row) <= _SHARED:
            raise RedistError(f"each move must be {_MOVE}, but one is {shown(row)}")
        if set(map(type, row)) != {int} or not 0 <= min(row) <= max(row) <= MAX_ELEMENTS:
            raise RedistError(f"each move must list whole numbers, but one is {shown(row)}")
    numbers = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
    lengths = np.fromiter(map(len, rows), np.int64)
    at, which = expand(starts(lengths) + _SHARED, lengths - _SHARED)
    box, first, elements, when, sender = numbers[starts(lengths)[which] + np.arange(_SHARED)[:, None]]
    for wrong, what in (
        (box >= boxes, f"a box beyond the {boxes} that are listed"),
        (elements == 0, "no elements"),
        ((when == 0) | (when > MAX_ROUNDS), f"a round outside 1 to {MAX_ROUNDS:,}"),
        (np.maximum(sender, numbers[at]) > MAX_RANK, f"a rank over the limit of {MAX_RANK:,}"),
    ):
        if wrong.any():
            raise RedistError(f"the move {shown(rows[which[wrong.argmax()]])} has {what}")
    return Moves(np.full_like(box, group), box, first, elements, when - 1, sender, numbers[at])
