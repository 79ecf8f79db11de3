"""What a search is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from redist.base.dtypes import ITEMSIZE
from redist.cost import Cluster, CostModel, load_cluster, step_seconds, step_traffic
from redist.layout import Layout
from redist.ops import Step


@dataclass(frozen=True)
class SearchProblem:
    """A problem of real sizes.

    Stand-ins for dynamic sizes are priced as if `weight` times as large, and have no `fixed_sizes`:
    their steps may not list boxes.
    """

    source: Layout
    target: Layout
    dtype: str
    model: CostModel
    ops: Collection[str]
    weight: float = 1.0
    fixed_sizes: bool = True

    @cached_property
    def cluster(self) -> Cluster:
        """A cost function says nothing of where ranks lie, so its candidates are those of a usual cluster."""
        return self.model if isinstance(self.model, Cluster) else load_cluster("reference")

    @cached_property
    def itemsize(self) -> float:
        return ITEMSIZE[self.dtype] * self.weight

    def seconds(self, steps: Sequence[Step]) -> float:
        cluster = self.cluster
        if cluster is not self.model:
            return sum([step_seconds(step, self.dtype, self.model) for step in steps])
        return sum([cluster.seconds(step_traffic(step, self.itemsize, cluster.domains)) for step in steps])


class SearchResult(NamedTuple):
    steps: list[Step] | None
    complete: bool  # no candidate was left untried for lack of work
    refused: float  # the smallest tile that was over the limit
