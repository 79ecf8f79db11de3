"""Chooses which copy of each piece is sent, where no symmetry does."""

from __future__ import annotations

import numpy as np

from redist.cost.traffic import level_between
from redist.layout.overlap import Overlap, expand
from redist.ops import Exchange, Transfers, can_list, overlap_of

MAX_CHOICES = 2**17  # pieces times copies


def choices(step: Exchange, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """For each piece that a rank lacks: its new position, a row of the holders' old ones, and its elements.

    None if there is nothing to choose, or more than `limit` options, or too many devices to list.
    """
    overlap = overlap_of(step)
    old, new = overlap.old, overlap.new
    if old.copies == 1 or not can_list(step) or overlap.fan.sum() * old.copies > limit:
        return None
    if any(blocks.shares_heads for blocks in old.blocks):  # a list could send a rank a head that it has
        return None
    receiver, tile, elements = overlap.needs(np.arange(len(new.ranks)))
    holders = old.holder[tile, new.term[receiver]]
    lacking = (holders != overlap.own[receiver, None]).all(1)
    return (receiver[lacking], holders[lacking], elements[lacking]) if lacking.any() else None


def balanced_exchange(step: Exchange, domains: tuple[int, ...]) -> Exchange | None:
    """The exchange with each piece sent by a nearest copy, and the load spread by min-cost flow."""
    found = choices(step, MAX_CHOICES)
    if found is None:
        return None
    sender = _spread(overlap_of(step), *found, domains)
    return Exchange(step.source, step.result, transfers=Transfers.between(overlap_of(step), sender, found[0]))


def _spread(
    overlap: Overlap,
    receiver: np.ndarray,
    holders: np.ndarray,
    elements: np.ndarray,
    domains: tuple[int, ...],
) -> np.ndarray:
    """One of its holders for each piece. Large pieces are placed first, one flow for each order of size."""
    levels = len(domains) + 1
    level = level_between(overlap.old.ranks[holders], overlap.new.ranks[receiver, None], domains)
    load = np.zeros(len(overlap.old.ranks) * levels)
    sender = np.zeros_like(receiver)
    magnitude = np.frexp(elements)[1]
    for size in np.unique(magnitude)[::-1]:
        pieces = np.flatnonzero(magnitude == size)
        piece, copy = np.nonzero(level[pieces] == level[pieces].min(1, keepdims=True))
        link = holders[pieces[piece], copy] * levels + level[pieces[piece], copy]
        chosen = link[_assign(piece, link, load / elements[pieces].max())]
        np.add.at(load, chosen, elements[pieces])
        sender[pieces] = chosen // levels
    return sender


def _assign(piece: np.ndarray, link: np.ndarray, load: np.ndarray) -> np.ndarray:
    """Which (piece, link) options to take: one for each piece, each further one on a link costing more."""
    from ortools.graph.python.min_cost_flow import SimpleMinCostFlow

    pieces = int(piece[-1]) + 1
    sink = pieces + len(load)
    turn, slot_link = expand(np.zeros(len(load), np.int64), np.bincount(link, minlength=len(load)))
    flow = SimpleMinCostFlow()
    arcs = flow.add_arcs_with_capacity_and_unit_cost(
        np.concatenate([piece, pieces + slot_link]),
        np.concatenate([pieces + link, np.full(len(turn), sink)]),
        np.ones(len(piece) + len(turn), np.int64),
        np.concatenate([np.zeros(len(piece)), 16 * (np.minimum(load[slot_link], 2**24) + turn)]).astype(
            np.int64
        ),
    )
    flow.set_nodes_supplies(np.append(np.arange(pieces), sink), np.append(np.ones(pieces, np.int64), -pieces))
    flow.solve()
    return flow.flows(arcs[: len(piece)]) > 0
