import uuid

import numpy as np
import pytest
from PIL import Image

from protodiff_jax import UserError
from protodiff_jax.cache import cache_dir
from protodiff_jax.data import open_dataset
from protodiff_jax.hub import Embedder, features
from protodiff_jax.hub.embedder import join
from tests.tiny_models import picture, write_model


@pytest.fixture
def encoded():
    return []


@pytest.fixture
def embedder(encoded, tmp_path, monkeypatch):
    """Its features are an image's mean colour, and it counts what it encodes."""
    monkeypatch.setenv("PROTODIFF_CACHE", str(tmp_path / "cache"))

    def encode(pixels):
        encoded.extend(pixels)
        return pixels.mean((1, 2), dtype=np.float32)

    return Embedder("colour", uuid.uuid4().hex, np.asarray, encode)


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / "data" / "ab"[index // 2] / f"{index}.png" for index in range(4)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture((60 * index, 99, 99)).save(path)
    return paths


def colours(count):
    return [np.asarray(picture((60 * index, 99, 99))).mean((0, 1)) for index in range(count)]


def test_only_new_content_is_encoded(embedder, encoded, files, monkeypatch):
    monkeypatch.setattr(features, "CHUNK", 3)
    features.embed_files(embedder, files[:2])
    files[0] = files[0].rename(files[0].with_name("renamed.png"))
    np.testing.assert_allclose(features.embed_files(embedder, files), colours(4), rtol=1e-5)
    assert len(encoded) == 4
    picture((255, 0, 0)).save(files[1])
    assert features.embed_files(embedder, files)[1, 0] > 200
    assert len(encoded) == 5


def test_files_and_splits_share_and_are_decoded_once(embedder, encoded, files, monkeypatch):
    split = open_dataset(str(files[0].parents[1])).splits["test"]
    first = features.embed_split(embedder, split)
    np.testing.assert_array_equal(features.embed_files(embedder, files), first)
    monkeypatch.delattr(Image, "open")
    np.testing.assert_array_equal(features.embed_split(embedder, split), first)
    np.testing.assert_array_equal(features.embed_files(embedder, files), first)
    assert len(encoded) == 4


def test_joined_encoders_share_their_parts_stored_features(embedder, encoded, files):
    corner = Embedder("corner", uuid.uuid4().hex, np.asarray, lambda pixels: pixels[:, 0, 0, :2])
    alone = features.embed_files(embedder, files)
    joined = join([embedder, corner])
    both = features.embed_files(joined, files)
    assert len(encoded) == 4
    lengths = np.linalg.norm(alone, axis=1, keepdims=True)
    np.testing.assert_allclose(both[:, :3], alone / lengths / 2**0.5, rtol=1e-5)
    split = open_dataset(str(files[0].parents[1])).splits["test"]
    np.testing.assert_array_equal(features.embed_split(joined, split), both)


def test_a_damaged_cache_is_rebuilt(embedder, encoded, files):
    features.embed_files(embedder, files)
    (stored,) = cache_dir("features").glob("*/cache.db")
    stored.write_bytes(b"not a database" * 100)
    for _ in range(3):
        np.testing.assert_allclose(features.embed_files(embedder, files), colours(4), rtol=1e-5)
    assert len(encoded) == 12


@pytest.mark.parametrize("width", [600, 20_000])
def test_changed_bytes_in_stored_features_are_noticed(cli, files, width, tmp_path, monkeypatch):
    """The store keeps a short value in its table, and a long one in a file."""
    monkeypatch.setenv("PROTODIFF_CACHE", str(tmp_path / "cache"))
    wide = Embedder(
        "wide", "wide", np.asarray, lambda x: np.resize(x.mean((1, 2)), (len(x), width))
    )
    monkeypatch.setattr("protodiff_jax.cli.embed.load_embedder", lambda _: wide)

    def embed():
        cli("embed", "--encoder=wide", f"--data={files[0]}", f"--out={tmp_path}/out.npz")
        return np.load(tmp_path / "out.npz")["features"]

    first = embed()
    part = first.tobytes()[:600]
    (holder,) = (x for x in cache_dir("features").rglob("*.*") if part in x.read_bytes())
    holder.write_bytes(holder.read_bytes().replace(part, bytes(600), 1))
    np.testing.assert_array_equal(embed(), first)


def test_a_second_embedder_shares_one_decoding_and_adds_the_last_columns(
    embedder, files, monkeypatch
):
    corner = Embedder("corner", uuid.uuid4().hex, np.asarray, lambda pixels: pixels[:, 0, 0, :2])
    decoded = []
    monkeypatch.setattr(features, "read_image", lambda x: decoded.append(x) or Image.open(x))
    both = features.embed_files(embedder, files, beside=corner)
    assert sorted(decoded) == files
    np.testing.assert_allclose(both[:, :3], colours(4), rtol=1e-5)
    assert both[:, 3:].tolist() == [[*Image.open(file).getpixel((0, 0))[:2]] for file in files]


def test_a_broken_file_raises_or_is_reported(embedder, files, monkeypatch):
    files[1].write_bytes(b"")
    files[2].unlink()
    with pytest.raises(UserError, match="1.png"):
        features.embed_files(embedder, files)
    errors = []
    monkeypatch.setattr(features.logger, "warning", lambda *words: errors.append(words))
    kept, rows = features.embed_readable(embedder, files)
    assert kept == [files[0], files[3]]
    assert len(errors) == 2
    np.testing.assert_allclose(rows, colours(4)[::3], rtol=1e-5)


def test_embed_writes_a_data_set_a_flat_folder_and_one_image(cli, files, tmp_path):
    encoder = f"--encoder={write_model(tmp_path / 'model')}"
    written = []
    for data in (files[0].parents[1], files[2].parent, files[3]):
        assert cli("embed", encoder, f"--data={data}", f"--out={tmp_path / 'out.npz'}")[0] == 0
        written.append(dict(np.load(tmp_path / "out.npz", allow_pickle=False)))
    whole, flat, one = written
    assert whole["labels"].tolist() == ["a", "a", "b", "b"]
    assert whole["paths"].tolist() == [str(path) for path in files]
    assert (whole["splits"].tolist(), whole["format"]) == (["test"] * 4, 1)
    assert flat["labels"].tolist() == ["", ""]
    np.testing.assert_array_equal(flat["features"], whole["features"][2:])
    np.testing.assert_array_equal(one["features"], whole["features"][3:])

    data = f"--data={tmp_path / 'vectors.npz'}"
    np.savez(tmp_path / "vectors.npz", **whole)
    status, _, message = cli("embed", encoder, data, f"--out={tmp_path / 'again.npz'}")
    assert (status, "holds vectors" in message) == (2, True)
    assert not (tmp_path / "again.npz").exists()
