"""What other packages may ask of a step. They are functions, since a step's own names are public."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from redist.layout import Layout, position_of
from redist.layout.overlap import Overlap
from redist.ops.collectives import Collective, Groups
from redist.ops.pipeline import Pipeline, Wiring
from redist.ops.step import Step
from redist.ops.transfers import Exchange, Flows, PointToPoint, Relocate, Transfers
from redist.program import SOURCE, TARGET, Buffer, Program


def lowered(step: Step, rank: int, dtype: str) -> Program:
    """A rank's program for a step, from its buffer SOURCE to TARGET."""
    ends = {SOURCE: step.source, TARGET: step.result}
    positions = {name: position_of(end.mesh, rank) for name, end in ends.items()}
    buffers = {
        name: Buffer(ends[name].local_shape(rank), dtype) for name in ends if positions[name] is not None
    }
    return step._program(buffers, *positions.values())


def ranks_of(step: Step) -> list[int]:
    return sorted({*step.source.mesh.ranks, *step.result.mesh.ranks})


def overlap_of(step: Step) -> Overlap:
    return step._overlap


def between(step: Step, source: Layout, result: Layout) -> Step:
    """The same step between layouts that differ only in their sizes or their spelling."""
    copy = object.__new__(type(step))
    copy.__dict__.update(step.__dict__, source=source, result=result)
    return copy


def wiring_keys(kind: type[Step]) -> tuple[str, ...]:
    return kind._saved_keys


def wiring_record(step: Step) -> dict[str, Any]:
    return step._saved()


def load_step(kind: type[Step], source: Layout, result: Layout, wiring: Mapping[str, Any]) -> Step:
    return kind._load(source, result, wiring)


def unlisted_groups(step: Collective) -> Groups | None:
    return step._groups if isinstance(step._groups, Groups) else None


def group_size(step: Collective) -> int:
    return step._members


def padded_elements(step: Collective) -> int:
    return step._padded


def flows_of(step: PointToPoint) -> Flows:
    return step._flows()


def relocate_suppliers(step: Relocate) -> np.ndarray:
    return step._suppliers()


def listed_transfers(step: Exchange) -> Transfers | None:
    """None where a rule chooses the senders."""
    return step._transfers


def rule_copy(step: Exchange, new: np.ndarray) -> np.ndarray:
    return step._chosen_copy(new)


def rule_supplier(step: Exchange, new: np.ndarray, tile: np.ndarray) -> np.ndarray:
    return step._supplier(new, tile)


def can_list(step: Exchange) -> bool:
    return step._can_list()


def pipeline_wiring(step: Pipeline) -> Wiring:
    return step._tables


def staged_elements(step: Pipeline) -> int:
    return step._staged()


def check_routes(step: Pipeline) -> int:
    """Follow every route, and return how many values they make."""
    return len(step._values)
