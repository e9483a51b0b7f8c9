import functools
import http.server
import json
import shutil
import threading
import time

import huggingface_hub.constants
import huggingface_hub.errors
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from protodiff_jax import UserError, hub
from protodiff_jax.data.pixels import Pixels
from protodiff_jax.encoders.resnet import ResNet
from protodiff_jax.hub import convert, names
from tests.layout_files import HTML, LFS
from tests.tiny_models import noise, picture, write_model

PREPROCESSOR = "preprocessor_config.json"
# The first features that transformers' own models and processors give for the same files.
FROM_PYTORCH = {
    "dinov2": [0.63047, 0.07174, 0.35802, -1.73264, -0.89331, 0.33251],
    "vit": [0.26819, 0.29232, 0.5815, 1.25879, -0.00199, 0.75519],
    "resnet": [0.32446, 0.04373, 0.0, 0.14505, 0.0, 0.43513],
    "siglip": [-1.00978, 0.24929, -0.36431, -0.1338, -0.62487, -0.36224],
}
RED_FROM_PYTORCH = [0.6086, -0.50708, -0.04198, -0.32253]


def features_of(embedder, *images):
    return embedder.encode(np.stack([embedder.prepare(image) for image in images]))


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.mark.parametrize("family", FROM_PYTORCH)
def test_features_match_pytorch(tmp_path, family):
    embedder = hub.load_pretrained(write_model(tmp_path, family))
    features = features_of(embedder, picture((200, 90, 40), size=(24, 31)))
    np.testing.assert_allclose(features[0, :6], FROM_PYTORCH[family], atol=2e-5)


def test_the_text_tower_matches_pytorch_and_is_read_only_for_new_texts(tmp_path, monkeypatch):
    text = hub.load_pretrained(write_model(tmp_path, "siglip")).text
    vectors = text.encode(["a photo of red", "blue " * 99, "a photo of red"])
    np.testing.assert_allclose(vectors[::2, :4], [RED_FROM_PYTORCH] * 2, atol=2e-5)
    monkeypatch.delattr(convert, "text_tower")
    np.testing.assert_array_equal(text.encode(["blue " * 99])[0], vectors[1])


def test_joined_encoders_weigh_the_same_and_keep_the_text_tower(model, tmp_path):
    siglip = write_model(tmp_path / "c++", "siglip")
    joined = hub.load_pretrained(f"{model}@8:layers+{siglip}")
    assert (joined.name, joined.text.start) == ("model@8:layers+c++", 32)
    both, alone = (features_of(each, picture("red")) for each in (joined, joined.parts[1]))
    np.testing.assert_allclose(both[:, 32:], alone / np.linalg.norm(alone) / 2**0.5, atol=1e-6)
    assert np.linalg.norm(both) == pytest.approx(1)


def test_best_is_spelt_out_unless_a_folder_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert names.absolute_name("best") == names.BEST_ENCODER
    assert names.absolute_name("best:bfloat16").count(":bfloat16") == 2
    with pytest.raises(UserError, match="full name"):
        names.split_name("best@112")
    (tmp_path / "best").mkdir()
    assert names.absolute_name("best") == str(tmp_path / "best")


@pytest.mark.parametrize("family", ["dinov2", "resnet"])
def test_half_precision_is_close_and_is_cached_apart(tmp_path, family):
    model = write_model(tmp_path, family)
    full, half = (hub.load_pretrained(f"{model}:layers{end}") for end in ("", ":bfloat16"))
    gap = features_of(full, picture("red")) - features_of(half, picture("red"))
    assert 1e-5 < np.linalg.norm(gap) < 0.05
    assert full.fingerprint != half.fingerprint


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (503, "", "busy or down .status 503"),
        (401, "GatedRepo", "gated.*hf auth login"),
        (404, "RepoNotFound", "neither a folder nor a model"),
        (200, "", "did not finish"),
    ],
)
def test_each_failure_of_the_hub_is_named(tmp_path, monkeypatch, status, code, message):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            headers = {"X-Error-Code": code, "ETag": "a", "X-Repo-Commit": "a" * 40}
            for key, value in (
                headers | {"Content-Length": "99" if status == 200 else "0"}
            ).items():
                self.send_header(key, value)
            self.end_headers()

        do_GET = do_HEAD

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path}
        fetch = functools.partial(huggingface_hub.hf_hub_download, token=False, **place)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
        with pytest.raises(UserError, match=message):
            hub.load_pretrained("some/model")
        server.shutdown()


def test_a_model_from_the_hub_matches_pytorch():
    name = "timm/resnet18.a1_in1k"
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    features = features_of(hub.load_pretrained(name), picture((200, 90, 40), size=(240, 310)))[0]
    assert features.argsort()[-3:].tolist() == [73, 288, 203]
    np.testing.assert_allclose(features.sum(), 34.3545, rtol=1e-4)


def test_layers_join_the_pooled_output_with_three_more_of_equal_length(model):
    images = [picture((200, 90, 40), seed) for seed in range(70)]
    embedder = hub.load_pretrained(f"{model}@24:layers")
    joined = features_of(embedder, *images)
    pooled = features_of(hub.load_pretrained(f"{model}@24"), *images)
    assert embedder.name == "model@24:layers"
    np.testing.assert_allclose(np.linalg.norm(joined.reshape(70, 4, 8), axis=2), 0.5, atol=1e-5)
    lengths = np.linalg.norm(pooled, axis=1, keepdims=True)
    np.testing.assert_allclose(2 * joined[:, :8], pooled / lengths, atol=1e-5)
    np.testing.assert_allclose(features_of(embedder, images[-1])[0], joined[-1], atol=1e-6)


def test_the_fingerprint_follows_the_features_and_not_the_folder(model, tmp_path):
    moved = shutil.copytree(model, tmp_path / "odd@8:name")
    others = [f"{model}@8", f"{model}:layers", write_model(tmp_path / "other", seed=1)]
    first, second, *rest = (hub.load_pretrained(n).fingerprint for n in (model, moved, *others))
    assert first == second
    assert len({first, *rest}) == 4


def test_positions_at_their_own_size_are_unchanged():
    positions = np.arange(18, dtype=np.float32).reshape(9, 2) ** 2
    np.testing.assert_allclose(convert.resize_positions(positions, 3), positions)


@pytest.mark.parametrize("size", [(1, 1), (60_000, 3), (3, 60_000)])
def test_any_shape_gives_its_middle(size):
    image = Image.new("RGB", size, "red")
    middle = (size[0] // 2, size[1] // 2)
    image.paste("blue", (middle[0] - 9, middle[1] - 9, middle[0] + 9, middle[1] + 9))
    pixels = Pixels(224, 256).prepare(image)
    assert pixels.shape == (224, 224, 3)
    assert (pixels == (0, 0, 255)).all()


def edit_config(model, file="config.json", **changes):
    config = json.loads((model / file).read_text())
    (model / file).write_text(json.dumps(config | changes))


def drop_tensor(model):
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    del tensors["layernorm.bias"]
    safetensors.numpy.save_file(tensors, model / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: (model / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda model: (model / "model.safetensors").write_text("cut off"), "is damaged"),
        (lambda model: (model / "model.safetensors").write_bytes(LFS), "Git LFS pointer"),
        (lambda model: (model / "config.json").write_bytes(HTML), "HTML page"),
        (lambda model: edit_config(model, hidden_size="8"), "cannot be used"),
        (lambda model: edit_config(model, num_hidden_layers=2.0), "cannot be used"),
        (lambda model: edit_config(model, PREPROCESSOR, size=[20, 20]), "image sizes"),
        (lambda model: edit_config(model, PREPROCESSOR, image_std=[0, 0, 0]), "deviation"),
        (lambda model: edit_config(model, PREPROCESSOR, resample="bicubic"), "'bicubic'"),
        (lambda model: (model / "config.json").write_text("{"), "is damaged"),
        (lambda model: (model / "config.json").write_text("[]"), "does not hold"),
        (lambda model: edit_config(model, model_type="bert"), "type 'bert'"),
        (lambda model: edit_config(model, hidden_act="silu"), "hidden_act='silu'"),
        (lambda model: edit_config(model, mlp_ratio=4), "do not fit"),
        (drop_tensor, "lacks 'layernorm.bias'"),
    ],
)
def test_a_spoilt_model_is_a_clear_error(model, spoil, message):
    spoil(model)
    with pytest.raises(UserError, match=message):
        hub.load_pretrained(model)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("@10", "multiple of 4"),
        ("@0", "multiple of 4"),
        ("@4096", "up to 1024"),
        (":layer", "Did you mean 'layers'"),
        ("/absent", "neither a folder nor a model"),
    ],
)
def test_a_wrong_name_is_a_clear_error(model, suffix, message):
    with pytest.raises(UserError, match=message):
        hub.load_pretrained(f"{model}{suffix}")


def test_no_network_and_no_cached_model_is_a_clear_error(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="not cached.*network"):
        hub.load_pretrained(hub.DEFAULT_ENCODER)


def test_a_training_resnet_keeps_the_batch_statistics_of_all_devices():
    images = jax.random.normal(jax.random.key(0), (4, 8, 8, 3))
    sizes = {"depths": (1,), "widths": (4,), "stem_width": 4}
    variables = jax.jit(ResNet(**sizes).init)(jax.random.key(1), images)

    def train(module):
        return lambda x: module.apply(variables, x, True, mutable="batch_stats")[1]["batch_stats"]

    shared = jax.vmap(train(ResNet(**sizes, axis_name="device")), axis_name="device")
    mean = jax.jit(shared)(images.reshape(2, 2, 8, 8, 3))["stem_norm"]["mean"]
    kernel = variables["params"]["stem_conv"]["kernel"]
    layout = ("NHWC", "HWIO", "NHWC")
    stem = jax.lax.conv_general_dilated(images, kernel, (2, 2), [(3, 3)] * 2, None, None, layout)
    np.testing.assert_allclose(mean, jnp.stack([stem.mean((0, 1, 2))] * 2), atol=1e-5)


@pytest.mark.parametrize("sides", [(5, 9), (32, 32)])
def test_a_resnet_multiplies_out_maps_smaller_than_its_kernel(sides, monkeypatch):
    network, images = ResNet(widths=(4, 4, 4, 4), stem_width=4), noise((2, *sides, 3), 0)
    shapes = jax.eval_shape(network.init, jax.random.key(0), images)
    variables = jax.tree.map(lambda leaf: 0.3 + noise(leaf.shape, 1) / 4, shapes)

    def run():
        traced = jax.jit(lambda images: network.apply(variables, images)).trace(images)
        convolutions = (e for e in traced.jaxpr.eqns if e.primitive.name == "conv_general_dilated")
        slow = any(e.invars[0].aval.shape[1] < e.invars[1].aval.shape[0] for e in convolutions)
        return traced.lower().compile()(images), slow

    features, slow = run()
    monkeypatch.setattr("protodiff_jax.encoders.resnet._convolve_small", None)
    native, native_is_slow = run()
    assert native_is_slow and not slow and features.min() > 0
    np.testing.assert_allclose(features, native, rtol=1e-4)
