"""Reshards JAX arrays: finds the source, plans, and wraps the plan in `shard_map`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, use_abstract_mesh

from redist.errors import RedistError, located, shown
from redist.jax.layouts import check_even, to_layout
from redist.jax.program import tile_function
from redist.planner import plan
from redist.plans import Plan

Sharding = NamedSharding | PartitionSpec


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Request:
    source: Any
    target: Any
    cluster: Any
    memory_limit: Any


def reshard(
    x: jax.Array,
    target_sharding: Sharding,
    source: Sharding | None = None,
    *,
    cluster: Any = "h100",
    memory_limit: int | str | None = "auto",
) -> jax.Array:
    """`x` under `target_sharding`, moved by redist's cheapest portable plan. Works under jit, grad and vmap.

    `source` is the sharding of `x`, needed only where a tracer lacks it: on a mesh with Auto axes.
    Either may be a PartitionSpec on the other's mesh. `cluster` and `memory_limit` go to `redist.plan`.
    """
    if not isinstance(x, jax.Array):
        raise RedistError(f"x must be one jax.Array, not {shown(x)}; place it with jax.device_put first")
    for name, given in (
        ("target_sharding", target_sharding),
        ("source", PartitionSpec() if source is None else source),
    ):
        if not isinstance(given, Sharding):
            raise RedistError(
                f"{name} must be a NamedSharding or a PartitionSpec, not {shown(given)}; "
                "redist.jax.to_sharding converts a Layout"
            )
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise RedistError("reshard takes whole arrays; call it outside shard_map")
    return _reshard(_Request(source, target_sharding, cluster, memory_limit), x)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reshard(request: _Request, x: jax.Array) -> jax.Array:
    return _move(_completed(request, x), x)


def _forward(request: _Request, x: jax.Array) -> tuple[jax.Array, _Request]:
    # Completed here and not in `reshard`, because under an eager `grad` only here is `x` a real array.
    request = _completed(request, x)
    return _reshard(request, x), request


def _backward(_: _Request, request: _Request, cotangent: jax.Array) -> tuple[jax.Array]:
    """Resharding leaves the value as it is, so its transpose is the cheapest plan for the way back."""
    source, target = (end.update(spec=end.spec.to_ct_spec()) for end in (request.target, request.source))
    return (_reshard(replace(request, source=source, target=target), cotangent),)


_reshard.defvjp(_forward, _backward)


def _completed(request: _Request, x: jax.Array) -> _Request:
    """The request with a NamedSharding at both ends, on meshes with devices if either has them."""
    source, target, traced = request.source, request.target, isinstance(x, jax.core.Tracer)
    own = jax.typeof(x).sharding if traced else x.sharding
    mesh = own.mesh if isinstance(own, NamedSharding) and not own.mesh.empty else None
    if mesh and (not traced or (source is None and mesh.are_all_axes_explicit)):
        source = own
    if source is None:
        raise RedistError(
            "a traced array does not know its sharding unless all its mesh's axes are Explicit; pass source="
            if traced
            else f"x is on no mesh, but has {shown(own)}; place it with jax.device_put first"
        )
    mesh = next((end.mesh for end in (source, target) if isinstance(end, NamedSharding)), mesh)
    if mesh is None:
        raise RedistError("neither end names a mesh; pass a NamedSharding for one of them")
    source, target = (
        end if isinstance(end, NamedSharding) else NamedSharding(mesh, end) for end in (source, target)
    )
    if source.mesh.size != target.mesh.size:
        raise _other_devices()
    return replace(
        request, source=_with_devices(source, target.mesh), target=_with_devices(target, source.mesh)
    )


def _with_devices(sharding: NamedSharding, other: Mesh | AbstractMesh) -> NamedSharding:
    """Within one computation, all meshes list the same devices in the same order."""
    mesh = sharding.mesh
    if isinstance(mesh, Mesh) or not isinstance(other, Mesh):
        return sharding
    devices = other.devices.reshape(mesh.axis_sizes)
    return sharding.update(mesh=Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types))


def _other_devices() -> RedistError:
    return RedistError(
        "the two meshes have different devices, which shard_map cannot join; use jax.device_put"
    )


def _move(request: _Request, x: jax.Array) -> jax.Array:
    source, target = request.source, request.target
    ends = []
    for name, sharding in (("source", source), ("target", target)):
        with located(name):
            ends.append(to_layout(sharding, x.shape))
            check_even(ends[-1])
    before, after = (end.mesh.ranks for end in ends)
    if set(before) != set(after):
        raise _other_devices()
    chosen = plan(
        *ends, dtype=x.dtype, cluster=request.cluster, ops="portable", memory_limit=request.memory_limit
    )
    run, traced = _compiled(chosen, source, target), isinstance(x, jax.core.Tracer)
    if before == after:
        return _batchable(run, request)(x) if traced else run(x)
    if traced:
        raise RedistError(
            "the two meshes list their devices in different orders, which one traced computation "
            "cannot do; reshard outside jit"
        )
    with jax.core.eval_context(), jax.set_mesh(source.mesh):
        shards = run(x).addressable_shards
    with jax.core.eval_context(), jax.set_mesh(None):
        tiles = [shard.data if x.ndim else shard.data[0] for shard in shards]
    return jax.make_array_from_single_device_arrays(x.shape, target, tiles)


def _batchable(run: Callable[[jax.Array], jax.Array], request: _Request) -> Callable[[jax.Array], jax.Array]:
    """Under vmap, plan the batch as one array: JAX cannot batch collectives that list their groups."""

    def run_batch(size: int, is_batched: Any, batch: jax.Array) -> tuple[jax.Array, bool]:
        source, target = (
            end.update(spec=end.spec.update(partitions=(None, *end.spec.partitions)))
            for end in (request.source, request.target)
        )
        return _reshard(replace(request, source=source, target=target), batch), True

    batchable = jax.custom_batching.custom_vmap(run)
    batchable.def_vmap(run_batch)
    return batchable


@lru_cache(maxsize=1024)
def _compiled(chosen: Plan, source: NamedSharding, target: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    """The plan as a jitted function. If the devices change order, it returns the new tiles end to end."""
    chosen.verify()
    run = tile_function(chosen, source.mesh.axis_names)
    if source.mesh == target.mesh:
        return jax.jit(_per_tile(run, source, target.spec), out_shardings=target)
    # One shard_map has one mesh. The tiles laid end to end are an array that any mesh can describe.
    leave = _per_tile(lambda tile: jnp.atleast_1d(run(tile)), source, _end_to_end(source.mesh).spec)
    if chosen.source.mesh.ranks != chosen.target.mesh.ranks:
        return jax.jit(leave)
    shape = chosen.target.local_shape(chosen.target.mesh.ranks[0])
    enter = _per_tile(lambda tile: tile.reshape(shape), _end_to_end(target.mesh), target.spec)
    explicit = target.mesh.abstract_mesh.update_axis_types(
        dict.fromkeys(target.mesh.axis_names, AxisType.Explicit)
    )

    def across_meshes(x: jax.Array) -> jax.Array:
        tiles = leave(x)
        with use_abstract_mesh(explicit):
            tiles = jax.reshard(tiles, _end_to_end(explicit))  # changes its type, and moves nothing
        return enter(tiles)

    return jax.jit(across_meshes, out_shardings=target)


def _end_to_end(mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def _per_tile(
    function: Callable[[jax.Array], jax.Array], source: NamedSharding, result: PartitionSpec
) -> Callable[[jax.Array], jax.Array]:
    # JAX cannot follow which tiles are copies through `axis_index_groups`; the verifier has proved it.
    mapped = jax.shard_map(
        function, mesh=source.mesh, in_specs=source.spec, out_specs=result, check_vma=False
    )

    def redist_reshard(x: jax.Array) -> jax.Array:
        with use_abstract_mesh(source.mesh.abstract_mesh):
            return mapped(x)

    return redist_reshard
