"""A generator's memory of the training classes' means.

One example shows its class and its own accidents together. The part of it that resembles class
means is the likelier to be shared by the class, so what it recalls points towards the true mean.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from protodiff_jax.prototypes import IMPOSSIBLE, unit

# These give the three read-outs like lengths. The generator learns how much of each to take.
_BROAD_LENGTH = 0.3
_SHARPNESSES = (8.0, 20.0)


def recall(
    vanilla: Float[Array, "way slot dim"],
    memory: Float[Array, "classes slot dim"],
    forgotten: Bool[Array, " classes"] | None = None,
) -> Float[Array, "token way slot dim"]:
    """Three sums of the class means' directions, from a broad one to a narrow one.

    The weights are the cosines to the prototype, and two softmaxes of them. Directions are taken
    from the centre of the memory. Training must mark the task's own classes as `forgotten`: a
    test's classes are never in the memory.
    """
    centre = memory.mean(0)
    directions = unit(memory - centre)
    cosines = jnp.einsum("wsd,csd->wsc", unit(vanilla - centre), directions)
    kept = jnp.ones(len(memory), bool) if forgotten is None else ~forgotten
    weights = [_BROAD_LENGTH * unit(cosines * kept)] + [
        jax.nn.softmax(jnp.where(kept, sharpness * cosines, IMPOSSIBLE)) * kept
        for sharpness in _SHARPNESSES
    ]
    return jnp.einsum("twsc,csd->twsd", jnp.stack(weights), directions)


def blend_shifts(
    key: PRNGKeyArray, memory: Float[Array, "classes dim"], classes: Int[Array, " way"], most: float
) -> Float[Array, "way dim"]:
    """For each class, a shift of a random share, up to `most`, of the way to a random class.

    An encoder pushes the classes that it was trained on apart, so to them the other classes are
    only a source of error. An unseen class is a blend of them, and so is a shifted one.
    """
    partner_key, share_key = jax.random.split(key)
    partners = jax.random.randint(partner_key, classes.shape, 0, len(memory))
    shares = most * jax.random.uniform(share_key, (len(classes), 1))
    return jax.lax.stop_gradient(shares * (memory[partners] - memory[classes]))
