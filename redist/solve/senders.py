"""Chooses which copy of each piece is sent. Each way to choose gives a step, which the model prices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from redist.layout import Layout
from redist.layout.mesh import Digit
from redist.ops import Exchange, Relocate, Step, overlap_of
from redist.ops.transfers import round_robin_senders
from redist.solve.balancing import balanced_exchange, shared_exchange
from redist.solve.problem import SearchProblem

Rule = tuple[Digit, ...]


def choose_senders(
    before: Layout,
    after: Layout,
    problem: SearchProblem,
    *,
    whole_tiles: bool = False,
    rules: Iterable[Rule] = (),
    share_up_to: Iterable[int] = (),
) -> Step:
    """The quickest messages between two layouts with the same terms.

    `whole_tiles` says that a relocate would do. `rules` are worth trying where the pieces are too many
    to list. For each level in `share_up_to`, pieces may be cut, so that all copies out to there send a part.
    """
    ways = list(_ways(before, after, problem, whole_tiles, rules, share_up_to))
    return min(ways, key=lambda step: problem.seconds([step])) if len(ways) > 1 else ways[0]


def _ways(
    before: Layout,
    after: Layout,
    problem: SearchProblem,
    whole_tiles: bool,
    rules: Iterable[Rule],
    levels: Iterable[int],
) -> Iterator[Step]:
    only_way, cluster = Exchange(before, after), problem.cluster
    has_copies = overlap_of(only_way).old.copies > 1
    if whole_tiles:
        yield Relocate(before, after, domains=cluster.domains)
    if "exchange" not in problem.ops or not has_copies:
        yield from [only_way] * (not whole_tiles)
    elif problem.fixed_sizes and (balanced := balanced_exchange(only_way, cluster.domains)):
        yield balanced
        yield from filter(None, (shared_exchange(only_way, cluster, top) for top in levels))
    else:
        yield from (Exchange(before, after, rule) for rule in (*rules, round_robin_senders(before, after)))
