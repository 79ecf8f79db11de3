"""Timings of one collective over a range of sizes, and what a cluster predicts for them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from redist.cost import Cluster, collective_traffic, pair_traffic
from redist.cost.traffic import GroupTraffic, PairTraffic

# From the names of nccl-tests to those of the operators.
OPS = {
    "all_gather": "concat",
    "all_reduce": "all_reduce",
    "alltoall": "permute",
    "reduce_scatter": "reduce_scatter",
    "sendrecv": "relocate",
}


class Sweep(NamedTuple):
    """`sizes` are the bytes of one rank's whole buffer; `hosts` counts the group's ranks on each host."""

    place: str
    collective: str
    hosts: tuple[int, ...]
    sizes: tuple[int, ...]
    seconds: tuple[float, ...]
    rise_weight: int = 0  # in a fit, the rise in time between the last two sizes counts as this many timings

    @property
    def shape(self) -> str:
        """As in 2 x 8: hosts, and ranks on each."""
        fewest, most = min(self.hosts), max(self.hosts)
        return f"{len(self.hosts)} x {most if fewest == most else f'{fewest}-{most}'}"


def modelled_seconds(cluster: Cluster, sweep: Sweep, node_size: int) -> np.ndarray:
    """Size by size, on hosts of `node_size` ranks."""
    unit = unit_traffic(sweep.collective, sweep.hosts, node_size, cluster.domains)
    return np.array([cluster.seconds(_scaled(unit, size)) for size in sweep.sizes])


def ratios(cluster: Cluster, sweep: Sweep, node_size: int) -> np.ndarray:
    """Modelled over measured time."""
    return modelled_seconds(cluster, sweep, node_size) / sweep.seconds


def median_error(all_ratios: Sequence[np.ndarray]) -> float:
    return float(np.median(abs(np.concatenate(all_ratios) - 1)))


@lru_cache(maxsize=256)
def unit_traffic(
    collective: str, hosts: tuple[int, ...], node_size: int, domains: tuple[int, ...]
) -> GroupTraffic | PairTraffic:
    """The traffic of a buffer of one byte."""
    ranks = np.concatenate([host * node_size + np.arange(count) for host, count in enumerate(hosts)])
    if collective == "sendrecv":
        return pair_traffic(ranks, np.roll(ranks, 1), np.ones(1), domains)
    return collective_traffic(OPS[collective], ranks[None], 1, domains)


def _scaled(unit: GroupTraffic | PairTraffic, size: int) -> GroupTraffic | PairTraffic:
    if isinstance(unit, GroupTraffic):
        return GroupTraffic(unit.op, size, unit.spreads)
    return unit._replace(loads=tuple([load * size for load in unit.loads]))
