"""A model plan as a summary."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from redist.base.text import bytes_text, printable, seconds_text, table
from redist.layout import tensor_map_text
from redist.layout.notation import shape_text
from redist.model.groups import Group
from redist.model.models import MappedModel, ranks_of
from redist.model.moves import totals

if TYPE_CHECKING:
    from redist.model.plans import ModelPlan

_SHOWN_ROWS = 12


def model_text(plan: ModelPlan) -> str:
    groups, cost, limit = plan._groups, plan.cost, plan.staging_limit
    model = plan._model
    sources, targets = ranks_of(model._sources.values()), ranks_of(model._targets.values())
    head = (
        f"Model plan: {_counted(len(model._targets), 'tensor')}, "
        f"{bytes_text(sum(g.nbytes for g in groups))}, "
        f"from {_counted(len(sources), 'rank')} to {len(targets)}, modelled on {plan.cluster.name}"
    )
    figures = [
        ["time", seconds_text(cost.seconds), f"in {_counted(plan.rounds, 'round')}"],
        [
            "floor",
            seconds_text(plan.floor),
            f"the plan takes {cost.seconds / plan.floor:.2f}x" if plan.floor else "",
        ],
        ["sent", bytes_text(cost.bytes), ""],
        [
            "staging",
            bytes_text(cost.staging_bytes),
            "no limit" if limit is None else f"limit {bytes_text(limit)}",
        ],
    ]
    sent = totals(plan._moves.group, plan._moves.sent_bytes(groups), len(groups)).tolist()
    unused = [printable(f"Unused sources: {listing(plan.unused)}")] if plan.unused else []
    return "\n\n".join(
        [printable(head), table(figures, right=[1]), _tensor_table(model, groups, sent), *unused]
    )


def listing(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN_ROWS]) + f" and {len(names) - _SHOWN_ROWS:,} more" * (
        len(names) > _SHOWN_ROWS
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _tensor_table(model: MappedModel, groups: Sequence[Group], sent: Sequence[int]) -> str:
    """A row for the targets that are cut alike, on whichever ranks. Those that send most come first."""
    alike, nbytes, cut = defaultdict[Any, dict[str, None]](dict), Counter[Any](), cache(tensor_map_text)
    for group, total in zip(groups, sent):
        for item in group.items:
            piece, target = model._mapping.pieces[item.piece], model._targets[item.name]
            source = "the scales" if piece.is_scales else cut(model._sources[str(piece.source)])
            form = model._mapping.targets[item.name].dtype + shape_text(target.shape), source, cut(target)
            alike[form] |= {stored.buffer.partition("/")[2]: None for stored in item.targets}
            nbytes[form] += total // len(group.items)
    rows = [["tensors", "such as", "sent", "shape", "from", "to"]]
    for form, total in nbytes.most_common(_SHOWN_ROWS):
        rows.append([f"{len(alike[form]):,}", next(iter(alike[form])), bytes_text(total), *form])
    rest = [f"and {_counted(len(alike) - _SHOWN_ROWS, 'more kind')} of tensor"] * (len(alike) > _SHOWN_ROWS)
    return "\n".join([table(rows, right=[0, 2]), *rest])
