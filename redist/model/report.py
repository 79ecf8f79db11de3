"""A model plan as a summary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from redist.base.text import bytes_text, printable, seconds_text, table
from redist.layout import tensor_map_text
from redist.layout.notation import shape_text
from redist.model.groups import Group, ranks_of
from redist.model.moves import totals

if TYPE_CHECKING:
    from redist.model.plans import ModelPlan

_SHOWN_ROWS = 12


def model_text(plan: ModelPlan) -> str:
    groups, cost, limit = plan._groups, plan.cost, plan.staging_limit
    sources, targets = ranks_of(g.source for g in groups), ranks_of(g.target for g in groups)
    head = (
        f"Model plan: {_counted(len(plan.tensors), 'tensor')}, {bytes_text(sum(g.nbytes for g in groups))}, "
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
    return "\n\n".join([printable(head), table(figures, right=[1]), _tensor_table(groups, sent)])


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _tensor_table(groups: Sequence[Group], sent: Sequence[int]) -> str:
    """A row for the tensors that are cut alike, on whichever ranks. Those that send most come first."""
    alike = defaultdict(list)
    for number, (_, source, target, dtype) in enumerate(groups):
        alike[dtype + shape_text(source.shape), tensor_map_text(source), tensor_map_text(target)].append(
            number
        )
    by_bytes = sorted(alike.items(), key=lambda item: -sum(sent[number] for number in item[1]))
    rows = [["tensors", "such as", "sent", "shape", "from", "to"]]
    for form, numbers in by_bytes[:_SHOWN_ROWS]:
        count, nbytes = sum(len(groups[n].names) for n in numbers), sum(sent[n] for n in numbers)
        rows.append([f"{count:,}", groups[numbers[0]].names[0], bytes_text(nbytes), *form])
    rest = [f"and {_counted(len(alike) - _SHOWN_ROWS, 'more kind')} of tensor"] * (len(alike) > _SHOWN_ROWS)
    return "\n".join([table(rows, right=[0, 2]), *rest])
