"""Which part of a collective's result each device goes on to use."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from redist.hlo import kernels
from redist.hlo.folding import ELIDED, Folder
from redist.hlo.groups import Groups
from redist.hlo.module import Instruction, Module, callee
from redist.hlo.opcodes import ELEMENTWISE
from redist.layout.tiles import matching_dimensions

MAX_DEPTH = 100
Place = tuple[Instruction, int | None]  # an instruction's array, or one element of its tuple


class Box(NamedTuple):
    """Bounds with a column a dimension, and a row a device or one row for all.

    `assumed`: the text leaves out the offsets, so a group's members are taken to slice in order.
    """

    low: np.ndarray
    high: np.ndarray
    assumed: bool = False

    def columns(self, order: list[int] | np.ndarray) -> Box:
        return Box(self.low[:, order], self.high[:, order], self.assumed)


class Demand:
    """Follows a value through fusions, tuples, views and elementwise operations to the slices taken of it."""

    def __init__(self, module: Module, folder: Folder) -> None:
        self.folder = folder
        self.users: dict[Place, list[Instruction]] = defaultdict(list)
        self.aliases: dict[Place, list[Place]] = defaultdict(list)
        self.passed_on: dict[Instruction, list[Instruction]] = defaultdict(list)  # with every element
        self.escapes: set[Instruction] = set()
        self.known: dict[tuple[Place, Groups], Box | None] = {}
        calls = defaultdict(list)
        for row in module.instructions():
            for name in row.callees:
                calls[module.computations[name]].append(row)
        sole = {c: rows[0] for c, rows in calls.items() if [r.opcode for r in rows] in (["call"], ["fusion"])}
        inner = {caller: computation for computation, caller in sole.items()}
        wrapped = defaultdict(list)
        for user in module.instructions():
            if user.opcode == "get-tuple-element":
                self.aliases[user.operands[0], user.number("index")].append((user, None))
            elif user.opcode == "tuple":
                for index, operand in enumerate(user.operands):
                    self.aliases[operand, None].append((user, index))
                    if isinstance(operand.shape, list):
                        self.escapes.add(operand)
            elif user in inner:
                for operand, parameter in zip(user.operands, inner[user].parameters):
                    self.passed_on[operand].append(parameter)
            elif user.opcode == "opt-barrier" or user.opcode.endswith(("-done", "-update")):
                self.passed_on[user.operands[0]].append(user)
            else:
                for operand in user.operands:
                    self.users[operand, None].append(user)
                    if isinstance(operand.shape, list):
                        self.escapes.add(operand)
                if user.opcode == "async-start":
                    wrapped[callee(module, user, "calls")].append(user)
        for computation in module.computations.values():
            if callers := [sole[computation]] if computation in sole else wrapped[computation]:
                self.passed_on[computation.root] += callers
            else:
                self.escapes.add(computation.root)

    def used(self, place: Place, groups: Groups, depth: int = 0) -> Box | None:
        """A box around all that is read of an array; None for the whole of it."""
        if place[0] in self.escapes or depth > MAX_DEPTH:
            return None
        if (place, groups) not in self.known:
            self.known[place, groups] = self._hull(place, groups, depth + 1)
        return self.known[place, groups]

    def _hull(self, place: Place, groups: Groups, depth: int) -> Box | None:
        instruction, index = place
        onward = self.aliases.get(place, []) + [
            (other, index) for other in self.passed_on.get(instruction, ())
        ]
        hull = None
        for use in [*self.users.get(place, ()), *onward]:
            if isinstance(use, Instruction):
                box = self._read_by(use, instruction, groups, depth)
            else:
                box = self.used(use, groups, depth)
            if box is None or (hull and hull.low.shape[1] != box.low.shape[1]):
                return None
            if hull:
                box = Box(
                    np.minimum(hull.low, box.low),
                    np.maximum(hull.high, box.high),
                    hull.assumed or box.assumed,
                )
            hull = box
        return hull

    def _read_by(self, user: Instruction, operand: Instruction, groups: Groups, depth: int) -> Box | None:
        opcode, old = user.opcode, operand.shape
        if isinstance(old, list) or isinstance(new := user.shape, list) or not old.dims or not new.size:
            return None
        if opcode == "slice":
            ranges = np.array([part.indices(n) for part, n in zip(kernels.slice_ranges(user), old.dims)])
            return Box(ranges[None, :, 0], ranges[None, :, 1]) if len(ranges) == len(old.dims) else None
        if opcode == "dynamic-slice" and operand is user.operands[0] and len(new.dims) == len(old.dims):
            return self._window(user, groups)
        if opcode not in ELEMENTWISE and opcode not in ("transpose", "reshape", "bitcast"):
            return None
        box = self.used((user, None), groups, depth)
        if box is None or old.size != new.size or box.low.shape[1] != len(new.dims):
            return None
        if opcode == "transpose":
            return box.columns(np.argsort(user.numbers("dimensions")))
        if opcode == "bitcast":
            before, after = old.memory_order, new.memory_order
            box = _unflattened(
                box.columns(after), [new.dims[d] for d in after], [old.dims[d] for d in before]
            )
            return box.columns(np.argsort(before))
        return _unflattened(box, list(new.dims), list(old.dims))

    def _window(self, user: Instruction, groups: Groups) -> Box:
        whole, sizes = user.operands[0].array.dims, user.array.dims
        low = np.zeros((self.folder.world.size, len(whole)), np.int64)
        widths, assumed = list(whole), False
        spare = groups.size or 1
        for dim, start in enumerate(user.operands[1 : len(whole) + 1]):
            folded = (
                self.folder.value(start) if 0 < sizes[dim] < whole[dim] and start.array.size == 1 else None
            )
            if folded is ELIDED and whole[dim] % sizes[dim] == 0 and groups.size:
                parts = math.gcd(whole[dim] // sizes[dim], spare)
                spare, widths[dim], assumed = spare // parts, whole[dim] // parts, True
                low[np.array(groups.rows), dim] = np.arange(groups.size) // spare % parts * widths[dim]
            elif folded and folded is not ELIDED:
                low[:, dim] = folded.values.astype(np.int64).clip(0, whole[dim] - sizes[dim])
                widths[dim] = sizes[dim]
        return Box(low, low + widths, assumed)


def _unflattened(box: Box, new: list[int], old: list[int]) -> Box:
    """The box in the shape `old` around a box in `new`, another shape of the same elements."""
    if new == old:
        return box
    low = np.zeros((len(box.low), len(old)), np.int64)
    high = low + old
    for new_run, old_run in matching_dimensions(new, old):
        first = last = np.zeros(len(low), np.int64)
        for dim in new_run:
            first, last = first * new[dim] + box.low[:, dim], last * new[dim] + box.high[:, dim] - 1
        stride, together = math.prod(old[dim] for dim in old_run), np.ones(len(low), bool)
        for dim in old_run:  # once the two ends part, every later dimension is needed whole
            stride //= old[dim]
            start, end = first // stride % old[dim], last // stride % old[dim]
            low[together, dim], high[together, dim] = start[together], end[together] + 1
            together &= start == end
    return Box(low, high, box.assumed)
