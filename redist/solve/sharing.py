"""Shares each piece of an exchange among its copies by linear programming.

Whole pieces from the nearest copy are best while start-up matters. For large tensors two more moves
pay: cutting a piece so that several copies each send a part, and fetching some of it from further
away, over links that would otherwise idle.
"""

from __future__ import annotations

import numpy as np

from redist.cost import Cluster
from redist.cost.traffic import level_between
from redist.layout import Layout
from redist.ops import Exchange, Transfers, overlap_of
from redist.solve.senders import choices

MAX_CHOICES = 2**11  # pieces times copies
_PARTS = 1024  # shares are rounded to this many parts, so that the solver's last bits do not matter


def shared_exchange(before: Layout, after: Layout, cluster: Cluster, top: int) -> Exchange | None:
    """The exchange whose busiest link is least busy, using levels up to `top`; None if out of reach."""
    step = Exchange(before, after)
    found = choices(step, MAX_CHOICES)
    if found is None or not before.shape:  # a scalar cannot be cut
        return None
    overlap, (receiver, holders, elements) = overlap_of(step), found
    senders, receivers = overlap.old.ranks[holders], overlap.new.ranks[receiver]
    level = level_between(senders, receivers[:, None], cluster.domains)
    if (level.min(1) > top).any():
        return None
    seconds = (elements / elements.max())[:, None] / np.array(cluster.limits.bandwidths)[level]
    share = _solve(senders, receivers, level, np.where(level <= top, seconds / seconds.min(1).max(), np.inf))

    piece, start, shape = overlap.boxes(holders[:, 0], receiver)
    longest = shape.argmax(1)
    length = shape[np.arange(len(piece)), longest]
    ends = np.rint(share.cumsum(1) * _PARTS).astype(np.int64)[piece]
    ends = length[:, None] // _PARTS * ends + length[:, None] % _PARTS * ends // _PARTS
    widths = np.diff(ends, prepend=0)
    box, copy = np.nonzero(widths)
    start, shape, rows = start[box], shape[box], np.arange(len(box))
    start[rows, longest[box]] += (ends - widths)[box, copy]
    shape[rows, longest[box]] = widths[box, copy]
    return Exchange(
        before, after, transfers=Transfers(senders[piece[box], copy], receivers[piece[box]], start, shape)
    )


def _solve(senders: np.ndarray, receivers: np.ndarray, level: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The share of each piece (a row) that each copy (a column) sends."""
    from ortools.linear_solver.pywraplp import Solver

    solver = Solver.CreateSolver("GLOP")
    busiest, objective = solver.NumVar(0, solver.infinity(), ""), solver.Objective()
    objective.SetCoefficient(busiest, 1)
    wholes = [solver.Constraint(1, 1) for _ in receivers]
    links, variables = {}, {}
    for piece, copy in np.argwhere(seconds < np.inf).tolist():
        share = variables[piece, copy] = solver.NumVar(0, 1, "")
        wholes[piece].SetCoefficient(share, 1)
        at, time = int(level[piece, copy]), float(seconds[piece, copy])
        objective.SetCoefficient(share, 1e-4 * time / len(receivers))  # no needless trips over slow links
        for link in (("out", senders[piece, copy], at), ("in", receivers[piece], at)):
            if link not in links:
                links[link] = solver.Constraint(-solver.infinity(), 0)
                links[link].SetCoefficient(busiest, -1)
            links[link].SetCoefficient(share, time)
    solver.Solve()
    shares = np.zeros(seconds.shape)
    for option, variable in variables.items():
        shares[option] = max(0.0, variable.solution_value())
    return shares / shares.sum(1, keepdims=True)
