"""`config.encoder.init`: a trained ResNet-12 in the place of stage 1."""

import dataclasses
import logging

from protodiff_jax.configuration import Flat, Request
from protodiff_jax.errors import UserError
from protodiff_jax.hub import resnet12
from protodiff_jax.hub.names import parse_name
from protodiff_jax.models.model import Weights
from protodiff_jax.models.plan import Plan
from protodiff_jax.workdir.folder import STAGE_ONE, Workdir
from protodiff_jax.workdir.settings import INIT_DIGEST

logger = logging.getLogger(__name__)


def settled(request: Request, folder: Workdir | None = None) -> Request:
    """The request, with the keys that its `encoder.init` settles: the network and its images."""
    init = request.settings["encoder.init"]
    if not init:
        return request
    try:
        trained = _read(init)
        own: Flat = trained.settings | {INIT_DIGEST: trained.digest}
    except UserError:
        # A workdir that holds the weights needs neither the file nor PyTorch.
        stored = folder.settings() if folder and folder.weights_path(STAGE_ONE).is_file() else {}
        if stored.get("encoder.init") != init:
            raise
        own = {key: stored[key] for key in (*resnet12.KEYS, INIT_DIGEST)}
        own["data.stretch"] = stored.get("data.stretch", False)
    own["pretrain.steps"] = 0
    for key, value in request.overrides.items():
        if own.get(key, value) != value:
            raise UserError(
                f"{init} settles {key} as {own[key]}. Leave that key out; for another image size, "
                f"write --config.encoder.init={parse_name(init)[0]}@PIXELS."
            )
    return dataclasses.replace(request, settings=request.settings | own)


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
