"""Look inside the cost model: formulas, the plans that lost, and costs over many settings."""

from redist.explore.crossing import Crossover, crossovers
from redist.explore.other_plans import Alternative, alternatives, frontier
from redist.explore.records import pair_costs, sweep
from redist.explore.symbolic import Formula, formula

__all__ = [
    "Alternative",
    "Crossover",
    "Formula",
    "alternatives",
    "crossovers",
    "formula",
    "frontier",
    "pair_costs",
    "sweep",
]
