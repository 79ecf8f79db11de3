"""Run plans on JAX."""

from redist.jax.arrays import reshard
from redist.jax.layouts import to_layout, to_sharding

__all__ = ["reshard", "to_layout", "to_sharding"]
