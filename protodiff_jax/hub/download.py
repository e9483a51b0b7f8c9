"""A model's files, from a local folder or the Hugging Face Hub."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from protodiff_jax.data.downloads import check_download, reading
from protodiff_jax.errors import UserError

logger = logging.getLogger(__name__)


def model_file(model: str, filename: str) -> Path:
    """The path of one of a model's files.

    A file that is cached already is used without asking the Hub for a newer one, so a model's
    features never change under a saved classifier, and no network is needed.
    """
    if Path(model).is_dir():
        if not (Path(model) / filename).is_file():
            raise UserError(
                f"{model} has no {filename}. A model's folder holds config.json, model.safetensors "
                "and, unless it is from timm, preprocessor_config.json. SigLIP adds tokenizer.json "
                "and tokenizer_config.json."
            )
        check_download(Path(model) / filename)
        return Path(model) / filename
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(model, filename)
        if isinstance(cached, str):
            return Path(cached)
        logger.info("Downloading %s of %s", filename, model)
        return Path(huggingface_hub.hf_hub_download(model, filename))
    except Exception as error:  # The client lets through the errors of whatever carries the bytes.
        raise UserError(_explain(error, model, filename)) from error


def model_files(model: str) -> list[Path]:
    """All the files that running a model needs."""
    config = model_settings(model, "config.json")
    names = ["config.json", "model.safetensors"]
    if "pretrained_cfg" not in config:
        names.append("preprocessor_config.json")
    if config.get("model_type") == "siglip":
        names += ["tokenizer.json", "tokenizer_config.json"]
    return [model_file(model, name) for name in names]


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
    if isinstance(error, errors.HFValidationError | errors.HfHubHTTPError):
        return (
            f"{model} is neither a folder nor a model on the Hugging Face Hub that is open to you. "
            "Names look like facebook/dinov2-small."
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
    padding = model_settings(model, "tokenizer_config.json").get("pad_token", "</s>")
    with reading(path, "a tokenizer"):
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(padding))
    return np.array([tokenizer.encode(text).ids for text in texts], np.int32)
