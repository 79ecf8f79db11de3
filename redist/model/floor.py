"""A time that no plan for a model beats, from who holds and who wants each parcel."""

from __future__ import annotations

import numpy as np

from redist.cost import Cluster
from redist.cost.floor import busiest_edge, start_up_seconds
from redist.model.moves import RANK_BITS
from redist.model.parcels import Parcels


def model_floor(parcels: Parcels, cluster: Cluster) -> float:
    """One start-up, plus the time that the busiest rank or domain needs with all its links in use."""
    ranks, limits = parcels.ranks, cluster.limits
    if not len(ranks):
        return 0.0
    crossed, wire = busiest_edge(cluster, ranks, lambda size: _least_load(parcels, ranks, size))
    return 0.0 if crossed is None else start_up_seconds(limits, crossed, 1) + wire


def _least_load(parcels: Parcels, ranks: np.ndarray, size: int) -> float:
    """The bytes that some rank must send or receive across the edge of its run of `size` ranks."""
    domains, members = np.unique(ranks // size, return_counts=True)
    held, wanted = (
        np.unique(claims.parcel << RANK_BITS | np.searchsorted(domains, claims.rank // size))
        for claims in (parcels.held, parcels.wanted)
    )
    lacked, lacker = np.divmod(np.setdiff1d(wanted, held, assume_unique=True), 2**RANK_BITS)
    arriving = np.bincount(lacker, parcels.nbytes[lacked], len(domains)) / members

    # Whatever is lacked somewhere leaves one of the domains that hold it, and a sole holder has no choice.
    parcel, holder = np.divmod(held[np.isin(held >> RANK_BITS, lacked)], 2**RANK_BITS)
    sole = np.bincount(parcel)[parcel] == 1
    leaving = np.bincount(holder[sole], parcels.nbytes[parcel[sole]], len(domains)) / members
    shared = parcels.nbytes[np.unique(parcel)].sum() / max(1, members[np.unique(holder)].sum())
    return float(max(arriving.max(), leaving.max(), shared))
