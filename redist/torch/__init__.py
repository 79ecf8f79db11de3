"""Run plans on torch.distributed."""

from redist.torch.dtensor import redistribute
from redist.torch.layouts import layout_of, to_device_mesh, to_layout, to_placements
from redist.torch.model import transfer
from redist.torch.routing import enabled
from redist.torch.running import run
from redist.torch.tracing import trace
from redist.torch.weight_sync import WeightSync

__all__ = [
    "WeightSync",
    "enabled",
    "layout_of",
    "redistribute",
    "run",
    "to_device_mesh",
    "to_layout",
    "to_placements",
    "trace",
    "transfer",
]
