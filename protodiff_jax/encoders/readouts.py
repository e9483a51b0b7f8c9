"""Several read-outs of one pass through a vision transformer. Each suits another kind of task.

| Read-out | What it holds |
|---|---|
| subject | The model's own output |
| middle | The mean patch about the image's centre, at three quarters and all of the depth |
| texture | The mean patch at a quarter and half of the depth, and the patches' spread at half |
| layout | The mean patch of each quarter of the middle, at three quarters of the depth |
| rim | Each feature's peak outside the middle, at a quarter and all of the depth |

Saved classifiers hold these numbers, so a change needs another name for the read-outs.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from protodiff_jax.prototypes import unit

# How many of the model's vectors each read-out has, and its share of the joined vector's length².
PARTS = {"subject": 1, "middle": 2, "texture": 3, "layout": 4, "rim": 2}
_SHARES = {"subject": 0.25, "middle": 0.35, "texture": 0.15, "layout": 0.2, "rim": 0.05}
# The widths of Gaussian windows, and the quarters' offset, as shares of the image's side.
_MIDDLE, _QUARTER, _OFFSET = 0.16, 0.1, 0.14


def read_out(
    output: Float[Array, "image dim"],
    quarters: Sequence[Float[Array, "image patch dim"]],
    shown: Bool[Array, "image patch"],
) -> Float[Array, "image feature"]:
    """The read-outs side by side, as one vector of length 1.

    Args:
      output: the model's own.
      quarters: the patch tokens after each quarter of the depth, through the final norm.
      shown: the patches that show some of the image, and not only padding.
    """
    side = round(shown.shape[1] ** 0.5)
    steps = (np.arange(side, dtype=np.float32) + 0.5) / side - 0.5
    down, across = np.repeat(steps, side), np.tile(steps, side)
    counts = jnp.where(shown, 1.0, 1e-6)  # An image may be all of the padding's colour.

    def mean(tokens: Array, window: np.ndarray | float = 1.0) -> Array:
        weights = counts * window
        return jnp.einsum("ip,ipd->id", weights / weights.sum(1, keepdims=True), tokens)

    def around(y: float, x: float, width: float) -> np.ndarray:
        return np.exp(-((down - y) ** 2 + (across - x) ** 2) / (2 * width**2))

    first, second, third, last = quarters
    halfway = mean(second)
    spread = jnp.sqrt(mean(jnp.square(second - halfway[:, None])) + 1e-12)
    corners = [(y, x) for y in (-_OFFSET, _OFFSET) for x in (-_OFFSET, _OFFSET)]
    outer = counts * (np.maximum(np.abs(down), np.abs(across)) >= 0.25)
    found = {
        "subject": [output],
        "middle": [mean(tokens, around(0, 0, _MIDDLE)) for tokens in (third, last)],
        "texture": [mean(first), halfway, spread],
        "layout": [mean(third, around(y, x, _QUARTER)) for y, x in corners],
        "rim": [(tokens * outer[..., None]).max(1) for tokens in (first, last)],
    }
    pieces = [
        unit(vector) * (_SHARES[name] / count) ** 0.5
        for name, count in PARTS.items()
        for vector in found[name]
    ]
    return jnp.concatenate(pieces, axis=1)
