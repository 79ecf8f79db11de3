"""From a module of whole tensors to one with every sharding chosen, or to the program of one device."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from redist.cost import load_cluster
from redist.errors import RedistError, whole_number
from redist.hlo import sharding
from redist.hlo.devices import check_count
from redist.hlo.graph import Graph, Node, flat
from redist.hlo.groups import world_of
from redist.hlo.lowering import Lowering
from redist.hlo.module import Array, Computation, Instruction, Module, Shape, prune
from redist.hlo.parser import as_module
from redist.hlo.propagation import Mover, choose, move_of
from redist.hlo.tiling import Tiling, sharding_of

_ANNOTATIONS = ("sharding", "frontend_attributes", "control-predecessors")


def propagate(module: Module | str, *, devices: int | None = None, cluster: Any = "h100") -> Module:
    """The module with its calls inlined, and on each instruction the sharding that `partition` gives it."""
    return _Writer(as_module(module), devices, cluster, local=False).module()


def partition(module: Module | str, *, devices: int | None = None, cluster: Any = "h100") -> Module:
    """The program that each device runs, with the open shardings chosen for the least modelled time.

    Its parameters and its root carry the shardings of the whole arguments and results. `devices` defaults
    to the number that the module's header or shardings mention.
    """
    return _Writer(as_module(module), devices, cluster, local=True).module()


class _Writer:
    def __init__(self, module: Module, devices: int | None, cluster: Any, *, local: bool) -> None:
        if module.attributes.get("is_scheduled") == "true":
            raise RedistError('this module is compiled already; give the text from lower(...).as_text("hlo")')
        world = world_of(module, devices=1)
        if world.replicas > 1:
            raise RedistError(
                f"cannot partition a module of {world.replicas} replicas; partition one replica"
            )
        self.devices = (
            world.partitions if devices is None else check_count(whole_number("devices", devices, 1))
        )
        self.source, self.local = module, local
        self.graph = Graph(module, self.devices)
        self.mover = Mover(self.devices, load_cluster(cluster))
        self.chosen = choose(self.graph, self.mover)
        others = [
            row
            for part in module.computations.values()
            if part is not module.entry
            for row in part.instructions
        ]
        self.out = Lowering({*module.computations, *(row.name for row in others)}, self.devices)
        self.values: dict[tuple[Node, Tiling], Instruction] = {}

    def module(self) -> Module:
        for number, (parameter, nodes) in enumerate(zip(self.source.entry.parameters, self.graph.parameters)):
            new = self.rewritten(parameter, self.shape(nodes), [])
            new.literal, new.attributes["sharding"] = str(number), self.sharding(nodes)
            self.unpack(new, nodes)
        for node in self.graph.nodes:
            if node.instruction.opcode != "parameter":
                with node.instruction.located():
                    self.values[node, self.tiling(node)] = self.operation(node)
        root = self.pack(self.graph.results)
        root.attributes["sharding"] = self.sharding(self.graph.results)

        entry = Computation(self.source.entry.name, _live(self.out.instructions, root), root)
        kept = [part.copy() for part in self.source.computations.values() if part is not self.source.entry]
        computations = {part.name: part for part in [*kept, *self.out.reducers.values(), entry]}
        attributes = {"num_partitions": str(self.devices)} if self.local else {}
        module = Module(self.source.name, attributes, self.source.tables, computations, entry)
        prune(module, set(computations))
        return module

    def tiling(self, node: Node) -> Tiling:
        return node.gives(self.chosen[node])

    def shape(self, nodes: Any) -> Shape:
        if isinstance(nodes, list):
            return [self.shape(part) for part in nodes]
        array = nodes.array
        return Array(array.dtype, self.tiling(nodes).local(array.dims)) if self.local else array

    def sharding(self, nodes: Any) -> str:
        """XLA's notation has no pending maximum or the like, so those show as they are once finished."""
        tilings = (t if t.reduce == "sum" else Tiling(t.cuts) for t in map(self.tiling, flat(nodes)))
        texts = [sharding.write(sharding_of(tiling, self.devices), "iota") for tiling in tilings]
        return f"{{{', '.join(texts)}}}" if isinstance(nodes, list) else texts[0]

    def rewritten(self, old: Instruction, shape: Shape, operands: list[Instruction]) -> Instruction:
        kept = {key: text for key, text in old.attributes.items() if key not in _ANNOTATIONS}
        name = self.out.fresh(old.name)
        return self.out.keep(replace(old, name=name, shape=shape, operands=operands, attributes=kept, line=0))

    def operation(self, node: Node) -> Instruction:
        strategy = self.chosen[node]
        operands = [
            self.fetch(operand, node.needs(strategy, n), node) for n, operand in enumerate(node.operands)
        ]
        if node.is_marker and (self.local or self.tiling(node) == self.tiling(node.operands[0])):
            return operands[0]
        if node.is_marker:
            new = self.out.add("custom-call", node.array, *operands, custom_call_target='"Sharding"')
        else:
            new = self.rewritten(node.instruction, self.shape(node), operands)
        if not self.local:
            new.attributes["sharding"] = self.sharding(node)
        return new

    def fetch(self, node: Node, tiling: Tiling, user: Node) -> Instruction:
        """A node's value under a tiling, resharded if need be.

        A reshard takes the source line of its user, or else of the node, for an audit to report.
        """
        own = self.values[node, self.tiling(node)]
        if self.local and (node, tiling) not in self.values:
            first = len(self.out.instructions)
            self.values[node, tiling] = self.out.run(
                self.mover.plan(move_of(node, self.tiling(node), tiling)), own
            )
            if metadata := (node.instruction.attributes | user.instruction.attributes).get("metadata"):
                for added in self.out.instructions[first:]:
                    added.attributes["metadata"] = metadata
        return self.values.get((node, tiling), own)

    def unpack(self, value: Instruction, nodes: Any) -> None:
        if not isinstance(nodes, list):
            self.values[nodes, self.tiling(nodes)] = value
            return
        for index, part in enumerate(nodes):
            self.unpack(self.out.add("get-tuple-element", self.shape(part), value, index=str(index)), part)

    def pack(self, nodes: Any) -> Instruction:
        if isinstance(nodes, list):
            return self.out.add("tuple", self.shape(nodes), *map(self.pack, nodes))
        value = self.values[nodes, self.tiling(nodes)]
        shared = value.attributes.get("sharding", self.sharding(nodes)) != self.sharding(nodes)
        return self.out.add("copy", value.shape, value) if shared else value


def _live(instructions: list[Instruction], root: Instruction) -> list[Instruction]:
    needed = {root}
    for instruction in reversed(instructions):
        if instruction in needed:
            needed.update(instruction.operands)
    return [row for row in instructions if row in needed or row.opcode == "parameter"]
