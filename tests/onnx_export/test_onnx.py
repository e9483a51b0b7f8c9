"""A classifier's ONNX file gives the classifier's own answers, for an image of any size."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

from protodiff_jax import FewShotClassifier, UserError
from protodiff_jax.data.pixels import Pixels
from tests.tiny_models import picture, write_model

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from protodiff_jax.onnx_export import resizing  # noqa: E402
from protodiff_jax.onnx_export.graph import OPSET, Graph  # noqa: E402

SIZES = [(16, 16), (1, 1), (7, 5), (33, 20), (21, 64), (301, 200), (9, 400)]
NAMES = ["red", "green", "blé"]
COLOURS = ["#a66", "#6a6", "#66a"]


def photos(seeds):
    return [picture(colour, seed, SIZES[seed % len(SIZES)]) for colour in COLOURS for seed in seeds]


def fitted(encoder, method=None, **more):
    model = FewShotClassifier(method, encoder=encoder)
    return model.fit(photos([0, 3, 4]), np.repeat(NAMES, 3), **more)


def assert_same_answers(file, model, images):
    session = onnxruntime.InferenceSession(file)
    found = [session.run(["probabilities"], {"image": np.asarray(x)})[0] for x in images]
    np.testing.assert_allclose(found, model.predict_proba(images), atol=0.01)
    classes = session.get_modelmeta().custom_metadata_map["classes"]
    assert json.loads(classes) == model.classes_.tolist()


@pytest.mark.parametrize(
    "pixels",
    [
        Pixels(16),
        Pixels(16, whole=True),
        Pixels(16, 19),
        Pixels(16, 19, rounds_margin=False, resample=Image.Resampling.BILINEAR),
        Pixels(16, 20, stretch=True),
        Pixels(16, 12),
    ],
    ids=["square", "whole", "torchvision", "transformers", "stretched", "too small"],
)
def test_resizing_is_pillows_to_a_level(pixels):
    graph, describe = Graph(), onnx.helper.make_tensor_value_info
    names = "image", resizing.prepare(graph, pixels, "image")
    image, result = (describe(name, onnx.TensorProto.UINT8, None) for name in names)
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "resizing", [image], [result], graph.constants),
        ir_version=8,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for width, height in SIZES:
        # Pillow's versions differ in which axis goes first. That shows where a pass overshoots.
        noise = np.random.default_rng(width).integers(50, 200, (height, width, 3), np.uint8)
        found = session.run(None, {"image": noise})[0][0].astype(int)
        gaps = np.abs(found - pixels.prepare(Image.fromarray(noise)))
        assert gaps.max() <= 1 and gaps.mean() < (0.05 if width >= height else 0.4), (width, height)


@pytest.mark.parametrize(
    ("encoder", "method"),
    [
        ("{dinov2}:readouts", None),
        ("{vit}:bfloat16", "cosine"),
        ("{resnet}:layers", "lda"),
        ("mini-resnet12@16", None),
    ],
)
def test_the_command_writes_a_file_with_the_classifiers_answers(encoder, method, cli, tmp_path):
    folders = {name: write_model(tmp_path / name, name) for name in ("dinov2", "vit", "resnet")}
    model = fitted(encoder.format(**folders), method)
    model.save(tmp_path / "model")
    status, _, log = cli("export", f"--model={tmp_path}/model", f"--out={tmp_path}/m.onnx")
    assert status == 0, log
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert_same_answers(tmp_path / "m.onnx", model, photos(range(7, 14)))


def test_joined_encoders_with_names_a_pool_and_a_class_with_no_example(tmp_path):
    dino, siglip = (write_model(tmp_path / name, name) for name in ("dinov2", "siglip"))
    pool = photos(range(20, 27))
    model = fitted(f"{dino}:readouts+{siglip}:layers", unlabelled=pool, classes=["blue"])
    model.export(tmp_path / "m.onnx")
    assert_same_answers(tmp_path / "m.onnx", model, [*photos(range(7, 14)), pool[0]])


def test_what_cannot_be_exported_is_refused_and_nothing_is_lost(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder = str(write_model(tmp_path / "encoder"))
    with pytest.raises(UserError, match="fitted on features"):
        FewShotClassifier().fit([[0, 1], [1, 0]], [0, 1]).export("m.onnx")
    with pytest.raises(UserError, match="uses the operation .* default method"):
        fitted(encoder, "soft_neighbours").export("m.onnx")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="other probabilities"):
        patch.setattr(resizing, "PADDING", 0)
        fitted(f"{encoder}:readouts").export("m.onnx")
    assert not (tmp_path / "m.onnx").exists()

    fitted(encoder).save("model")
    (tmp_path / "m.onnx").write_text("another's network")
    assert "--overwrite" in cli("export", "--model=model", "--out=m.onnx")[2]
    assert (tmp_path / "m.onnx").read_text() == "another's network"
    assert cli("export", "--model=model", "--out=m.onnx", "--overwrite")[0] == 0
    assert cli("export", "--model=model", "--out=m.onnx")[0] == 0

    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "protodiff_jax.onnx_export.writing")
    monkeypatch.delattr("protodiff_jax.onnx_export.writing")
    assert "protodiff-jax[onnx]" in cli("export", "--model=model", "--out=m.onnx")[2]
