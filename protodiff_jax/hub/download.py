"""A model's files, from a local folder or the Hugging Face Hub."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from protodiff_jax.data.downloads import check_download, reading
from protodiff_jax.errors import UserError

# The commits of the default encoders, so that every machine gets the same features from them.
PINNED = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
}
_CONFIG, _WEIGHTS, _SHARDS = "config.json", "model.safetensors", "model.safetensors.index.json"

logger = logging.getLogger(__name__)


def model_file(model: str, filename: str) -> Path:
    """The path of one of a model's files. `model` is a folder, or `OWNER/NAME[#REVISION]`.

    A file that is cached already is used without asking the Hub for a newer one, so no network is
    needed. All of a model's files come from the commit of its config.json.
    """
    if Path(model).is_dir():
        if not (Path(model) / filename).is_file():
            raise UserError(
                f"{model} has no {filename}. A model's folder holds config.json, model.safetensors "
                "or its shards and, unless it is from timm, preprocessor_config.json. SigLIP adds "
                "tokenizer.json and tokenizer_config.json."
            )
        check_download(Path(model) / filename)
        return Path(model) / filename
    import huggingface_hub

    name, _, asked = model.partition("#")
    revision = (asked or PINNED.get(name)) if filename == _CONFIG else commit_of(model)
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, filename, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None:  # The cache has noted that there is no such file.
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        logger.info("Downloading %s of %s", filename, name)
        return Path(huggingface_hub.hf_hub_download(name, filename, revision=revision))
    except Exception as error:  # The client lets through the errors of whatever carries the bytes.
        raise UserError(_explain(error, model, filename)) from error


def commit_of(model: str) -> str:
    """The commit of a Hub model that is used here. The Hub's cache has a folder for each."""
    return model_file(model, _CONFIG).parent.name


def weight_files(model: str) -> list[Path]:
    """The one file of a model's weights, or its shards."""
    try:
        return [model_file(model, _WEIGHTS)]
    except UserError as absent:
        try:
            shards = model_settings(model, _SHARDS).get("weight_map")
        except UserError:
            raise absent from None
    names = sorted(map(str, set(shards.values()))) if isinstance(shards, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise UserError(f"The {_SHARDS} of {model} lists no files beside it. Download it again.")
    return [model_file(model, name) for name in names]


def model_files(model: str) -> list[Path]:
    """All the files that running a model needs."""
    config, weights = model_settings(model, _CONFIG), weight_files(model)
    names = [_CONFIG]
    if weights[0].name != _WEIGHTS:
        names.append(_SHARDS)
    if "pretrained_cfg" not in config:
        names.append("preprocessor_config.json")
    if config.get("model_type") == "siglip":
        names += ["tokenizer.json", "tokenizer_config.json"]
    return [*(model_file(model, name) for name in names), *weights]


def _explain(error: Exception, model: str, filename: str) -> str:
    from huggingface_hub import errors

    offline = "or give --encoder a folder that holds the model"
    # When the Hub fails, the client reports a miss in its cache, with the failure as the cause.
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), 0)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{model} is gated. Accept its terms on its page of the Hugging Face Hub, and log in "
            "with `hf auth login`."
        )
    if status >= 500 or status == 429:
        return f"The Hugging Face Hub is busy or down (status {status}). Try later, {offline}."
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            f"{model} is not cached, and its {filename} could not be fetched from the Hugging Face "
            f"Hub. Check the name and the network, {offline}."
        )
    if isinstance(error, errors.EntryNotFoundError):
        return f"{model} has no {filename}. Choose a model that has."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The Hugging Face Hub has no such revision as {model}. Check it, {offline}."
    if isinstance(error, errors.HFValidationError | errors.HfHubHTTPError):
        return (
            f"{model} is neither a folder nor a model on the Hugging Face Hub that is open to you. "
            "Names look like facebook/dinov2-small, or mini-resnet12-full for one that we ship."
        )
    detail = " ".join(str(error).split())[:160] or type(error).__name__
    return (
        f"The download of {filename} of {model} did not finish ({detail}). Check the network and "
        "the disk, and run the same command again."
    )


def model_settings(model: str, filename: str) -> dict[str, Any]:
    """The contents of one of a model's JSON files."""
    path = model_file(model, filename)
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} does not hold a model's settings. Download it again.")
    return settings


def tokenise(model: str, texts: list[str], length: int) -> np.ndarray:
    """Token numbers `[text, length]`, cut or padded as SigLIP's were in training."""
    import tokenizers

    path = model_file(model, "tokenizer.json")
    settings = model_settings(model, "tokenizer_config.json")
    with reading(path, "a tokenizer"):
        # SigLIP 2 learnt from lower case, and leaves that step out of its tokenizer.json.
        if settings.get("do_lower_case", "Siglip" in settings.get("tokenizer_class", "")):
            texts = [text.lower() for text in texts]
        padding = settings.get("pad_token", "</s>")
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        pad_id = tokenizer.token_to_id(padding["content"] if isinstance(padding, dict) else padding)
        tokenizer.enable_truncation(length)
        side = settings.get("padding_side", "right")
        tokenizer.enable_padding(direction=side, pad_id=pad_id, length=length)
    return np.array([tokenizer.encode(text).ids for text in texts], np.int32)
