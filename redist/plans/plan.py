"""A plan: the steps from one layout to another, as an immutable value."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cached_property, partial, singledispatch
from typing import Any

from redist.base.dtypes import ITEMSIZE
from redist.base.files import read_records, write_text
from redist.base.value import Value, key_of
from redist.cost import (
    Cluster,
    Cost,
    CostModel,
    cost_model,
    floor_seconds,
    step_cost,
    topology_of,
    total_cost,
)
from redist.errors import RedistError, located, shown, whole_number
from redist.infer.states import StateSpace
from redist.layout import Layout
from redist.ops import Action, Step
from redist.plans import report, saved
from redist.plans.dynamic import Sizes, StandIns, bind_layout, generic_sizes, with_layouts
from redist.simulator.run import Shards, run_steps
from redist.verify.proof import verify_steps


class Plan(Value):
    """Made by `redist.plan`, `redist.greedy_plan` or `Plan.load`. Plans that do the same are equal.

    `cluster` prices it. `ops` and `memory_limit` are what the search was asked for, and `complete` says
    whether it tried all its candidates; all three are None if there was no search.
    """

    source: Layout
    target: Layout
    steps: tuple[Step, ...]
    dtype: str
    cluster: CostModel
    name: str | None = None
    ops: str | None = None
    memory_limit: int | str | None = None
    complete: bool | None = None
    _sizes: Sizes | None = None

    def __init__(self) -> None:
        raise TypeError("make a Plan with redist.plan, redist.greedy_plan, Plan.load or Plan.from_dict")

    @cached_property
    def _key(self) -> tuple[int]:  # type: ignore[override]
        """A digest of what the plan does, which is the same in every process."""
        described = repr((self.source, self.target, self.dtype, *map(key_of, self.steps)))
        return (int.from_bytes(hashlib.blake2b(described.encode(), digest_size=32).digest()),)

    @cached_property
    def step_costs(self) -> tuple[Cost, ...]:
        return tuple(step_cost(step, self.dtype, self.cluster) for step in self._typical.steps)

    @cached_property
    def cost(self) -> Cost:
        """The modelled time, traffic and memory; for a dynamic plan, at its hints."""
        return total_cost(self._typical.source, self.dtype, self.step_costs)

    @cached_property
    def floor(self) -> float:
        """Seconds that no plan beats on this cluster; 0 under a cost function, of which nothing is known."""
        if not isinstance(self.cluster, Cluster):
            return 0.0
        source, target = self._typical.source, self._typical.target
        if source.shape != target.shape and 0 not in source.shape:
            source, target = StateSpace(source, target, ()).ends_in_one_view()
        return floor_seconds(source, target, ITEMSIZE[self.dtype], self.cluster)

    def priced_on(self, cluster: Any) -> Plan:
        """The same steps, with the cost and floor of another cluster."""
        return changed_plan(self, cluster=cost_model(cluster))

    def verify(self) -> None:
        """Prove the plan right, or raise WrongPlanError naming the step, the rank and the region.

        A dynamic plan is proved for all the sizes that it admits.
        """
        if self._sizes is None:
            return verify_steps(self.source, self.target, self.steps, self.dtype, topology_of(self.cluster))
        values = generic_sizes(self._layouts)
        with located(f"with {', '.join(f'{factor}={value}' for factor, value in values.items())}"):
            self._bound(values.__getitem__).verify()

    def program(self, rank: int) -> tuple[Action, ...]:
        """What one rank does, step by step: a view of the programs that the back ends run."""
        rank = whole_number("rank", rank)
        return tuple(step.action(rank) for step in self.steps)

    def bind(self, sizes: Mapping[Any, int] | None = None, /, **more_sizes: int) -> Plan:
        """A dynamic plan at real sizes, given by symbol or by name. Nothing is searched again."""
        if self._sizes is None:
            raise RedistError("the plan has no symbols to bind; its shape is already fixed")
        if not isinstance(sizes or {}, Mapping):
            raise RedistError(f"give sizes by name, as in bind(seq=4096), not {shown(sizes)}")
        return self._bound(self._sizes.exact({**(sizes or {}), **more_sizes}, self._layouts))

    @property
    def _layouts(self) -> list[Layout]:
        return [self.source, *(step.result for step in self.steps), self.target]

    def _bound(self, value: Callable[[Any], Fraction]) -> Plan:
        bind = partial(bind_layout, value=value)
        steps = with_layouts(self.steps, bind)
        return changed_plan(
            self, source=bind(self.source), target=bind(self.target), steps=steps, _sizes=None
        )

    @cached_property
    def _typical(self) -> Plan:
        return self if self._sizes is None else self._bound(self._sizes.typical())

    def to_dict(self) -> dict[str, Any]:
        return saved.plan_to_dict(self)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Plan:
        """A saved plan, as it is: call `verify` to know that it is right."""
        return make_plan(**saved.plan_fields(record))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(path, json.dumps(self.to_dict()) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        records = list(read_records(path))
        if len(records) != 1:
            raise RedistError(f"{path}: the file holds {len(records)} plans; read each with Plan.from_dict")
        with located(records[0][0]):
            return cls.from_dict(records[0][1])

    def __str__(self) -> str:
        return report.plan_text(self)

    def __repr__(self) -> str:
        return f"<Plan of {', '.join(step.op for step in self.steps) or 'no steps'}>"


def make_plan(
    source: Layout, target: Layout, steps: tuple[Step, ...], dtype: str, cluster: CostModel, **more: Any
) -> Plan:
    plan = object.__new__(Plan)
    plan.__dict__.update(more, source=source, target=target, steps=steps, dtype=dtype, cluster=cluster)
    return plan


def changed_plan(plan: Plan, **changes: Any) -> Plan:
    return make_plan(**{field: getattr(plan, field) for field in Plan.__annotations__} | changes)


def at_hints(plan: Plan) -> Plan:
    """A dynamic plan at its typical sizes, or any other as it is."""
    return plan._typical


def dynamic_sizes(plan: Plan) -> Sizes | None:
    return plan._sizes


def in_symbols(found: Plan, stand_ins: StandIns) -> Plan:
    """A plan for the stand-ins as one for their dynamic problem."""
    source, target = stand_ins.ends
    steps = stand_ins.symbolic(found.steps)
    return changed_plan(found, source=source, target=target, steps=steps, _sizes=stand_ins.sizes)


def simulate(plan: Any, shards: Mapping[int, Any]) -> Shards:
    """Run a Plan or a ModelPlan on numpy arrays: the source's ranks' shards in, the target's out.

    For a model, a rank has a dict from names to shards. The result is a dict, whose attribute
    `bytes_moved` counts what the ranks sent each other.
    """
    return simulated(plan, shards)


@singledispatch
def simulated(plan: Any, shards: Any) -> Shards:
    if not isinstance(plan, Plan):
        raise RedistError(f"expected a redist.Plan or a redist.ModelPlan, not {shown(plan)}")
    plan.verify()
    return run_steps(plan.source, plan.steps, plan.dtype, shards)
