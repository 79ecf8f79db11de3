"""The opt-in check that all ranks are about to do the same thing."""

from __future__ import annotations

import hashlib
from collections import defaultdict

import torch
import torch.distributed as dist

from redist.errors import RedistError
from redist.torch.groups import Ranks, group_of


def check_agreement(description: str, fault: RedistError | None, ranks: Ranks, wire: torch.device) -> None:
    """Raise on all of `ranks` if their descriptions differ, or if any has a fault."""
    report = [fault is not None, *hashlib.sha256(description.encode()).digest()[:15]]
    mine = torch.tensor(report, dtype=torch.uint8, device=wire)
    reports = mine.new_empty(len(ranks) * len(report))
    dist.all_gather_single(reports, mine, group_of(ranks, wire))
    parties, faulty = defaultdict(list), []
    for rank, (has_fault, *digest) in zip(ranks, reports.view(len(ranks), -1).tolist()):
        parties[bytes(digest)].append(rank)
        faulty += [rank] * has_fault
    if len(parties) > 1:
        raise RedistError(
            f"the ranks disagree on the plan: {' against '.join(map(str, parties.values()))}; "
            "give all the same layouts, shape, dtype and planning options"
        ) from fault
    if fault:
        raise fault
    if faulty:
        raise RedistError(f"nothing was sent, as the ranks {faulty} have bad input; their errors say why")
