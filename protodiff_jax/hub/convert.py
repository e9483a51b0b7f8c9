"""From a PyTorch model's settings and tensors to a Flax module and its variables."""

import math
import re
from typing import Any

import einops
import flax.linen as nn
import numpy as np
from flax.traverse_util import unflatten_dict

from protodiff_jax.encoders.resnet import ResNet
from protodiff_jax.encoders.vit import ViT
from protodiff_jax.errors import UserError

Tensors = dict[str, np.ndarray]

_TIMM_RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}

# Our name for each part of a block, and its names in ViT and DINOv2 checkpoints.
_BLOCK_PARTS = {
    "attention_norm": ("layernorm_before", "norm1"),
    "query": ("attention.attention.query",),
    "key": ("attention.attention.key",),
    "value": ("attention.attention.value",),
    "attention_out": ("attention.output.dense",),
    "mlp_norm": ("layernorm_after", "norm2"),
    "mlp_in": ("intermediate.dense", "mlp.fc1"),
    "mlp_out": ("output.dense", "mlp.fc2"),
}


def build_module(config: dict[str, Any], model: str) -> nn.Module:
    """The network that a config.json describes."""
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
        width, is_dino = config["hidden_size"], family == "dinov2"
        return ViT(
            patch=config["patch_size"],
            width=width,
            depth=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            mlp_width=int(width * config["mlp_ratio"]) if is_dino else config["intermediate_size"],
            layer_scale=is_dino,
            epsilon=config["layer_norm_eps"],
        )
    raise UserError(
        f"{model} is a model of type {family!r}. Choose a dinov2, vit or resnet model, "
        f"or one of timm's {', '.join(_TIMM_RESNETS)}."
    )


def _require(config: dict[str, Any], model: str, **supported: object) -> None:
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise UserError(f"{model} has {key}={config[key]!r}. Choose a model with {value!r}.")


def convert_variables(module: nn.Module, tensors: Tensors, image_size: int) -> dict[str, Any]:
    """The module's variables, from a checkpoint's tensors. Its classification head is left out."""
    tensors = {re.sub(r"^(vit|dinov2|resnet)\.", "", key): value for key, value in tensors.items()}
    if isinstance(module, ViT):
        return {"params": _vit_parameters(module, tensors, image_size // module.patch)}
    return unflatten_dict(_resnet_variables(tensors), sep="/")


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


def _vit_parameters(module: ViT, tensors: Tensors, grid: int) -> dict[str, Any]:
    def affine(*names: str) -> Tensors:
        name = next((name for name in names if f"{name}.weight" in tensors), names[0])
        weight = tensors[f"{name}.weight"]
        if weight.ndim == 4:
            weight = einops.rearrange(weight, "out channel p q -> out (p q channel)")
        return {
            "scale" if weight.ndim == 1 else "kernel": weight.T,
            "bias": tensors[f"{name}.bias"],
        }

    parameters: dict[str, Any] = {
        "patches": affine("embeddings.patch_embeddings.projection"),
        "class_token": tensors["embeddings.cls_token"],
        "positions": resize_positions(tensors["embeddings.position_embeddings"], grid),
        "norm": affine("layernorm"),
    }
    for index in range(module.depth):
        source = f"encoder.layer.{index}"
        block: dict[str, Any] = {
            part: affine(*(f"{source}.{name}" for name in names))
            for part, names in _BLOCK_PARTS.items()
        }
        if module.layer_scale:
            block["attention_scale"] = tensors[f"{source}.layer_scale1.lambda1"]
            block["mlp_scale"] = tensors[f"{source}.layer_scale2.lambda1"]
        parameters[f"block{index}"] = block
    return parameters


def resize_positions(positions: np.ndarray, grid: int) -> np.ndarray:
    """Position embeddings `[1, 1 + patches, dim]`, resampled for `grid` × `grid` patches."""
    old = math.isqrt(positions.shape[1] - 1)
    weights = _bicubic_weights(old, grid)
    patches = positions[0, 1:].reshape(old, old, -1)
    patches = np.einsum("ah,bw,hwd->abd", weights, weights, patches, optimize=True)
    return np.concatenate([positions[:, :1], patches.reshape(1, grid * grid, -1)], axis=1)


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
