"""Prices per-rank programs as the planner prices a plan: round by round, with all ranks in step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from redist.cost import Cluster, collective_traffic, pair_traffic


class Rounds:
    """The collectives and messages of each round. A round lasts as long as the slowest of them."""

    def __init__(self) -> None:
        self._groups: dict[tuple[int, str, int, int], list[Sequence[int]]] = defaultdict(list)
        self._messages: dict[int, list[tuple[int, int, int]]] = defaultdict(list)

    def add_collective(self, round_: int, op: str, ranks: Sequence[int], nbytes: int) -> None:
        self._groups[round_, op, len(ranks), nbytes].append(ranks)

    def add_message(self, round_: int, sender: int, receiver: int, nbytes: int) -> None:
        self._messages[round_].append((sender, receiver, nbytes))

    def seconds(self, cluster: Cluster) -> float:
        times: dict[int, list[float]] = defaultdict(list)
        for (round_, op, _, nbytes), groups in self._groups.items():
            traffic = collective_traffic(op, np.array(groups), nbytes, cluster.domains)
            times[round_].append(cluster.seconds(traffic))
        for round_, messages in self._messages.items():
            senders, receivers, sizes = map(np.array, zip(*messages))
            times[round_].append(cluster.seconds(pair_traffic(senders, receivers, sizes, cluster.domains)))
        return float(sum(map(max, times.values())))
