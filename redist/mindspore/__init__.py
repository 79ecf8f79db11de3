"""MindSpore's redistribution interface over redist's layouts and planners. MindSpore itself is not needed."""

from redist.mindspore.cost import compute_cost, cost_function
from redist.mindspore.inferer import RedistributionOperatorInfer
from redist.mindspore.layouts import to_layout
from redist.mindspore.raw import to_programs
from redist.mindspore.strategy_files import read_strategy_file
from redist.mindspore.transform import transform_tensor_sharding

__all__ = [
    "RedistributionOperatorInfer",
    "compute_cost",
    "cost_function",
    "read_strategy_file",
    "to_layout",
    "to_programs",
    "transform_tensor_sharding",
]
