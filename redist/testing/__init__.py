"""Checks for anyone's resharding: operator lists, per-rank programs and black-box functions.

Hypothesis strategies are in `redist.testing.strategies`, which is loaded only when imported.
"""

from redist.testing.distributed import check_distributed
from redist.testing.functions import check_function
from redist.testing.programs import check_programs
from redist.testing.report import Report
from redist.testing.steps import check_steps

__all__ = ["Report", "check_distributed", "check_function", "check_programs", "check_steps"]
