"""A model's files, from a local folder or the Hugging Face Hub."""

import json
import logging
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from protodiff_jax.data.downloads import check_download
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
                "and, unless it is from timm, preprocessor_config.json."
            )
        check_download(Path(model) / filename)
        return Path(model) / filename
    try:
        cached = huggingface_hub.try_to_load_from_cache(model, filename)
        if isinstance(cached, str):
            return Path(cached)
        logger.info("Downloading %s of %s", filename, model)
        return Path(huggingface_hub.hf_hub_download(model, filename))
    except errors.LocalEntryNotFoundError as error:
        raise UserError(
            f"{model} is not cached, and its {filename} could not be fetched from the Hugging Face "
            "Hub. Check the name and the network, or give --encoder a folder that holds the model."
        ) from error
    except errors.EntryNotFoundError as error:
        raise UserError(f"{model} has no {filename}. Choose a model that has.") from error
    except (errors.HFValidationError, errors.HfHubHTTPError) as error:
        raise UserError(
            f"{model} is neither a folder nor a model on the Hugging Face Hub that is open to you. "
            "Names look like facebook/dinov2-small."
        ) from error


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
