"""Plan, price and verify how a sharded tensor moves from one layout to another."""

from redist.errors import RedistError, WrongPlanError
from redist.layout import Layout, Mesh
from redist.planner import clear_caches, greedy_plan, plan
from redist.plans import Plan, simulate

__all__ = [
    "Layout",
    "Mesh",
    "Plan",
    "RedistError",
    "WrongPlanError",
    "clear_caches",
    "greedy_plan",
    "plan",
    "simulate",
]
