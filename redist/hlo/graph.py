"""A module as one list of array operations, each with the ways in which it may be sharded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from redist.errors import RedistError
from redist.hlo import kernels, sharding
from redist.hlo.module import Array, Computation, Instruction, Module, Shape, bodies, leaves, reducer_opcode
from redist.hlo.opcodes import ELEMENTWISE, MARKERS, REDUCTIONS
from redist.hlo.sharding import Sharding
from redist.hlo.tiling import (
    Cut,
    Tiling,
    blocks,
    coarsened,
    cut_along,
    independent,
    joined,
    refines,
    tiling_of,
)
from redist.layout.tiles import matching_dimensions

MAX_INSTRUCTIONS = 2000
_STRUCTURED = ("constant", "dot", "broadcast", "transpose", "reshape", "reduce")
_LINEAR = ("add", "subtract", "negate", "copy", "transpose", "reshape")

Strategy = tuple[Cut, ...]  # a cut for each factor
Factors = list[int | None]  # the factor of each dimension; None where it cannot be cut


@dataclass(eq=False)
class Node:
    """An operation seen as an einsum: dimensions that share a factor must be cut alike.

    Cutting one of the `summed` factors leaves the result unreduced. A `linear` operation takes unreduced
    operands; its last factor then stands for their terms. `fixed` factors and `barred` devices' axes come
    from an annotation, as does `base`, the strategy that all others refine.
    """

    instruction: Instruction
    operands: list[Node]
    lengths: list[int]
    result: Factors
    inputs: list[Factors]
    summed: list[int] = field(default_factory=list)
    reduce: str = "sum"
    linear: bool = False
    base: Strategy = ()
    fixed: frozenset[int] = frozenset()
    barred: Cut = ()
    is_marker: bool = False

    @property
    def array(self) -> Array:
        return self.instruction.array

    def gives(self, strategy: Strategy) -> Tiling:
        return self._tiling(strategy, self.result, joined(strategy[factor] for factor in self.summed))

    def needs(self, strategy: Strategy, operand: int) -> Tiling:
        return self._tiling(strategy, self.inputs[operand], strategy[-1] if self.linear else ())

    def _tiling(self, strategy: Strategy, factors: Factors, terms: Cut) -> Tiling:
        cuts = tuple(() if factor is None else strategy[factor] for factor in factors)
        return Tiling(cuts, terms, self.reduce if terms else "sum")

    def adapted(self, strategy: Strategy, tiling: Tiling, operand: int | None) -> Strategy:
        """A strategy with as much of an operand's tiling, or the result's, as fits in."""
        offers = list(zip(self.result if operand is None else self.inputs[operand], tiling.cuts))
        if tiling.reduce == self.reduce and (self.linear or operand is None):
            offers += [(factor, tiling.terms) for factor in self.summed]
        for factor, whole in offers:
            if factor is not None and factor not in self.fixed:
                cut = coarsened(whole, self.lengths[factor])
                finer = (*strategy[:factor], cut, *strategy[factor + 1 :])
                if refines(cut, strategy[factor]) and independent(*finer, self.barred):
                    strategy = finer
        return strategy


class Graph:
    """Calls are inlined and tuples dissolved. An annotation becomes a marker node after what it annotates."""

    def __init__(self, module: Module, devices: int) -> None:
        self.module, self.devices = module, devices
        self.nodes: list[Node] = []
        self.visited = 0
        self.parameters = [self._parameter(parameter) for parameter in module.entry.parameters]
        root = module.entry.root
        results = flat(self._inline(module.entry, self.parameters))
        with root.located():  # a result is never left unreduced unless the module asks for that
            closed = [n if n.is_marker else self._marker(root, n.array, [n], None) for n in results]
        self.results = nested(root.shape, iter(closed))

    def _parameter(self, parameter: Instruction) -> Any:
        with parameter.located():
            found = zip(leaves(parameter.shape), self._annotation(parameter))
            return nested(
                parameter.shape, (self._marker(parameter, array, [], spec) for array, spec in found)
            )

    def _inline(self, computation: Computation, arguments: Sequence[Any]) -> Any:
        values = dict(zip(computation.parameters, arguments))
        for instruction in computation.instructions:
            self.visited += 1
            if self.visited > MAX_INSTRUCTIONS:
                raise RedistError(f"the module runs more than the limit of {MAX_INSTRUCTIONS:,} instructions")
            if computation is self.module.entry and instruction in values:
                continue
            operands = [values[operand] for operand in instruction.operands]
            if instruction.opcode == "call":
                values[instruction] = self._inline(bodies(self.module, instruction)[0], operands)
            with instruction.located():
                value = values[instruction] if instruction in values else self._value(instruction, operands)
                found = self._annotation(instruction)
                if [node.array.dims for node in flat(value)] != [
                    array.dims for array in leaves(instruction.shape)
                ]:
                    raise RedistError("its shape is not that of the value which it passes on")
                marked = (
                    self._marker(instruction, n.array, [n], s) if s else n for n, s in zip(flat(value), found)
                )
                values[instruction] = nested(instruction.shape, marked)
        return values[computation.root]

    def _value(self, instruction: Instruction, operands: list[Any]) -> Any:
        if instruction.opcode == "tuple":
            return operands
        if instruction.opcode == "get-tuple-element":
            return operands[0][instruction.number("index")]
        if instruction.target in MARKERS and len(operands) == 1:
            return operands[0]
        return self._add(_operation(self.module, instruction, operands))

    def _add(self, node: Node) -> Node:
        if node.array.spelling:
            raise RedistError("cannot partition a dynamic shape")
        node.base = node.base or ((),) * len(node.lengths)
        self.nodes.append(node)
        return node

    def _annotation(self, instruction: Instruction) -> list[Sharding | None]:
        found = sharding.annotation(self.module, instruction, self.devices)
        if sharding.is_tagged(instruction) and not any(spec and spec.unreduced for spec in found):
            raise RedistError(
                "it is tagged as unreduced, but not along which axes; give the original sharding"
            )
        return found

    def _marker(self, origin: Instruction, array: Array, operands: list[Node], spec: Sharding | None) -> Node:
        """A node that only holds a value to a sharding. Without operands, it is an argument."""
        rank = len(array.dims)
        instruction = replace(origin, shape=array, opcode="copy" if operands else "parameter")
        dims: Factors = list(range(rank))
        node = Node(instruction, operands, [*_lengths(array), 0], dims, [dims] * len(operands), [rank])
        node.linear, node.is_marker, node.fixed = True, True, frozenset([rank])
        if spec:
            if spec.manual:
                raise RedistError("cannot partition a manual sharding")
            if sorted(spec.mesh.ranks) != list(range(self.devices)):
                raise RedistError(f"cannot partition a sharding that is not over all {self.devices} devices")
            tiling = tiling_of(spec)
            for dim, cut in enumerate(tiling.cuts):
                if node.lengths[dim] % blocks(cut):
                    raise RedistError(
                        f"cannot cut dimension {dim} of {array} evenly in {blocks(cut)}; pad it"
                    )
            node.base, node.reduce = (*tiling.cuts, tiling.terms), tiling.reduce
            node.fixed, node.barred = (
                frozenset(range(rank + 1)) - spec.open_dims,
                cut_along(spec, spec.barred),
            )
        return self._add(node)


def flat(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in flat(part)] if isinstance(value, list) else [value]


def nested(shape: Shape, parts: Iterator[Any]) -> Any:
    return next(parts) if isinstance(shape, Array) else [nested(part, parts) for part in shape]


def _lengths(array: Array) -> list[int]:
    return list(array.dims) if array.size else [1] * len(array.dims)


def _operation(module: Module, instruction: Instruction, operands: list[Any]) -> Node:
    opcode = instruction.opcode
    if opcode not in ELEMENTWISE and opcode not in _STRUCTURED:
        raise RedistError(
            f"cannot partition {f'{opcode} {instruction.target}'.rstrip()}; redist partitions parameters, "
            f"elementwise operations, {', '.join(_STRUCTURED)}, tuples, calls and Sharding custom calls"
        )
    if not isinstance(instruction.shape, Array):
        raise RedistError(f"cannot partition a {opcode} that gives a tuple")
    dims, shapes = instruction.array.dims, [operand.array.dims for operand in instruction.operands]
    along = instruction.numbers("dimensions")
    node = Node(instruction, operands, _lengths(instruction.array), list(range(len(dims))), [])
    if opcode == "constant":
        node.result = [None] * len(dims)
    elif opcode == "broadcast":
        node.inputs = [[dim if size == dims[dim] else None for dim, size in zip(along, shapes[0])]]
    elif opcode == "transpose":
        node.inputs = [[along.index(dim) for dim in range(len(dims))]]
    elif opcode == "reshape":
        _link_reshape(node, shapes[0], dims)
    elif opcode in ("dot", "reduce"):
        (_link_dot if opcode == "dot" else _link_reduce)(node, module)
        expected = [[None if f is None else node.lengths[f] for f in factors] for factors in node.inputs]
        if len(operands) != 2 or any(
            len(lengths) != len(shape) or any(n not in (None, 1, size) for n, size in zip(lengths, shape))
            for lengths, shape in zip(expected, shapes)
        ):
            raise RedistError(
                f"this {opcode} cannot make {instruction.array} of its operands; check the shapes"
            )
    else:
        node.inputs = [list(range(len(shape))) for shape in shapes]
    if opcode in _LINEAR:
        node.linear, node.summed = True, [len(node.lengths)]
        node.lengths.append(0)  # any number of terms divides 0
    return node


def _link_reshape(node: Node, old: tuple[int, ...], new: tuple[int, ...]) -> None:
    """Of dimensions that merge or split, only the most major can stay cut."""
    node.result, node.inputs = [None] * len(new), [[None] * len(old)]
    for old_run, new_run in matching_dimensions(old, new) if node.array.size else ():
        for before, after in zip([d for d in old_run if old[d] > 1][:1], [d for d in new_run if new[d] > 1]):
            node.result[after] = node.inputs[0][before] = after
            node.lengths[after] = math.gcd(old[before], new[after])


def _link_dot(node: Node, module: Module) -> None:
    sides = kernels.dot_dimensions(node.instruction)
    first_free, rank = len(sides[0][0]), len(node.lengths)
    left = node.operands[0].array
    node.lengths += [length for dim in sides[0][2] for length in _lengths(left)[dim : dim + 1]]
    node.summed = list(range(rank, len(node.lengths)))
    for batch, free, contracting in sides:
        factors = [*range(len(batch)), *range(first_free, min(first_free + len(free), rank)), *node.summed]
        node.inputs.append([factor for _, factor in sorted(zip(batch + free + contracting, factors))])
        first_free += len(free)


def _link_reduce(node: Node, module: Module) -> None:
    """Every device starts from the initial value, so it must be harmless to count it many times."""
    opcode, start = reducer_opcode(module, node.instruction), node.operands[-1].instruction
    neutral = {"add": "0", "multiply": "1"}.get(opcode or "")
    splits = opcode in REDUCTIONS and (
        neutral is None
        or (start.opcode == "constant" and start.literal == neutral and start.array.dtype != "pred")
    )
    node.reduce, kept = REDUCTIONS.get(opcode or "", "sum"), iter(node.result)
    node.inputs = [[], []]
    for dim, length in enumerate(_lengths(node.operands[0].array)):
        if dim not in node.instruction.numbers("dimensions"):
            node.inputs[0].append(next(kept, None))
        else:
            node.inputs[0].append(len(node.lengths))
            node.summed.append(len(node.lengths))
            node.lengths.append(length if splits else 1)
