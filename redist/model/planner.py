"""Plans a whole model: parcels, then routes, then rounds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from redist.base.text import bytes_text, parse_size
from redist.cost import Cluster
from redist.errors import RedistError, shown
from redist.model.groups import Group, grouped
from redist.model.moves import MAX_ROUNDS, itemsizes
from redist.model.parcels import Parcels, parcels_of
from redist.model.plans import ModelPlan, checked_cluster
from redist.model.rounds import Schedule, within_limit
from redist.model.routes import candidate_routes

_NO_LIMIT = 2**62
_WORTHWHILE = 0.99  # more forwarding, or more rounds, must save 1% of the time


def plan_model(
    tensors: Mapping[str, Any], *, cluster: Any = "h100", staging_limit: int | str | None = "1GiB"
) -> ModelPlan:
    """One plan, in rounds, for all of `{name: (source, target, dtype)}`.

    `cluster` is a shipped profile's name or a TOML file. `staging_limit` is the most that any rank
    ever holds beyond its source and target tensors: bytes, a size such as "512MiB", or None.
    """
    groups, cluster = grouped(tensors), checked_cluster(cluster)
    limit = _checked_limit(staging_limit, groups)
    parcels = parcels_of(groups)
    room = min(limit or _NO_LIMIT, _NO_LIMIT)
    schedule, turns = _quickest(parcels, cluster, room)
    moves = within_limit(schedule.moves(turns, parcels, groups), groups, room)
    if moves.round.max(initial=0) >= MAX_ROUNDS:
        raise _too_small(room, 4 * room)
    return ModelPlan._made(groups, parcels.boxes, moves.in_order(), cluster, limit)


def _checked_limit(given: Any, groups: Sequence[Group]) -> int | None:
    if given is None:
        return None
    limit = parse_size(given) if isinstance(given, str) else given
    if isinstance(limit, bool) or not hasattr(limit, "__float__") or not 0 <= limit < math.inf:
        raise RedistError(f"staging_limit must be bytes, a size such as '1GiB', or None, not {shown(given)}")
    element = itemsizes(groups).max(initial=1)
    if limit < element:
        raise RedistError(f"a staging_limit of {int(limit)} bytes holds no element; give at least {element}")
    return int(limit)


def _quickest(parcels: Parcels, cluster: Cluster, limit: int) -> tuple[Schedule, int]:
    best, seconds, needed = None, math.inf, math.inf
    for routes in candidate_routes(parcels, cluster.domains):
        schedule = Schedule(routes, cluster)
        needed = min(needed, schedule.busiest / schedule.most_turns)
        for pace in schedule.paces(limit):
            if pace.seconds < seconds * _WORTHWHILE:
                best, seconds = (schedule, pace.turns), pace.seconds
    if best is None:
        raise _too_small(limit, needed * 8 / 7 + 1)  # up to an eighth is kept for rounding
    return best


def _too_small(limit: int, needed: float) -> RedistError:
    return RedistError(
        f"a staging_limit of {limit} bytes needs more rounds than a plan may have; "
        f"raise it to {bytes_text(2 ** math.ceil(math.log2(needed)))} or more"
    )
