"""Run plans on JAX, and choose a step's shardings."""

from redist.jax.arrays import reshard
from redist.jax.chooser import choose_shardings
from redist.jax.layouts import to_layout, to_sharding

__all__ = ["choose_shardings", "reshard", "to_layout", "to_sharding"]
