"""Short names for plans and clusters, shared by records and pictures."""

from __future__ import annotations

from typing import Any, TypeVar

from redist.cost import Cluster, CostModel
from redist.errors import RedistError, shown
from redist.plans import Plan
from redist.report import operator_text

T = TypeVar("T")
TIE = 1e-9  # times this close, as a share of either, differ by rounding alone


def steps_text(plan: Plan) -> str:
    return ", ".join(operator_text(step) for step in plan.steps if step.op != "reshape") or "no steps"


def cluster_name(cluster: CostModel) -> str:
    return cluster.name if isinstance(cluster, Cluster) else "a cost function"


def instance_of(kind: type[T], what: str, value: Any) -> T:
    if not isinstance(value, kind):
        raise RedistError(f"{what} must be a redist.{kind.__name__}, not {shown(value)}")
    return value
