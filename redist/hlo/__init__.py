"""XLA programs: read them, audit their collectives, simplify all-reduces and propagate shardings."""

from redist.hlo.auditor import audit
from redist.hlo.interpreter import evaluate
from redist.hlo.module import Module
from redist.hlo.parser import load, parse
from redist.hlo.partitioner import partition, propagate
from redist.hlo.replication import agreeing_devices
from redist.hlo.sharding import to_layout, to_sharding
from redist.hlo.simplifier import simplify
from redist.hlo.unreduced import replicate_unreduced

__all__ = [
    "Module",
    "agreeing_devices",
    "audit",
    "evaluate",
    "load",
    "parse",
    "partition",
    "propagate",
    "replicate_unreduced",
    "simplify",
    "to_layout",
    "to_sharding",
]
