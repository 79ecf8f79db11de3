"""Chooses the open shardings: neighbours propose strategies, and CP-SAT picks the cheapest set."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from redist import planner
from redist.base.dtypes import ITEMSIZE
from redist.cost import Cluster, floor_seconds
from redist.errors import RedistError
from redist.hlo.graph import Graph, Node, Strategy
from redist.hlo.tiling import Tiling, blocks, refines, sharding_of
from redist.hlo.waste import plan_dtype
from redist.layout import Layout

if TYPE_CHECKING:
    from redist.plans import Plan

PROPOSALS_PER_SWEEP = 4
MAX_ROUNDS = 30
WORK_PER_ROUND = 10.0  # in CP-SAT's deterministic time, so that the answer is the same on any machine

# A nominal accelerator. Without a price on computing, nothing would speak for keeping work sharded.
BYTES_PER_SECOND, FLOPS = 2e12, 5e14


class Move(NamedTuple):
    dims: tuple[int, ...]
    dtype: str
    source: Tiling
    target: Tiling


def move_of(node: Node, source: Tiling, target: Tiling) -> Move:
    return Move(node.array.dims, plan_dtype(node.array), source, target)


class Mover:
    """Plans reshards with the operators that HLO has. Until a move is planned, its price is the floor."""

    def __init__(self, devices: int, cluster: Cluster) -> None:
        self.devices, self.cluster = devices, cluster
        self.plans: dict[Move, Plan] = {}
        self._seconds: dict[Move, float] = {}

    def _ends(self, move: Move) -> tuple[Layout, Layout]:
        source, target = (sharding_of(tiling, self.devices).layout(move.dims) for tiling in move[2:])
        return source, target

    def plan(self, move: Move) -> Plan:
        if move not in self.plans:
            self.plans[move] = planner.plan(
                *self._ends(move), dtype=move.dtype, cluster=self.cluster, ops="portable"
            )
            self._seconds[move] = self.plans[move].cost.seconds
        return self.plans[move]

    def seconds(self, move: Move) -> float:
        if move not in self._seconds:
            self._seconds[move] = floor_seconds(*self._ends(move), ITEMSIZE[move.dtype], self.cluster)
        return self._seconds[move]


def choose(graph: Graph, mover: Mover) -> dict[Node, Strategy]:
    """Solve with floors for prices, plan the solution's moves, and solve again if they cost more."""
    from ortools.sat.python import cp_model

    model: Any = cp_model.CpModel()
    picks = {node: {s: model.new_bool_var("") for s in found} for node, found in _proposals(graph).items()}
    for options in picks.values():
        model.add_exactly_one(options.values())
    made = _moves(model, picks)
    computing = [
        (pick, _computing(node, s)) for node, options in picks.items() for s, pick in options.items()
    ]

    solver = cp_model.CpSolver()
    solver.parameters.num_workers, solver.parameters.linearization_level = 1, 2
    solver.parameters.max_deterministic_time = WORK_PER_ROUND
    best, least = None, math.inf
    for _ in range(MAX_ROUNDS):
        costs = computing + [(flag, mover.seconds(move)) for flag, move in made]
        unit = max(1e-13, sum(seconds for _, seconds in costs) / 2**52)
        model.minimize(
            cp_model.LinearExpr.weighted_sum([c for c, _ in costs], [round(s / unit) for _, s in costs])
        )
        if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            break
        moves = [move for flag, move in made if solver.value(flag)]
        expected = math.fsum(map(mover.seconds, moves))
        actual = math.fsum(mover.plan(move).cost.seconds for move in moves)
        total = actual + math.fsum(seconds for pick, seconds in computing if solver.value(pick))
        if total < least:
            least = total
            best = {
                node: s
                for node, options in picks.items()
                for s, pick in options.items()
                if solver.value(pick)
            }
        if actual <= expected * (1 + 1e-9):
            break
    if best is None:
        raise RedistError("the solver found no shardings within its work limit; annotate more values")
    return best


def _proposals(graph: Graph) -> dict[Node, list[Strategy]]:
    """Each node's strategies: those that suit its operands, then its users, then its operands again."""
    found: dict[Node, dict[Strategy, None]] = {node: {} for node in graph.nodes}
    uses = defaultdict(list)
    for node in graph.nodes:
        for place, operand in enumerate(node.operands):
            uses[operand].append((node, place))

    def strategies(node: Node) -> list[Strategy]:
        return [*found[node], node.base]

    def offer(node: Node, sides: list[tuple[int | None, list[Tiling]]]) -> None:
        hints = [
            (tiling, place)
            for row in itertools.zip_longest(*(dict.fromkeys(tilings) for _, tilings in sides))
            for (place, _), tiling in zip(sides, row)
            if tiling
        ][: 3 * PROPOSALS_PER_SWEEP]
        single = [node.adapted(node.base, *hint) for hint in hints]
        starts = [strategy for strategy in dict.fromkeys([*single, *found[node]]) if strategy != node.base]
        merged = ([node.adapted(start, *hint) for hint in hints[: len(sides)]] for start in starts)
        ranked = [s for start, more in zip(starts, merged) for s in (*more, start) if s not in found[node]]
        found[node] |= dict.fromkeys(list(dict.fromkeys(ranked))[:PROPOSALS_PER_SWEEP])

    for forward in (True, False, True):
        for node in graph.nodes if forward else reversed(graph.nodes):
            if forward:
                offer(node, [(n, [*map(o.gives, strategies(o))]) for n, o in enumerate(node.operands)])
            else:
                offer(node, [(None, [user.needs(s, n) for s in strategies(user)]) for user, n in uses[node]])
    return {node: strategies(node) for node in graph.nodes}


def _moves(model: Any, picks: dict[Node, dict[Strategy, Any]]) -> list[tuple[Any, Move]]:
    """A flag for each reshard that the picks may call for. Users that need the same one share it."""
    wanted = defaultdict(list)
    for node, options in picks.items():
        for place, operand in enumerate(node.operands):
            sources = _grouped((operand.gives(s), pick) for s, pick in picks[operand].items())
            targets = _grouped((node.needs(s, place), pick) for s, pick in options.items())
            pairs = {pair: model.new_bool_var("") for pair in itertools.product(sources, targets)}
            for source, flags in sources.items():
                model.add(sum(pairs[source, target] for target in targets) == sum(flags))
            for target, flags in targets.items():
                model.add(sum(pairs[source, target] for source in sources) == sum(flags))
            for (source, target), flag in pairs.items():
                if source[1:] != target[1:] or not all(map(refines, target.cuts, source.cuts)):
                    wanted[operand, source, target].append(flag)
    made = []
    for key, flags in wanted.items():
        shared = flags[0] if len(flags) == 1 else model.new_bool_var("")
        for flag in flags if len(flags) > 1 else ():
            model.add_implication(flag, shared)
        made.append((shared, move_of(*key)))
    return made


def _grouped(pairs: Iterable[tuple[Tiling, Any]]) -> dict[Tiling, list[Any]]:
    groups = defaultdict(list)
    for tiling, pick in pairs:
        groups[tiling].append(pick)
    return groups


def _computing(node: Node, strategy: Strategy) -> float:
    tiles = [(node.array, node.gives(strategy))]
    tiles += [(operand.array, node.needs(strategy, place)) for place, operand in enumerate(node.operands)]
    touched = sum(array.nbytes / math.prod(map(blocks, tiling.cuts)) for array, tiling in tiles)
    products = math.prod(node.lengths) / math.prod(map(blocks, strategy)) * (node.instruction.opcode == "dot")
    return max(touched / BYTES_PER_SECOND, 2 * products / FLOPS)
