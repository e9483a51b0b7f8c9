"""Tiny models with random weights, in the layouts that transformers and timm write."""

import json

import numpy as np
import pillow_heif
import safetensors.numpy
import tokenizers
from PIL import Image, ImageColor

pillow_heif.register_heif_opener()  # So that tests can save a picture as HEIC.

WORDS = ["<unk>", "</s>", "a", "photo", "of", "red", "green", "blue"]


def noise(shape, seed):
    """Values in (−1, 1) from a formula, so that they never change with NumPy's generators."""
    return np.sin(seed + np.arange(np.prod(shape)) ** 2 * 0.37).reshape(shape).astype(np.float32)


def write_model(folder, family="dinov2", seed=0):
    """Writes a `dinov2`, `vit`, `siglip` or `resnet` for 16 pixels, and returns its folder."""
    builders = {"resnet": _resnet, "siglip": _siglip}
    config, shapes = builders[family]() if family in builders else _transformer(family)
    tensors = {}
    for index, (name, shape) in enumerate(shapes.items()):
        values = noise(shape, seed + index)
        if name.endswith(("running_var", "lambda1")) or (
            name.endswith("weight") and len(shape) == 1
        ):
            tensors[name] = 1 + values / 4
        else:
            tensors[name] = values / np.float32(np.sqrt(np.prod(shape[1:]) if shape[1:] else 25))
    preprocessor = {
        "dinov2": {"size": {"shortest_edge": 20}, "crop_size": 16, "do_center_crop": True},
        "vit": {"size": 16},
        "siglip": {"size": {"height": 16, "width": 16}},
        "resnet": {"size": 16, "crop_pct": 0.8},
    }[family] | {"resample": 3, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"model_type": family}))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if family == "siglip":
        words = {word: number for number, word in enumerate(WORDS)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "</s>"}))
    return folder


def _siglip():
    tower = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2}
    tower["num_attention_heads"] = 2
    config = {
        "vision_config": tower | {"patch_size": 4, "image_size": 16},
        "text_config": tower | {"vocab_size": len(WORDS), "max_position_embeddings": 6},
    }
    shapes = {
        "logit_scale": (1,),
        "logit_bias": (1,),
        "text_model.embeddings.token_embedding.weight": (len(WORDS), 8),
        "text_model.embeddings.position_embedding.weight": (6, 8),
        "vision_model.embeddings.position_embedding.weight": (16, 8),
        "vision_model.head.probe": (1, 1, 8),
        "vision_model.head.attention.in_proj_weight": (24, 8),
        "vision_model.head.attention.in_proj_bias": (24,),
    }
    perceptron = {"mlp.fc1": (16, 8), "mlp.fc2": (8, 16)}
    block = perceptron | {"layer_norm1": (8,), "layer_norm2": (8,)}
    block |= {f"self_attn.{part}_proj": (8, 8) for part in ("q", "k", "v", "out")}
    head = perceptron | {"layernorm": (8,), "attention.out_proj": (8, 8)}
    weights = {f"vision_model.head.{part}": shape for part, shape in head.items()}
    weights |= {"text_model.final_layer_norm": (8,), "text_model.head": (8, 8)}
    weights["vision_model.embeddings.patch_embedding"] = (8, 3, 4, 4)
    weights["vision_model.post_layernorm"] = (8,)
    for layer in (f"{m}_model.encoder.layers.{n}" for m in ("text", "vision") for n in (0, 1)):
        weights |= {f"{layer}.{part}": shape for part, shape in block.items()}
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return config, shapes


def _transformer(family):
    dino = family == "dinov2"
    config = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
    config |= {"image_size": 24 if dino else 16, "layer_norm_eps": 1e-6}
    config |= {"mlp_ratio": 2} if dino else {"intermediate_size": 16}
    weights = {"embeddings.patch_embeddings.projection": (8, 3, 4, 4), "layernorm": (8,)}
    shapes = {"embeddings.cls_token": (1, 1, 8)}
    shapes["embeddings.position_embeddings"] = (1, 37 if dino else 17, 8)
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            weights[f"{layer}.attention.{part}"] = (8, 8)
        parts = ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense")
        if dino:
            parts = ("norm1", "norm2", "mlp.fc1", "mlp.fc2")
            shapes |= {f"{layer}.layer_scale{place}.lambda1": (8,) for place in (1, 2)}
        for part, shape in zip(parts, [(8,), (8,), (16, 8), (8, 16)], strict=True):
            weights[f"{layer}.{part}"] = shape
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return config, {("" if dino else "vit.") + name: shape for name, shape in shapes.items()}


def _resnet():
    config = {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8}
    kernels = {"embedder.embedder": (8, 3, 7, 7)}
    for stage, (before, width) in enumerate([(8, 16), (16, 32)]):
        block, inner = f"encoder.stages.{stage}.layers.0", width // 4
        kernels[f"{block}.layer.0"] = (inner, before, 1, 1)
        kernels[f"{block}.layer.1"] = (inner, inner, 3, 3)
        kernels[f"{block}.layer.2"] = (width, inner, 1, 1)
        kernels[f"{block}.shortcut"] = (width, before, 1, 1)
    shapes = {}
    for name, shape in kernels.items():
        shapes[f"resnet.{name}.convolution.weight"] = shape
        for kind in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"resnet.{name}.normalization.{kind}"] = shape[:1]
    return config | {"layer_type": "bottleneck"}, shapes


def picture(colour, seed=0, size=(30, 24)):
    """A smooth, lopsided picture that is mostly of one colour."""
    colour = ImageColor.getrgb(colour) if isinstance(colour, str) else colour
    blotches = np.clip(np.array(colour) + 35 * noise((3, 4, 3), seed), 0, 255).astype(np.uint8)
    return Image.fromarray(blotches).resize(size, Image.Resampling.BILINEAR)


def scene(seed, colour="#888", size=(72, 72)):
    """As `picture`, but with detail, and unlike that of any other seed."""
    blotches = ImageColor.getrgb(colour) + np.random.default_rng(seed).normal(0, 35, (9, 9, 3))
    return Image.fromarray(np.uint8(blotches.clip(0, 255))).resize(size, Image.Resampling.BICUBIC)
