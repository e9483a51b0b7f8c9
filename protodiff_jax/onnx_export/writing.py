"""Writes a classifier's ONNX file, once ONNX Runtime has given the classifier's own answers."""

import functools
import json
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from protodiff_jax.errors import UserError
from protodiff_jax.files import atomic_path
from protodiff_jax.hub.embedder import Embedder, side_by_side
from protodiff_jax.labelling.labeller import Labeller

try:
    import onnx
    import onnxruntime

    from protodiff_jax.onnx_export import resizing
    from protodiff_jax.onnx_export.graph import OPSET, Graph
except ModuleNotFoundError as error:
    raise UserError(
        f"Writing ONNX needs {error.name}, which is in the extra `onnx`. Run `pip install "
        "'protodiff-jax[onnx]'`, or `pip install '.[onnx]'` in a checkout."
    ) from error

FORMAT = 1
# One protocol buffer holds 2 GB.
_MOST_BYTES = 2 * 10**9
# The oldest version of ONNX's own format that has `OPSET`, so that old runtimes open the file.
_IR_VERSION = 8
_TRIAL_SIZES = ((640, 480), (225, 301), (64, 64), (37, 150))
# How far a log probability may be off, as a share of 1 + its size. Rounding pixels causes this.
_TOLERANCE, _TOLERANCE_OF_BFLOAT16 = 0.05, 0.25


def write(labeller: Labeller, file: Path) -> None:
    """The file takes `image`, uint8 `[height, width, 3]`, and gives `probabilities`, `[class]`."""
    if labeller.encoder is None:
        cause = "its encoder is in a workdir" if labeller.workdir else "it was fitted on features"
        raise UserError(
            f"This classifier cannot be written as ONNX: {cause}. Fit it on images, with a "
            "pretrained encoder."
        )
    _, embedder = labeller.open()
    assert embedder is not None
    stored = _model(labeller, embedder).SerializeToString()
    _check(stored, labeller, embedder)
    with atomic_path(file) as scratch:
        scratch.write_bytes(stored)


def _model(labeller: Labeller, embedder: Embedder) -> onnx.ModelProto:
    graph, classes = Graph(), labeller.classes.tolist()
    probabilities = labeller.pure_probabilities()
    (found,) = graph.call(lambda rows: probabilities(rows)[0], _features(graph, embedder))
    graph.nodes.append(onnx.helper.make_node("Identity", [found], ["probabilities"]))
    if sum(constant.ByteSize() for constant in graph.constants) > _MOST_BYTES:
        raise UserError(
            "This classifier cannot be written as ONNX: it would pass the 2 GB that one file "
            "holds. Choose a smaller encoder, or export it as a folder."
        )
    describe, types = onnx.helper.make_tensor_value_info, onnx.TensorProto
    inputs = [describe("image", types.UINT8, ["height", "width", 3])]
    outputs = [describe("probabilities", types.FLOAT, [len(classes)])]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "classifier", inputs, outputs, graph.constants),
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="protodiff-jax",
        producer_version=metadata.version("protodiff-jax"),
    )
    entries = {"classes": json.dumps(classes, ensure_ascii=False), "format": str(FORMAT)}
    onnx.helper.set_model_props(model, entries)
    return model


def _features(graph: Graph, embedder: Embedder) -> tuple[str, np.ndarray]:
    """Adds the way from the image to its features. Returns their name, and an example."""
    if embedder.parts:
        parts = [_features(graph, part) for part in embedder.parts]
        (features,) = graph.call(lambda *found: side_by_side(found), *parts)
    else:
        network = embedder.network
        assert network is not None
        weights = jax.tree.map(lambda array: np.asarray(array, np.float32), network.weights)
        prepared = resizing.prepare(graph, network.pixels, "image")
        example = np.zeros((1, *network.pixels.shape), np.uint8)
        (features,) = graph.call(functools.partial(network.apply, weights), (prepared, example))
    return features, np.zeros((1, embedder.width), np.float32)


def _check(stored: bytes, labeller: Labeller, embedder: Embedder) -> None:
    """A classifier keeps none of its images, so the two are compared on generated ones."""
    images = [*_trial_images()]
    features = embedder.encode(np.stack([embedder.prepare(image) for image in images]))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(stored, options, ["CPUExecutionProvider"])
    found = np.stack([session.run(None, {"image": np.asarray(image)})[0] for image in images])
    ours, theirs = (np.log(each + 1e-6) for each in (labeller.probabilities(features), found))
    tolerance = _TOLERANCE_OF_BFLOAT16 if ":bfloat16" in embedder.name else _TOLERANCE
    if not np.allclose(theirs, ours, rtol=tolerance, atol=tolerance):
        raise UserError(
            "The ONNX file gave other probabilities than the classifier does, by a factor of up to "
            f"{np.exp(np.abs(theirs - ours).max()):.2f}, so it was not written. Export the "
            "classifier as a folder."
        )


def _trial_images() -> Iterator[Image.Image]:
    """Blotches at several scales, as a photograph has."""
    random = np.random.default_rng(0)
    for size in _TRIAL_SIZES:
        grids = (random.integers(256, size=(side, side, 3), dtype=np.uint8) for side in (3, 12, 60))
        layers = [np.asarray(Image.fromarray(grid).resize(size)) for grid in grids]
        yield Image.fromarray(np.average(layers, axis=0, weights=(4, 2, 1)).astype(np.uint8))
