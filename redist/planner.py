"""The two planners, and the checks on what they are asked."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from redist.cost import Cluster, CostModel, cost_model
from redist.dynamic import StandIns
from redist.errors import RedistError, one_of, shown
from redist.infer.greedy import greedy_steps
from redist.layout import Layout
from redist.ops import OPERATOR_SETS, Step
from redist.plans import Plan
from redist.problems import check_problem
from redist.solve.request import Request
from redist.text import parse_size


def plan(
    source: Layout,
    target: Layout,
    *,
    dtype: Any = "bfloat16",
    cluster: Any = "h100",
    ops: str = "all",
    memory_limit: int | str | None = "auto",
    hints: Mapping[Any, int] | None = None,
) -> Plan:
    """The cheapest plan found from `source` to `target`.

    `cluster` is a shipped profile's name, a TOML file, or a function `(step, dtype) -> seconds`.
    `ops` is "all", "portable" or "mindspore". `memory_limit` caps the largest tile on any device:
    bytes, None, or "auto" for the larger of the two ends' tiles (or the least found to work).
    `hints` gives typical values for the symbols of a dynamic shape.
    """
    dtype = check_problem(source, target, dtype)
    options = (
        dtype,
        cost_model(cluster),
        one_of("operator set", ops, OPERATOR_SETS),
        checked_limit(memory_limit),
    )
    if hints or source._is_dynamic or target._is_dynamic:
        return _dynamic_plan(StandIns(source, target, hints or {}), *options)
    # A function may price differently tomorrow, so only plans for clusters are remembered.
    return (_remembered_plan if isinstance(options[1], Cluster) else _plan)(source, target, *options)


def greedy_plan(source: Layout, target: Layout, *, dtype: Any = "bfloat16", cluster: Any = "h100") -> Plan:
    """The quick planner: all-reduce, then MindSpore's split, permute and concat rules.

    It looks at neither time nor memory; `cluster` only prices the result.
    """
    dtype = check_problem(source, target, dtype)
    if source._is_dynamic:
        stand_ins = StandIns(source, target, {})
        steps = stand_ins.symbolic(greedy_steps(stand_ins.source, stand_ins.target))
        return Plan._made(source, target, steps, dtype, cost_model(cluster), _sizes=stand_ins.sizes)
    return Plan._made(source, target, tuple(greedy_steps(source, target)), dtype, cost_model(cluster))


def clear_caches() -> None:
    """Forget all remembered plans and tables, as before timing a first call."""
    for name, module in list(sys.modules.items()):
        if name.startswith("redist."):
            for value in list(vars(module).values()):
                if hasattr(value, "cache_clear") and value.__module__.startswith("redist."):
                    value.cache_clear()


def checked_limit(limit: Any) -> int | str | None:
    if limit is None or limit == "auto":
        return limit
    if isinstance(limit, str):
        return None if limit.lower() == "none" else parse_size(limit)
    if isinstance(limit, bool) or not hasattr(limit, "__float__") or not 0 <= limit < 2**80:
        raise RedistError(f"memory_limit must be a number of bytes, None or 'auto', not {shown(limit)}")
    return int(limit)


def _search(request: Request, limit: int | str | None) -> tuple[list[Step], bool]:
    from redist.solve.limits import (
        cheapest_steps,  # a third of the core, which `import redist` can do without
    )

    return cheapest_steps(request, limit)


def _plan(
    source: Layout, target: Layout, dtype: str, model: CostModel, ops: str, limit: int | str | None
) -> Plan:
    steps, complete = _search(Request(source, target, dtype, model, OPERATOR_SETS[ops]), limit)
    return Plan._made(
        source, target, tuple(steps), dtype, model, ops=ops, memory_limit=limit, complete=complete
    )


_remembered_plan = lru_cache(maxsize=4096)(_plan)


def _dynamic_plan(
    stand_ins: StandIns, dtype: str, model: CostModel, ops: str, limit: int | str | None
) -> Plan:
    request = Request(
        stand_ins.source, stand_ins.target, dtype, model, OPERATOR_SETS[ops], stand_ins.weight, False
    )
    steps, complete = _search(request, limit)
    source, target = stand_ins.ends
    options = {"ops": ops, "memory_limit": limit, "complete": complete, "_sizes": stand_ins.sizes}
    return Plan._made(source, target, stand_ins.symbolic(steps), dtype, model, **options)
