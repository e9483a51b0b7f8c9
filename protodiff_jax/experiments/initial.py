"""What takes the place of stage 1: a trained ResNet-12, or data that is features already."""

import contextlib
import dataclasses
import logging

from protodiff_jax.configuration import Flat, Request
from protodiff_jax.errors import UserError
from protodiff_jax.hub import resnet12
from protodiff_jax.hub.names import parse_name
from protodiff_jax.models import names
from protodiff_jax.models.datasets import Source
from protodiff_jax.models.model import Weights
from protodiff_jax.models.plan import Plan
from protodiff_jax.workdir.folder import STAGE_ONE, Workdir
from protodiff_jax.workdir.settings import INIT_DIGEST

logger = logging.getLogger(__name__)


def settled(request: Request, source: Source, folder: Workdir | None = None) -> Request:
    """The request, with the keys that its data or its `encoder.init` settles."""
    if _reads_images(request) and _holds_vectors(request, source, folder):
        changes: Flat = {"encoder.name": "identity", "encoder.init": ""}
        if request.settings["encoder.name"] not in names.table("encoder"):
            changes["generator.blend"] = 0.0  # As for the pretrained encoder that it names.
        return dataclasses.replace(request, settings=request.settings | changes)
    init = request.settings["encoder.init"]
    if not init:
        return request
    stored = folder.settings() if folder and folder.weights_path(STAGE_ONE).is_file() else {}
    if stored.get("encoder.init") == init and not _was_replaced(init, stored[INIT_DIGEST]):
        own = {key: stored[key] for key in (*resnet12.KEYS, "data.stretch", INIT_DIGEST)}
    else:
        trained = _read(init)
        own = trained.settings | {INIT_DIGEST: trained.digest}
    own["pretrain.steps"] = 0
    for key, value in request.overrides.items():
        if own.get(key, value) != value:
            raise UserError(
                f"{init} settles {key} as {own[key]}. Leave that key out; for another image size, "
                f"write --config.encoder.init={parse_name(init)[0]}@PIXELS."
            )
    return dataclasses.replace(request, settings=request.settings | own)


def _was_replaced(init: str, digest: str) -> bool:
    """Whether the file now holds another network, however it is read."""
    model, size, option = parse_name(init)[:3]
    found = set()
    for reading in (option, "plain"):
        # A workdir that holds the weights needs neither the file nor PyTorch.
        with contextlib.suppress(UserError):
            found.add(resnet12.read(model, size, reading).digest)
    return bool(found) and digest not in found


def _reads_images(request: Request) -> bool:
    """Whether the config has an encoder of images, which no flag insists on."""
    if {"encoder.name", "encoder.init"} & request.overrides.keys():
        return False
    kind = names.table("encoder").get(request.settings["encoder.name"])
    return (
        not getattr(kind, "takes_vectors", False) and request.settings["encoder.name"] != "identity"
    )


def _holds_vectors(request: Request, source: Source, folder: Workdir | None) -> bool:
    if folder and folder.exists():
        return folder.settings()["encoder.name"] == "identity"
    name = request.settings["data.name"]
    if not source.is_at_hand(name):
        return False
    return all(split.vectors is not None for split in source.open(name).splits.values())


def initial_weights(plan: Plan) -> Weights:
    """Stage 1's weights where it does not train: those of `encoder.init`, or none."""
    if not plan.init:
        return {}
    size = plan.data.image_size
    logger.info("Starting from %s, on images of %d pixels. Stage 1 is skipped.", plan.init, size)
    variables = _read(plan.init).variables
    return {"params": {"encoder": variables["params"]}, "statistics": variables["batch_stats"]}


def _read(init: str) -> resnet12.Trained:
    return resnet12.read(*parse_name(init))
