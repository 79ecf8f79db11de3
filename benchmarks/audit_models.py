"""Train steps with one place for a mistake, on a mesh of dp=2, tp=4.

Each takes `mistake`, a function that it applies to one activation in every layer.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

LAYERS = 2


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[:8]).reshape(2, 4), ("dp", "tp"))


def constrained(x, *spec):
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh(), P(*spec)))


def train_step(layer, weights, inputs, scan, remat):
    """Gradient descent on a stack of layers, lowered. Weights and inputs are (shape, spec) pairs."""

    def described(shape, spec):
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh(), P(*spec)))

    stacked = {name: described((LAYERS, *shape), (None, *spec)) for name, (shape, spec) in weights.items()}
    layer = jax.checkpoint(layer) if remat else layer

    def loss(stacked, x):
        if scan:
            x, _ = jax.lax.scan(lambda x, w: (layer(x, w), None), x, stacked)
        for n in range(0 if scan else LAYERS):
            x = layer(x, {name: stack[n] for name, stack in stacked.items()})
        return (x * x).mean()

    def step(stacked, x):
        return jax.tree.map(lambda w, g: w - 0.1 * g, stacked, jax.grad(loss)(stacked, x))

    shardings = {name: stack.sharding for name, stack in stacked.items()}
    return jax.jit(step, out_shardings=shardings).lower(stacked, described(*inputs))


def transformer(mistake, scan=True, remat=False):
    """Fully sharded and tensor parallel. The mistake meets the hidden [batch, time, width]."""

    def layer(x, w):
        q, k, v = (jnp.einsum("btd,dhk->bthk", x, w[name]) for name in "qkv")
        scores = jax.nn.softmax(jnp.einsum("bthk,bshk->bhts", q, k))
        x = x + jnp.einsum("bthk,hkd->btd", jnp.einsum("bhts,bshk->bthk", scores, v), w["o"])
        x = constrained(x, "dp")
        hidden = constrained(x @ w["up"], "dp", None, "tp")
        hidden = mistake(jax.nn.gelu(hidden))
        return constrained(x + hidden @ w["down"], "dp")

    weights = dict.fromkeys("qkv", ((1024, 8, 128), ("dp", "tp"))) | {
        "o": ((8, 128, 1024), ("tp", None, "dp")),
        "up": ((1024, 4096), ("dp", "tp")),
        "down": ((4096, 1024), ("tp", "dp")),
    }
    return train_step(layer, weights, ((8, 1024, 1024), ("dp",)), scan, remat)


def experts(mistake, scan=True, remat=False):
    """A mixture with its experts on tp. The mistake meets the hidden [batch, expert, slot, width]."""

    def layer(x, w):
        routes = jax.nn.softmax(jnp.einsum("btd,dec->btec", x, w["router"]), 1)
        tokens = constrained(jnp.einsum("btec,btd->becd", routes, x), "dp", "tp")
        hidden = constrained(jnp.einsum("becd,edf->becf", tokens, w["up"]), "dp", "tp")
        hidden = mistake(jax.nn.silu(hidden))
        tokens = constrained(jnp.einsum("becf,efd->becd", hidden, w["down"]), "dp", "tp")
        return constrained(x + jnp.einsum("btec,becd->btd", routes, tokens), "dp")

    weights = {"router": ((512, 8, 256), (None, "tp")), "up": ((8, 512, 2048), ("tp",))}
    weights["down"] = ((8, 2048, 512), ("tp",))
    return train_step(layer, weights, ((16, 1024, 512), ("dp",)), scan, remat)


def gated(mistake, scan=True, remat=False):
    """Data parallel over all devices, one example each. The mistake meets the gate [batch, time, width]."""

    def layer(x, w):
        gate = mistake(constrained(jnp.tanh(x @ w["gate"]), ("dp", "tp")))
        mixed = constrained(gate * (x @ w["up"]), ("dp", "tp"))
        return constrained(x + mixed @ w["down"], ("dp", "tp"))

    weights = {"gate": ((768, 3072), ()), "up": ((768, 3072), ()), "down": ((3072, 768), ())}
    return train_step(layer, weights, ((8, 1536, 768), (("dp", "tp"),)), scan, remat)
