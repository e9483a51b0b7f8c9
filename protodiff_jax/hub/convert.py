"""From a PyTorch model's settings and tensors to our networks and their parameters."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from PIL import Image

from protodiff_jax.data.pixels import Pixels
from protodiff_jax.encoders.resnet import ResNet
from protodiff_jax.encoders.siglip import ImageTower, TextTower
from protodiff_jax.encoders.vit import Parameters, Transformer
from protodiff_jax.errors import UserError

Tensors = dict[str, np.ndarray]

_TIMM_RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}

# SigLIP's config.json leaves out the settings that have these values.
_SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
}
# Our name for each part of a block, and its names in ViT, DINOv2 and SigLIP checkpoints.
_BLOCK_PARTS = {
    "attention_norm": ("layernorm_before", "norm1", "layer_norm1"),
    "query": ("attention.attention.query", "self_attn.q_proj"),
    "key": ("attention.attention.key", "self_attn.k_proj"),
    "value": ("attention.attention.value", "self_attn.v_proj"),
    "attention_out": ("attention.output.dense", "self_attn.out_proj", "attention.out_proj"),
    "mlp_norm": ("layernorm_after", "norm2", "layer_norm2", "layernorm"),
    "mlp_in": ("intermediate.dense", "mlp.fc1"),
    "mlp_out": ("output.dense", "mlp.fc2"),
}


class Misfit(Exception):
    """The tensors do not have the shapes that the settings give."""


class Inputs(NamedTuple):
    """What a model takes: its pixels, less each channel's `mean` and over its `std`.

    Those are on a scale of 0 to 1.
    """

    pixels: Pixels
    mean: tuple[float, ...]
    std: tuple[float, ...]


def timm_inputs(settings: dict[str, Any]) -> Inputs:
    """From the `pretrained_cfg` of a timm model's config.json."""
    size = settings["input_size"][-1]
    resample = int(Image.Resampling[settings["interpolation"].upper()])
    pixels = Pixels(size, int(size / settings["crop_pct"]), resample=resample)
    return _checked_inputs(pixels, settings["mean"], settings["std"])


def transformers_inputs(settings: dict[str, Any]) -> Inputs:
    """From a preprocessor_config.json."""
    size = resize = _side(settings["size"])
    stretch = False
    if settings.get("do_center_crop"):
        size = _side(settings["crop_size"])
    elif settings.get("crop_pct") and size < 384:
        resize = int(size / settings["crop_pct"])
    else:
        stretch = True
    resample = settings.get("resample", int(Image.Resampling.BILINEAR))
    pixels = Pixels(size, resize, stretch, resample, rounds_margin=False)
    if not settings.get("do_normalize", True):
        return Inputs(pixels, (0.0,) * 3, (1.0,) * 3)
    return _checked_inputs(pixels, settings["image_mean"], settings["image_std"])


def _side(size: int | dict[str, int]) -> int:
    return (size.get("shortest_edge") or size["height"]) if isinstance(size, dict) else size


def _checked_inputs(pixels: Pixels, mean: list[float], std: list[float]) -> Inputs:
    if not (all(map(math.isfinite, (*mean, *std))) and all(std)):
        raise ValueError(f"the mean is {mean} and the standard deviation {std}")
    return Inputs(pixels, tuple(mean), tuple(std))


def image_network(config: dict[str, Any], model: str) -> ResNet | Transformer:
    """The network for images that a config.json describes."""
    family = config.get("model_type") or config.get("architecture")
    if family in _TIMM_RESNETS:
        depths, bottleneck = _TIMM_RESNETS[family]
        widths = tuple(width * (4 if bottleneck else 1) for width in (64, 128, 256, 512))
        return ResNet(depths, widths, bottleneck)
    if family == "resnet":
        _require(config, model, hidden_act="relu", downsample_in_first_stage=False)
        _require(config, model, downsample_in_bottleneck=False)
        depths, widths = tuple(config["depths"]), tuple(config["hidden_sizes"])
        return ResNet(depths, widths, config["layer_type"] != "basic", config["embedding_size"])
    if family in ("vit", "dinov2"):
        _require(config, model, hidden_act="gelu", use_swiglu_ffn=False, qkv_bias=True)
        return Transformer(*_transformer_settings(config))
    if family == "siglip":
        for tower in ("vision", "text"):
            _require(_tower(config, tower), model, hidden_act="gelu_pytorch_tanh")
        return ImageTower(*_transformer_settings(_tower(config, "vision")), tanh_gelu=True)
    raise UserError(
        f"{model} is a model of type {family!r}. Choose a dinov2, siglip, vit or resnet model, "
        f"or one of timm's {', '.join(_TIMM_RESNETS)}."
    )


def image_parameters(
    network: ResNet | Transformer, config: dict[str, Any], tensors: Tensors, size: int
) -> Parameters:
    """The network's parameters for images of `size` pixels. A classification head is left out."""
    prefix = r"^(vit|dinov2|resnet|vision_model)\."
    tensors = {re.sub(prefix, "", key): value for key, value in tensors.items()}
    if isinstance(network, ResNet):
        variables = unflatten_dict(_resnet_variables(tensors), sep="/")
        image = jax.ShapeDtypeStruct((1, size, size, 3), np.float32)
        expected = jax.eval_shape(network.init, jax.random.key(0), image)
        if jax.tree.map(np.shape, expected) != jax.tree.map(np.shape, variables):
            raise Misfit
        return variables
    grid, pixels = size // network.patch, 3 * network.patch**2
    if not isinstance(network, ImageTower):
        layer, positions = _reader(config, tensors), tensors["embeddings.position_embeddings"][0]
        return {
            "patches": layer("embeddings.patch_embeddings.projection", inputs=pixels),
            "class_token": tensors["embeddings.cls_token"].ravel(),
            "positions": np.concatenate([positions[:1], resize_positions(positions[1:], grid)]),
            "blocks": _blocks(config, tensors, "encoder.layer"),
            "norm": layer("layernorm"),
        }
    config = _tower(config, "vision")
    for kind in ("weight", "bias"):  # PyTorch's own attention keeps three layers in one tensor.
        thirds = np.split(tensors[f"head.attention.in_proj_{kind}"], 3)
        tensors |= {f"head.self_attn.{n}_proj.{kind}": thirds[i] for i, n in enumerate("qkv")}
    layer = _reader(config, tensors)
    head = _block(config, tensors, "head", [*_BLOCK_PARTS][1:])
    return {
        "patches": layer("embeddings.patch_embedding", inputs=pixels),
        "positions": resize_positions(tensors["embeddings.position_embedding.weight"], grid),
        "blocks": _blocks(config, tensors, "encoder.layers"),
        "norm": layer("post_layernorm"),
        "head": head | {"probe": tensors["head.probe"].ravel()},
    }


def text_tower(config: dict[str, Any], tensors: Tensors) -> tuple[TextTower, Parameters]:
    """SigLIP's network for texts, and its parameters."""
    config = _tower(config, "text")
    tensors = {key.removeprefix("text_model."): value for key, value in tensors.items()}
    layer, width = _reader(config, tensors), config["hidden_size"]
    return TextTower(*_transformer_settings(config), tanh_gelu=True), {
        "words": tensors["embeddings.token_embedding.weight"],
        "positions": tensors["embeddings.position_embedding.weight"],
        "blocks": _blocks(config, tensors, "encoder.layers"),
        "norm": layer("final_layer_norm"),
        "head": layer("head", inputs=width, outputs=config.get("projection_size") or width),
    }


def _tower(config: dict[str, Any], name: str) -> dict[str, Any]:
    return _SIGLIP | config.get(f"{name}_config", {})


def _transformer_settings(config: dict[str, Any]) -> tuple[int, int, float]:
    if config["hidden_size"] % config["num_attention_heads"]:
        raise ValueError("the heads do not divide the width")
    return config["patch_size"], config["num_attention_heads"], float(config["layer_norm_eps"])


def _require(config: dict[str, Any], model: str, **supported: object) -> None:
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise UserError(f"{model} has {key}={config[key]!r}. Choose a model with {value!r}.")


def _reader(config: dict[str, Any], tensors: Tensors) -> Callable[..., Tensors]:
    def layer(*names: str, inputs: int = 0, outputs: int = config["hidden_size"]) -> Tensors:
        """The weight and bias under one of the names: of a norm, unless it has `inputs`."""
        name = next((name for name in names if f"{name}.weight" in tensors), names[0])
        weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
        if (len(weight), weight.size, bias.shape) != (outputs, outputs * (inputs or 1), (outputs,)):
            raise Misfit
        return {"weight": weight.reshape(outputs, inputs) if inputs else weight, "bias": bias}

    return layer


def _blocks(config: dict[str, Any], tensors: Tensors, source: str) -> list[Parameters]:
    depths = range(config["num_hidden_layers"])
    return [_block(config, tensors, f"{source}.{depth}", [*_BLOCK_PARTS]) for depth in depths]


def _block(config: dict[str, Any], tensors: Tensors, source: str, parts: list[str]) -> Parameters:
    layer, width = _reader(config, tensors), config["hidden_size"]
    is_dino = config.get("model_type") == "dinov2"
    hidden = int(width * config["mlp_ratio"]) if is_dino else config["intermediate_size"]
    shapes = {"mlp_in": {"inputs": width, "outputs": hidden}, "mlp_out": {"inputs": hidden}}
    block = {
        part: layer(
            *(f"{source}.{name}" for name in _BLOCK_PARTS[part]),
            **shapes.get(part, {} if part.endswith("norm") else {"inputs": width}),
        )
        for part in parts
    }
    if is_dino:  # It scales each branch's output, which is the same as scaling its last layer.
        for place, part in enumerate(("attention_out", "mlp_out"), 1):
            scale = tensors[f"{source}.layer_scale{place}.lambda1"]
            block[part] = {kind: (array.T * scale).T for kind, array in block[part].items()}
    return block


def _resnet_variables(tensors: Tensors) -> Tensors:
    variables = {}
    for key, tensor in tensors.items():
        source, _, kind = key.rpartition(".")
        layer = _resnet_layer(source)
        if layer and tensor.ndim == 4:
            variables[f"params/{layer}_conv/kernel"] = tensor.transpose(2, 3, 1, 0)
        elif layer and kind in ("weight", "bias"):
            variables[f"params/{layer}_norm/{kind.replace('weight', 'scale')}"] = tensor
        elif layer and kind.startswith("running_"):
            variables[f"batch_stats/{layer}_norm/{kind.removeprefix('running_')}"] = tensor
    return variables


def _resnet_layer(source: str) -> str | None:
    """Our name for the convolution and norm pair that timm or transformers calls `source`."""
    if source in ("conv1", "bn1") or source.startswith("embedder."):
        return "stem"
    if found := re.match(r"layer(\d+)\.(\d+)\.(?:downsample|(?:conv|bn)(\d))", source):
        stage, block, place = found.groups()
        return f"stage{int(stage) - 1}_block{block}_{int(place) - 1 if place else 'shortcut'}"
    if found := re.match(r"encoder\.stages\.(\d+)\.layers\.(\d+)\.(?:layer\.)?(\w+)", source):
        return "stage{}_block{}_{}".format(*found.groups())
    return None


def resize_positions(positions: np.ndarray, grid: int) -> np.ndarray:
    """Position embeddings `[patch, dim]` of a square, resampled for `grid` × `grid` patches."""
    old = math.isqrt(len(positions))
    weights = _bicubic_weights(old, grid)
    square = positions.reshape(old, old, -1)
    return np.einsum("ah,bw,hwd->abd", weights, weights, square, optimize=True).reshape(grid**2, -1)


def _bicubic_weights(old: int, new: int) -> np.ndarray:
    """PyTorch's kernel, with a = −0.75 and clamped edges; `jax.image.resize` has a = −0.5."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    gap = np.abs(taps - centres)
    near = (1.25 * gap - 2.25) * gap**2 + 1
    far = -0.75 * (((gap - 5) * gap + 8) * gap - 4)
    weights = np.zeros((new, old), np.float32)
    rows = np.arange(new)[:, None]
    np.add.at(weights, (rows, taps.clip(0, old - 1)), np.where(gap <= 1, near, far))
    return weights
