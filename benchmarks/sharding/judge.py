"""Compiles a step under some shardings, and takes XLA's word for what it costs."""

from __future__ import annotations

import math
import resource
import time
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from benchmarks.sharding.models import Model, llama3_70b
from redist import hlo
from redist.jax import choose_shardings


class Verdict(NamedTuple):
    seconds: float  # of communication, by the audit
    flops: float  # of one device
    memory: int  # arguments plus temporaries


def verdict(
    step: Any, arguments: Any, in_shardings: Any, out_shardings: Any, cluster: str = "h100"
) -> Verdict:
    jitted = jax.jit(step, in_shardings=in_shardings, out_shardings=out_shardings, donate_argnums=0)
    compiled = jitted.lower(*arguments).compile()
    memory = compiled.memory_analysis()
    return Verdict(
        hlo.audit(compiled, cluster=cluster).seconds,
        compiled.cost_analysis()["flops"],
        memory.argument_size_in_bytes + memory.temp_size_in_bytes,
    )


def chosen(model: Model, mesh: Any, limit: int | None, cluster: str = "h100") -> Verdict:
    arguments = model.arguments()
    choice = choose_shardings(
        model.step(), *arguments, mesh=mesh, cluster=cluster, memory_limit=limit, donate_argnums=0
    )
    return verdict(choice.function, arguments, choice.in_shardings, choice.out_shardings, cluster)


def by_hand(model: Model, mesh: Any, cluster: str = "h100") -> dict[str, Verdict]:
    """The usual schemes, with the activations constrained as their authors would."""
    both = mesh.axis_names
    schemes = {"DP": (both, (), ()), "FSDP": (both, both, ()), "FSDP+TP": (both[:1], both[:1], both[1:])}
    return {name: _scheme(model, mesh, cluster, *axes) for name, axes in schemes.items()}


def _scheme(model: Model, mesh: Any, cluster: str, batch: Any, fsdp: Any, tensor: Any) -> Verdict:
    def sharding(shape: tuple[int, ...], cuts: dict[int | None, tuple[str, ...]]) -> NamedSharding:
        """A dimension that its axes do not divide stays whole."""
        wished = [(size, cuts.get(dim, ())) for dim, size in enumerate(shape)]
        entries = [
            axes if size % math.prod(mesh.shape[a] for a in axes) == 0 else () for size, axes in wished
        ]
        return NamedSharding(mesh, PartitionSpec(*(axes or None for axes in entries)))

    def mark(x: Any, dim: int | None = None) -> Any:
        return jax.lax.with_sharding_constraint(x, sharding(x.shape, {0: batch, dim: tensor}))

    weights = {name: sharding(shape, {a: fsdp, b: tensor}) for name, (shape, a, b) in model.weights.items()}
    state, data = (weights,) * 3, jax.tree.map(lambda x: sharding(x.shape, {0: batch}), model.batch)
    return verdict(model.step(mark), model.arguments(), (state, data), (state, sharding((), {})), cluster)


def timed_70b(scan: bool, sizes: Any) -> tuple[str, str, str]:
    """The seconds and gigabytes that choosing takes, and the modelled seconds of the step."""
    model = llama3_70b(batch=256, scan=scan)
    mesh = sizes if isinstance(sizes, int) else AbstractMesh(sizes, tuple("xyz"[: len(sizes)]))
    start = time.perf_counter()
    choice = choose_shardings(
        model.step(), *model.arguments(), mesh=mesh, memory_limit="80GB", donate_argnums=0
    )
    seconds, kilobytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{seconds:.1f}", f"{kilobytes / 1e6:.2f}", f"{choice.seconds:.2f}"
