"""Run plans on torch.distributed."""

from redist.torch.layouts import layout_of, to_device_mesh, to_layout, to_placements

__all__ = ["layout_of", "to_device_mesh", "to_layout", "to_placements"]
