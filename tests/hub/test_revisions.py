"""Models on a small Hub of our own: their revisions, their shards and their tokenizers."""

import functools
import hashlib
import http.server
import json
import pickle
import threading

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

from protodiff_jax import FewShotClassifier, hub
from protodiff_jax.hub import download, names
from tests.tiny_models import picture, write_model

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def commits(tmp_path, monkeypatch):
    """The folder of each commit of every model. The last is `main`."""
    folders = {}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            *_, revision, name = self.path.split("/")
            commit = [*folders][-1] if revision == "main" else revision
            file = folders[commit] / name
            content = file.read_bytes() if file.exists() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Error-Code", "" if content else "EntryNotFound")
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_GET = do_HEAD

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "first machine"))
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        fetch = functools.partial(huggingface_hub.hf_hub_download, token=False, endpoint=endpoint)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
        yield folders
        server.shutdown()


def test_a_pinned_name_gives_the_same_model_after_the_hub_has_changed(
    commits, tmp_path, monkeypatch
):
    commits[OLD] = write_model(tmp_path / "old")
    pinned = hub.pinned_name("some/model@8:layers+mini-resnet12")
    assert pinned == hub.pinned_name(pinned) == f"some/model#{OLD}@8:layers+mini-resnet12"
    commits[NEW] = write_model(tmp_path / "new", seed=1)
    old, new = (hub.load_pretrained(folder).fingerprint for folder in commits.values())
    # The weights follow the config that was fetched before the change.
    assert hub.load_pretrained("some/model").fingerprint == old
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "second machine"))
    assert hub.load_pretrained("some/model").fingerprint == new
    again = hub.load_pretrained(f"some/model#{OLD}")
    assert (again.name, again.fingerprint) == ("some/model", old)


def test_a_saved_classifier_fetches_the_revision_that_it_was_fitted_with(
    commits, tmp_path, monkeypatch
):
    commits[OLD] = write_model(tmp_path / "old")
    images = [picture(colour) for colour in ("#d33", "#33d")]
    model = FewShotClassifier(encoder="saved/model:layers").fit(images, [0, 1])
    expected, pickled = model.predict_proba(images), pickle.dumps(model)
    model.save(tmp_path / "saved")
    commits[NEW] = write_model(tmp_path / "new", seed=1)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "second machine"))
    loaded = FewShotClassifier.load(tmp_path / "saved")
    loaded.export(tmp_path / "packed")
    for each in (loaded, pickle.loads(pickled), FewShotClassifier.load(tmp_path / "packed")):
        np.testing.assert_array_equal(each.predict_proba(images), expected)
    assert loaded.encoder == f"saved/model#{OLD}:layers"


def test_the_default_encoders_are_fetched_at_their_pinned_commits(commits, tmp_path):
    assert {names.parse_name(part)[0] for part in names.split_name("best")} == {*download.PINNED}
    commits[download.PINNED["facebook/dinov2-small"]] = write_model(tmp_path / "pinned")
    commits[NEW] = write_model(tmp_path / "new", seed=1)
    expected = hub.load_pretrained(f"{tmp_path}/pinned:readouts").fingerprint
    assert hub.load_pretrained(hub.DEFAULT_ENCODER).fingerprint == expected


def test_shards_are_the_same_model_offline_and_exported_too(commits, tmp_path, monkeypatch):
    commits[OLD] = folder = write_model(tmp_path / "model")
    whole = hub.load_pretrained(folder).fingerprint
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    places = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for shard in set(places.values()):
        own = {name: tensors[name] for name in tensors if places[name] == shard}
        safetensors.numpy.save_file(own, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert hub.load_pretrained("some/shards").fingerprint == whole
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    images = [picture("red"), picture("blue")]
    FewShotClassifier(encoder="some/shards").fit(images, ["red", "blue"]).export(tmp_path / "out")
    assert FewShotClassifier.load(tmp_path / "out").predict(images).tolist() == ["red", "blue"]


@pytest.mark.parametrize("lower", [True, False])
def test_texts_are_put_in_lower_case_if_the_tokenizer_says_so(lower, tmp_path):
    model = write_model(tmp_path, "siglip", seed=7 + lower)
    settings = {"pad_token": {"content": "</s>"}, "do_lower_case": lower}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))

    def chances(prompt):
        classifier = FewShotClassifier(encoder=str(model), prompt=prompt)
        return classifier.fit([], [], classes=["red", "green"]).predict_proba([picture("red")])

    assert np.allclose(chances("A PHOTO OF {}"), chances("a photo of {}")) == lower
