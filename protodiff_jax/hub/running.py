"""Runs a pretrained network, with little to compile first, and reads features from its layers.

A ResNet's layers are its stages' averages, `[image, dim]`. A transformer's are taken at half, three
quarters and all of its depth. Each is `[image, 2, dim]`: the class token, or SigLIP's pooled output
in the last, and the mean patch token.
"""

from collections.abc import Callable, Sequence
from typing import Any

import einops
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from protodiff_jax.data.pixels import PADDING
from protodiff_jax.encoders import readouts
from protodiff_jax.encoders.resnet import ResNet
from protodiff_jax.encoders.siglip import ImageTower, TextTower
from protodiff_jax.encoders.vit import Parameters, Transformer
from protodiff_jax.hub.convert import Inputs
from protodiff_jax.hub.embedder import Readout, side_by_side
from protodiff_jax.runtime import backend, sharding

Forward = Callable[[Parameters, Any], Any]
# Binds a function's first arguments. `sharding.on_workers` compiles it, and `partial` does not.
Compiler = Callable[..., Forward]


def image_forward(network: ResNet | Transformer, inputs: Inputs, compiled: Compiler) -> Forward:
    """From parameters and uint8 images to the layers. One compiled block serves every depth."""
    if isinstance(network, ResNet):
        return compiled(_stages, network, inputs)
    embed = compiled(_embed, network, inputs)
    block, summarise = compiled(network.block), compiled(network.summarise)
    finish = compiled(network.pool) if isinstance(network, ImageTower) else summarise

    def forward(parameters: Parameters, pixels: Array) -> list[Array]:
        ends, blocks = _ends_and_blocks(parameters)
        earlier = [(len(blocks) * quarters - 1) // 4 for quarters in (2, 3)]
        tokens, layers = embed(ends, pixels), []
        for depth, weights in enumerate(blocks):
            tokens = block(weights, tokens)
            layers += [summarise(ends, tokens) for _ in range(earlier.count(depth))]
        return [*layers, finish(ends, tokens)]

    return forward


def readouts_forward(network: Any, inputs: Inputs, compiled: Compiler) -> Forward:
    """From a transformer's parameters and uint8 images to `encoders.readouts`."""
    embed, block = compiled(_embed, network, inputs), compiled(network.block)
    read = compiled(_read_out, network)

    def forward(parameters: Parameters, pixels: Array) -> Array:
        ends, blocks = _ends_and_blocks(parameters)
        wanted = [(len(blocks) * quarter - 1) // 4 for quarter in (1, 2, 3, 4)]
        tokens, quarters = embed(ends, pixels), []
        for depth, weights in enumerate(blocks):
            tokens = block(weights, tokens)
            quarters += [tokens] * wanted.count(depth)
        return read(ends, (quarters, pixels))

    return forward


def _read_out(network: Transformer, ends: Parameters, found: tuple[list[Array], Array]) -> Array:
    quarters, pixels = found
    finish = network.pool if isinstance(network, ImageTower) else network.summarise
    pattern, side = "image (h p) (w q) channel -> image (h w)", network.patch
    shown = einops.reduce(pixels != PADDING, pattern, "any", p=side, q=side)
    patches = [network.norm(ends["norm"], tokens)[..., -shown.shape[1] :] for tokens in quarters]
    patches = [einops.rearrange(each, "dim image patch -> image patch dim") for each in patches]
    return readouts.read_out(finish(ends, quarters[-1])[:, 0], patches, shown)


def text_forward(tower: TextTower) -> Forward:
    """From parameters and texts' token numbers to their vectors."""
    parts = tower.look_up, tower.block, tower.pool
    look_up, block, pool = (sharding.on_workers(part, float32=True) for part in parts)

    def forward(parameters: Parameters, ids: Array) -> Array:
        ends, blocks = _ends_and_blocks(parameters)
        tokens = look_up(ends, ids)
        for weights in blocks:
            tokens = block(weights, tokens)
        return pool(ends, tokens)

    return forward


def batch_size(network: ResNet | Transformer, size: int, width: int, bfloat16: bool) -> int:
    """A power of two. A CPU is fastest while a batch's activations fit in its cache.

    Each batch reads all of the weights, so a wide transformer gains from a larger one, as does a
    narrow one that multiplies quickly.
    """
    if not backend.on_cpu():
        images_of_224 = 64
    elif isinstance(network, ResNet) or width > 512:
        images_of_224 = 4
    else:
        images_of_224 = 2 if bfloat16 else 1
    fitting = max(images_of_224 * 224**2 // size**2, 1)
    return min(2 ** (fitting.bit_length() - 1), 64)


def pooled(layers: Sequence[np.ndarray]) -> np.ndarray:
    """The model's own output."""
    return layers[-1][:, 0] if layers[-1].ndim == 3 else layers[-1]


def several_layers(layers: Sequence[np.ndarray]) -> np.ndarray:
    """The last layer, which knows objects, joined with earlier ones, which know texture and shape.

    From a ResNet it takes the last three stages. From a transformer it takes the model's own
    output, and then the three mean patch tokens. Each has the same length.
    """
    if layers[-1].ndim == 2:
        return side_by_side(layers[-3:])
    return side_by_side([pooled(layers), *(layer[:, 1] for layer in layers)])


READOUTS: dict[str, Callable[[Any], np.ndarray]] = {
    "pooled": pooled,
    "layers": several_layers,
    "readouts": lambda features: features,
}
# From the tuning sets of benchmarks/accuracy/practitioner_weighing.py.
_FIXED_WEIGHTS = {"subject": 0.5, "middle": 0.3, "texture": 0.15, "layout": 0.1, "rim": 0.1}


def named_readouts(dim: int) -> tuple[Readout, ...]:
    """Where each of `encoders.readouts` lies, for a transformer of this width."""
    found, start = [], 0
    for name, count in readouts.PARTS.items():
        found.append(Readout(name, start, start + count * dim, _FIXED_WEIGHTS[name]))
        start += count * dim
    return tuple(found)


def _stages(network: ResNet, inputs: Inputs, variables: Parameters, pixels: Array) -> Any:
    _, sown = network.apply(variables, _normalised(inputs, pixels), mutable="intermediates")
    return sown["intermediates"]["layers"]


def _embed(network: Transformer, inputs: Inputs, parameters: Parameters, pixels: Array) -> Array:
    return network.embed(parameters, _normalised(inputs, pixels))


def _normalised(inputs: Inputs, pixels: Array) -> Array:
    return (pixels / 255 - jnp.array(inputs.mean)) / jnp.array(inputs.std)


def _ends_and_blocks(parameters: Parameters) -> tuple[Parameters, list[Parameters]]:
    ends = dict(parameters)
    return ends, ends.pop("blocks")
