"""A split's examples and their features. Runs that share an encoder share those in the cache."""

import contextlib
import hashlib

import jax
import numpy as np

from protodiff_jax import hub, plugins
from protodiff_jax.cache import cache_entry
from protodiff_jax.data.dataset import Split
from protodiff_jax.data.store import load_pixels
from protodiff_jax.errors import UserError
from protodiff_jax.files import atomic_path
from protodiff_jax.hub.features import embed_split
from protodiff_jax.models.examples import Pool, batch_encoder
from protodiff_jax.models.model import Weights
from protodiff_jax.models.plan import Plan
from protodiff_jax.runtime import hosts

# Part of every file's name. Raise it when the same weights would give other features.
FORMAT = 2


def load_examples(plan: Plan, split: Split) -> np.ndarray:
    """What the plan's own encoder reads: pixels, vectors, or a pretrained model's features."""
    name = plan.encoder_name
    if plan.takes_vectors != (split.vectors is not None):
        cure = (
            "images. Give vectors, or choose an image encoder."
            if split.vectors is None
            else "vectors. Give images, or choose the encoder `identity`."
        )
        raise UserError(f"The encoder {name} cannot read the {split.name} split's {cure}")
    if split.vectors is not None:
        return np.asarray(split.vectors, np.float32)
    if plan.pretrained:
        return embed_split(hub.load_pretrained(name), split)
    return load_pixels(split, plan.data.pixels)


def pool_features(plan: Plan, weights: Weights, pool: Pool) -> np.ndarray:
    """The features of a pool's examples, under a finished stage's weights."""
    encode = batch_encoder(plan.encoder, weights)
    if not plan.encoder.learns:
        return encode(pool.values)
    plugin = plugins.REGISTERED.get(plan.encoder_name)
    source = pool.split.fingerprint, pool.values.shape, plan.data.pixels, plan.encoder
    digest = hashlib.sha256(repr((source, plugin and plugin.digest)).encode())
    for array in jax.tree.leaves(
        (weights.get("params", {}).get("encoder"), weights.get("statistics"))
    ):
        digest.update(np.asarray(array).tobytes())
    path = cache_entry("frozen", f"v{FORMAT}-{digest.hexdigest()[:32]}.npy")
    stored = None
    with contextlib.suppress(OSError, ValueError, EOFError):  # Missing or damaged: made again.
        stored = np.load(path)
    # Hosts encode together, so if one lacks the file they all do.
    if hosts.gather(np.array([stored is not None], np.int32)).all() and stored is not None:
        return stored
    features = encode(pool.values)
    with atomic_path(path) as scratch:
        np.save(scratch, features)
    return features
