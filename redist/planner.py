"""The two planners, and the checks on what they are asked."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from redist.cost import Cluster, CostModel, cost_model
from redist.dtypes import ITEMSIZE
from redist.dynamic import StandIns
from redist.errors import RedistError, WrongPlanError, one_of, shown
from redist.infer.greedy import greedy_steps
from redist.layout import Layout
from redist.layout.mesh import boundaries, is_chain
from redist.ops import OPERATOR_SETS, Fill, Reshape, Split, Step
from redist.plans import Plan
from redist.problems import check_problem
from redist.simulator.proof import verify_steps
from redist.solve.search import Found, Request, Search
from redist.text import bytes_text, parse_size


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
    if limit is None or limit == "auto" or (type(limit) is int and limit >= 0):
        return limit
    if isinstance(limit, str):
        return None if limit.lower() == "none" else parse_size(limit)
    if isinstance(limit, bool) or not hasattr(limit, "__float__") or not 0 <= limit < math.inf:
        raise RedistError(f"memory_limit must be a number of bytes, None or 'auto', not {shown(limit)}")
    return int(limit)


def _plan(
    source: Layout, target: Layout, dtype: str, model: CostModel, ops: str, limit: int | str | None
) -> Plan:
    steps, complete = cheapest_steps(Request(source, target, dtype, model, OPERATOR_SETS[ops]), limit)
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
    steps, complete = cheapest_steps(request, limit)
    source, target = stand_ins.ends
    options = {"ops": ops, "memory_limit": limit, "complete": complete, "_sizes": stand_ins.sizes}
    return Plan._made(source, target, stand_ins.symbolic(steps), dtype, model, **options)


def cheapest_steps(request: Request, limit: int | str | None) -> tuple[list[Step], bool]:
    """The steps, and whether the search tried all its candidates."""
    source, target = request.source, request.target
    if 0 in source.shape:
        return [Reshape(source, target)], True
    itemsize = ITEMSIZE[request.dtype] * request.weight
    ends = max(source._largest_tile, target._largest_tile)
    asked = math.inf if limit is None else ends if limit == "auto" else int(limit) / itemsize * (1 + 1e-12)
    allowed = max(asked, ends)
    found = _local_steps(request) or Search(request, allowed).run()
    while found.steps is None and found.refused < math.inf:
        allowed = found.refused
        found = Search(request, allowed).run()
    if found.steps is None:
        raise _missing_operator(source, target, request.ops)
    if allowed > asked and limit != "auto":
        needed = round(allowed * itemsize)
        raise RedistError(
            f"no plan was found within a memory_limit of {limit} bytes; "
            f"the smallest limit found to work is {needed} bytes ({bytes_text(needed)})"
        )
    return found.steps, found.complete


def _local_steps(request: Request) -> Found | None:
    """One local step, where uneven cuts or unlike meshes happen to agree in a way that the search cannot see."""
    source, target = request.source, request.target
    even = all(end._is_even(dim) for end in (source, target) for dim in range(len(end.shape)))
    if (even and source.mesh == target.mesh) or not request.fixed_sizes:
        return None
    if (
        even
        and source.mesh._order == target.mesh._order
        and is_chain(boundaries(source.mesh) | boundaries(target.mesh))
    ):
        return None
    kind = Fill if target._terms > source._terms else Split if source.shape == target.shape else Reshape
    for steps in ([], [kind(source, target)]):
        with suppress(WrongPlanError):
            verify_steps(source, target, steps)
            return Found(steps, True, math.inf)
    return None


def _missing_operator(source: Layout, target: Layout, ops: Collection[str]) -> RedistError:
    if "relocate" not in ops and source.mesh.size >= target.mesh.size:
        return RedistError(
            "reaching other ranks needs the relocate operator; use ops='portable' or ops='all'"
        )
    return RedistError("reaching more ranks than the source has needs the exchange operator; use ops='all'")
