"""Turns the steps of a path's arcs, each written in its own view, into one plan."""

from __future__ import annotations

from collections.abc import Sequence

from redist.layout import Layout, block_count
from redist.ops import Exchange, Reshape, Split, Step, between


def joined_steps(source: Layout, target: Layout, steps: Sequence[Step]) -> list[Step]:
    """Steps that each start from the very layout that the last one left, with reshapes where views change."""
    joined: list[Step] = []
    now = source
    for step, following in zip(steps, [*steps[1:], None]):
        if _only_renames(step) and not isinstance(following, Exchange):  # whose rule counts on the mesh
            continue
        if step.source.shape != now.shape:
            joined.append(Reshape(now, step.source))
            now = step.source
        elif type(step) is Split and joined and type(joined[-1]) is Split:
            now = joined.pop().source
        joined.append(between(step, now, step.result))
        now = step.result
    if now.shape != target.shape:
        joined.append(Reshape(now, target))
    elif joined:
        joined[-1] = between(joined[-1], joined[-1].source, target)
    return joined


def _only_renames(step: Step) -> bool:
    cuts = [[block_count(end, axes) for axes in end.tensor_map] for end in (step.source, step.result)]
    return type(step) is Split and cuts[0] == cuts[1] and step.source.mesh.size == step.result.mesh.size
