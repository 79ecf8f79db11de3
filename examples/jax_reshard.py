"""Hand each device whole layers of a stack of weights, as the Muon optimizer needs, and back.

    python examples/jax_reshard.py

It uses all the devices that JAX finds; on a CPU, eight fake ones.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import redist
from redist.base.text import bytes_text
from redist.jax import reshard, to_layout


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    devices = jax.device_count()
    dp = math.gcd(devices, 2)
    mesh = jax.make_mesh((dp, devices // dp), ("dp", "tp"), (AxisType.Auto,) * 2)
    sharded = NamedSharding(mesh, P(None, "dp", "tp"))
    owned = NamedSharding(mesh, P(("dp", "tp")))

    shape = (devices, 256, 64 * devices)
    weights = jax.device_put(np.random.default_rng(0).normal(size=shape).astype(np.float32), sharded)
    # In the plan, `permute` is an all-to-all.
    print(redist.plan(to_layout(sharded, shape), to_layout(owned, shape), dtype="float32", ops="portable"))

    moved = reshard(weights, owned)
    print("\nmatches jax.device_put:", bool(jnp.array_equal(moved, jax.device_put(weights, owned))))

    @jax.jit
    def normalised(weights: jax.Array) -> jax.Array:
        layers = reshard(weights, owned, source=sharded)  # a tracer on Auto axes has no sharding
        return reshard(layers / jnp.linalg.norm(layers, axis=(1, 2), keepdims=True), sharded, source=owned)

    gradient = jax.grad(lambda weights: normalised(weights).sum())(weights)
    print("the gradient comes back as", gradient.sharding.spec)

    for name, move in [
        ("redist", lambda x: reshard(x, owned, source=sharded)),
        ("XLA", lambda x: jax.lax.with_sharding_constraint(x, owned)),
    ]:
        scratch = jax.jit(move).lower(weights).compile().memory_analysis().temp_size_in_bytes
        print(f"scratch memory on a device with {name}'s plan: {bytes_text(scratch)}")


if __name__ == "__main__":
    main()
