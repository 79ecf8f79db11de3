"""Collectives that move more than the program uses, and the plans that would not."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from redist import planner
from redist.base.dtypes import ITEMSIZE, check_reduction
from redist.cost import Cluster, collective_traffic, pair_traffic
from redist.errors import RedistError
from redist.hlo import kernels
from redist.hlo.demand import Box, Demand
from redist.hlo.groups import Groups, World, collective, result_shape
from redist.hlo.module import Array, Instruction, Module, leaves, reducer_opcode
from redist.hlo.opcodes import REDUCTIONS
from redist.hlo.replication import Replication
from redist.hlo.simplifier import local_factor
from redist.layout import Layout, Mesh

if TYPE_CHECKING:
    from redist.plans import Plan

_OPS = {"all-gather": "concat", "all-reduce": "all_reduce", "reduce-scatter": "reduce_scatter"}


@dataclass(frozen=True)
class Finding:
    """A way to spare `saving` seconds each time that a collective runs, on one of its operands.

    `plan` is None where no communication is needed. `assumed` marks a plan made without the slice's offsets.
    """

    kind: str
    operand: int
    advice: str
    saving: float
    plan: Plan | None = None
    assumed: bool = False

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"plan": self.plan and self.plan.to_dict()}


def collective_seconds(cluster: Cluster, opcode: str, groups: Groups, nbytes: int) -> float:
    """`nbytes` is the larger of what one device brings and what it gets."""
    if opcode in ("collective-permute", "collective-broadcast"):
        pairs = np.array([(row[0], other) for row in groups.rows for other in row[1:]], np.int64).reshape(
            -1, 2
        )
        return float(
            cluster.seconds(pair_traffic(pairs[:, 0], pairs[:, 1], np.array(float(nbytes)), cluster.domains))
        )
    tables = (
        np.array([row for row in groups.rows if len(row) == size]) for size in set(map(len, groups.rows))
    )
    traffic = (collective_traffic(_OPS.get(opcode, "permute"), t, nbytes, cluster.domains) for t in tables)
    return float(max(map(cluster.seconds, traffic)))


class Inspector:
    def __init__(self, module: Module, world: World, cluster: Cluster) -> None:
        self.module, self.world, self.cluster = module, world, cluster
        self.replication = Replication(module, world)
        self.demand = Demand(module, self.replication.folder)
        self.seconds = cache(lambda *what: collective_seconds(cluster, *what))
        self._plans: dict[Any, Plan | None] = {}

    def findings(self, instruction: Instruction, seconds: float) -> list[Finding]:
        """Each operand of a combined collective is credited with its share of the `seconds`, by bytes."""
        opcode, groups, shape = (
            collective(instruction),
            self.world.groups(instruction),
            result_shape(instruction),
        )
        results, found = leaves(shape), []
        if (
            opcode not in ("all-gather", "all-reduce")
            or not seconds
            or len(results) != len(instruction.operands)
        ):
            return []
        total = sum(result.nbytes for result in results)
        for index, result in enumerate(results):
            if not result.nbytes:
                continue
            share = seconds * result.nbytes / total
            if opcode == "all-reduce" and self.replication.is_redundant(instruction, index):
                factor = local_factor(self.module, self.world, instruction)
                advice = {1: "use the operand as it is", None: "reduce the copies locally"}.get(factor)
                found.append(
                    Finding("replicated_all_reduce", index, advice or f"multiply by {factor}", share)
                )
                continue
            box = self.demand.used((instruction, None if isinstance(shape, Array) else index), groups)
            if box and (plan := self._plan(instruction, result, groups, box)):
                alone = self.seconds(opcode, groups, result.size * ITEMSIZE[plan.dtype])
                kind = "gather_then_slice" if opcode == "all-gather" else "all_reduce_then_slice"
                ops = [step.op for step in plan.steps if step.op != "reshape"]
                saving = share * max(0.0, 1 - plan.cost.seconds / alone)
                if saving or ops != [_OPS[opcode], "split"]:  # or else the program is the best plan already
                    advice = ", ".join(ops) or "keep the operand"
                    found.append(Finding(kind, index, advice, saving, plan, box.assumed))
        return found

    def _plan(self, instruction: Instruction, result: Array, groups: Groups, box: Box) -> Plan | None:
        if groups.size is None or box.low.shape[1] != len(result.dims):
            return None
        dtype, gathered, reduce = plan_dtype(result), None, "sum"
        if collective(instruction) == "all-gather":
            gathered = instruction.number("dimensions")
            if not 0 <= gathered < len(result.dims) or result.dims[gathered] % groups.size:
                raise RedistError(f"{groups.size} devices cannot gather {result} along dimension {gathered}")
        elif not _can_plan(
            reduce := REDUCTIONS.get(reducer_opcode(self.module, instruction) or "", ""), dtype
        ):
            return None
        key = (result.dims, dtype, gathered, reduce, groups, box.low.tobytes(), box.high.tobytes())
        if key not in self._plans:
            plan = None
            if ends := _ends(result.dims, gathered, reduce, np.array(groups.rows), box):
                plan = planner.plan(*ends, dtype=dtype, cluster=self.cluster)
                if plan.cost.seconds >= self.seconds(
                    collective(instruction), groups, result.size * ITEMSIZE[dtype]
                ):
                    quick = planner.plan(*ends, dtype=dtype, cluster=self.cluster, memory_limit=None)
                    plan = min(plan, quick, key=lambda candidate: candidate.cost.seconds)
            self._plans[key] = plan
        return self._plans[key]


def plan_dtype(array: Array) -> str:
    """The planner's name for an element type. Those that it lacks take one byte or less."""
    name = kernels.dtype_name(array.dtype)
    return name if name in ITEMSIZE else "uint8"


def _can_plan(reduce: str, dtype: str) -> bool:
    try:
        check_reduction(reduce, dtype)
    except RedistError:
        return False
    return True


def _ends(
    dims: tuple[int, ...], gathered: int | None, reduce: str, groups: np.ndarray, box: Box
) -> tuple[Layout, Layout] | None:
    """Where the part in use is before a collective, and where it is used; None if all is used everywhere.

    Each group has a tensor of its own, so several groups add a leading dimension.
    """
    count, members = groups.shape
    low, high = (np.broadcast_to(end, (groups.size, len(dims)))[groups] for end in box[:2])
    origin, sizes = low.min(1, keepdims=True), (high - low).max((0, 1)).clip(1)
    extents, senders = (high - origin).max((0, 1)).clip(1), groups
    if gathered is not None:
        tile = dims[gathered] // members
        first = origin[:, :, gathered] // tile
        needed = int((-(-high[:, :, gathered] // tile) - first).max(initial=1))
        if 2 * needed > members or first.max() + needed > members:  # trimming the padding is no waste
            first, needed = first * 0, members
        origin[:, :, gathered], extents[gathered] = first * tile, needed * tile
        senders = np.take_along_axis(groups, first + np.arange(needed), 1)

    even = (extents % sizes == 0) & ((low - origin) % sizes == 0).all((0, 1))
    parts, block = np.where(even, extents // sizes, 1).tolist(), (low - origin) // sizes * even
    tiles = np.ravel_multi_index(tuple(np.moveaxis(block, -1, 0)), parts)
    copies, left = divmod(members, math.prod(parts))
    if left or (np.sort(tiles) != np.arange(members) // copies).any():
        parts, tiles, copies = [1] * len(dims), tiles * 0, members
    if copies == members and tuple(extents) == dims:
        return None

    lead = {"group": count} if count > 1 else {}
    shape, axes = [*lead.values(), *extents.tolist()], {f"d{d}": n for d, n in enumerate(parts) if n > 1}
    source = Layout(
        Mesh(lead | {"member": senders.shape[1]}, senders.ravel().tolist()),
        shape,
        [*lead, *("member" if dim == gathered else None for dim in range(len(dims)))],
        unreduced=["member"] * (gathered is None),
        reduce=reduce,
    )
    receivers = np.take_along_axis(groups, np.lexsort((groups, tiles)), 1).ravel().tolist()
    mesh = Mesh(lead | axes | ({"copy": copies} if copies > 1 else {}), receivers)
    return source, Layout(mesh, shape, [*lead, *(f"d{d}" if n > 1 else None for d, n in enumerate(parts))])
