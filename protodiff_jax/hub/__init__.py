"""Pretrained encoders: download, convert, load, and cache their features."""

from protodiff_jax.hub.embedder import Embedder
from protodiff_jax.hub.names import DEFAULT_ENCODER
from protodiff_jax.hub.pretrained import load_pretrained, pinned_name

__all__ = ["DEFAULT_ENCODER", "Embedder", "load_pretrained", "pinned_name"]
