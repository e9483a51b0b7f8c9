"""A split's examples and their features. Runs that share an encoder share those in the cache."""

import hashlib

import jax
import numpy as np

from protodiff_jax import hub, plugins
from protodiff_jax.cache import Store
from protodiff_jax.data.dataset import Split
from protodiff_jax.data.store import load_pixels
from protodiff_jax.errors import UserError
from protodiff_jax.hub.features import embed_split
from protodiff_jax.models.examples import Pool, batch_encoder, encoder_weights
from protodiff_jax.models.model import Weights
from protodiff_jax.models.plan import Data, Plan
from protodiff_jax.runtime import hosts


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


def pool_features(plan: Plan, weights: Weights, pool: Pool, label: str = "Encoding") -> np.ndarray:
    """The features of a pool's examples, under a finished stage's weights."""
    encode = batch_encoder(plan.encoder, weights, label)
    if not plan.encoder.learns:
        return encode(pool.values)
    plugin = plugins.REGISTERED.get(plan.encoder_name)
    code = plugin.digest if plugin else None
    digest = hashlib.sha256(repr((plan.data.pixels, plan.encoder, code)).encode())
    for array in jax.tree.leaves(encoder_weights(weights)):
        digest.update(np.asarray(array).tobytes())
    key = f"{pool.split.fingerprint} {pool.values.shape}".encode()
    with Store("features", digest.hexdigest()) as store:
        stored = store.get(key)
        # Hosts encode together, so if one lacks the features they all do.
        all_have = hosts.gather(np.array([stored is not None], np.int32)).all()
        if stored is None or not all_have:
            stored = np.asarray(encode(pool.values), "<f4").tobytes()
            store.put({key: stored})
    return np.frombuffer(stored, "<f4").reshape(len(pool.values), -1)


def describe_inputs(data: Data) -> str:
    """How a workdir prepares images. Saved classifiers hold its digest, so the text is fixed."""
    fields = f"size={data.store_size}, channels={data.channels}, invert={data.invert}"
    if data.stretch:
        fields += ", stretch=True"
    if data.resize:
        return f"(CroppedPixels({fields}, resize={data.resize}), {data.image_size})"
    return f"(Pixels({fields}), {data.image_size})"
