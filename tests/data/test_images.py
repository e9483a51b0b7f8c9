"""Decoding and listing files as people have them."""

import io
import os
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from protodiff_jax.data.folders import list_classes, list_images
from protodiff_jax.data.images import read_image
from protodiff_jax.data.pixels import Pixels
from protodiff_jax.errors import UserError
from tests.layout_files import HTML, LFS, encode, put

BLOCKS = np.array(
    [[[200, 40, 40], [40, 200, 40], [9, 9, 9]], [[40, 40, 200], [128] * 3, [250] * 3]]
)
COLOUR = BLOCKS.repeat(16, 0).repeat(16, 1).astype(np.uint8)
GREY = COLOUR[..., 0]


pillow_heif.register_heif_opener()  # To write such files.


def decoded(content):
    image = read_image(io.BytesIO(content))
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def assert_looks_like(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found - expected)[8::16, 8::16].max() <= 8


@pytest.mark.parametrize(
    "form_and_mode",
    ["JPEG RGB", "JPEG CMYK", "PNG P", "PNG RGBA", "WEBP RGB", "TIFF CMYK", "BMP RGB", "GIF P"]
    + ["HEIF RGB", "PPM RGB"],
)
def test_formats_and_modes_under_no_extension(form_and_mode, tmp_path):
    form, mode = form_and_mode.split()
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    path = put(tmp_path / "photo", encode(image, form, quality=95))
    assert list_images(tmp_path) == [path]
    assert_looks_like(np.asarray(read_image(path)).astype(int), COLOUR)


@pytest.mark.parametrize(
    ("form", "values"),
    [
        ("PNG", GREY),
        ("PNG", GREY.astype(np.uint16) * 257),
        ("TIFF", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("TIFF", GREY.astype(np.int32) * 257),
        ("TIFF", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth(form, values):
    np.testing.assert_array_equal(decoded(encode(values, form)), np.dstack([GREY] * 3))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_exif_rotation_is_applied_once(form):
    exif = Image.Exif()
    exif[274] = 6  # To be turned a quarter clockwise.
    content = encode(np.rot90(COLOUR).copy(), form, exif=exif.tobytes(), quality=95)
    assert_looks_like(decoded(content), COLOUR)


def test_transparency_is_laid_over_white():
    black = np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 51]]], np.uint8)
    assert decoded(encode(black))[0, :, 0].tolist() == [255, 0, 204]
    assert decoded(encode(Image.new("P", (1, 1)), "GIF", transparency=0)).tolist() == [[[255] * 3]]


def png_claiming(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return encode(GREY)[:12] + header + struct.pack(">I", zlib.crc32(header)) + encode(GREY)[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HTML, "an HTML page"),
        (LFS, "Git LFS pointer"),
        (b"", "empty"),
        (b"some notes", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (encode(COLOUR, "JPEG")[:-40], "truncated"),
        (encode(COLOUR, "JPEG")[:30], "truncated"),
        (encode(COLOUR)[:70], "truncated"),
        (png_claiming(11_000), "limit of 120,000,000 pixels"),
        (png_claiming(90_000), "limit of 120,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_broken_image_is_listed_and_then_named(content, cause, tmp_path):
    path = put(tmp_path / "photo.JPG", content)
    assert list_images(tmp_path) == [path]
    with pytest.raises(UserError, match=f"photo.JPG .*{cause}"):
        read_image(path)


def test_listing_keeps_names_and_skips_what_is_no_image(tmp_path):
    wanted = [put(tmp_path / name) for name in ("007/a.txt", "007/deep/b.PNG", "café noir/c.png")]
    for litter in ("007/._a.png", "007/Thumbs.db", ".ipynb_checkpoints/a.png", "__MACOSX/a.png"):
        put(tmp_path / litter)
    put(tmp_path / "007/weights.csv", "BMI,age\n20,30\n")
    put(tmp_path / "empty/README.txt", "Nothing yet")
    os.mkfifo(tmp_path / "007/pipe.png")
    assert list_classes(tmp_path) == {"007": wanted[:2], "café noir": wanted[2:], "empty": []}
    assert list_images(wanted[0]) == wanted[:1]


def test_links_are_followed_but_loops_are_not(tmp_path):
    put(tmp_path / "elsewhere/a.png")
    put(tmp_path / "data/dog/b.png")
    links = {"cat": "../elsewhere", "all": ".", "dog/up": "..", "dog/self": "self"}
    links |= {"dog/c.png": "../../elsewhere/a.png", "dog/gone.png": "nowhere"}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    found = list_classes(tmp_path / "data")
    names = {label: [path.name for path in paths] for label, paths in found.items()}
    assert names == {"cat": ["a.png"], "dog": ["b.png", "c.png", "gone.png"]}
    with pytest.raises(UserError, match="gone.png cannot be opened"):
        read_image(found["dog"][2])


def test_prepare_crops_the_centre_and_antialiases():
    wide = np.zeros((4, 12, 3), np.uint8)
    wide[:, 4:8] = 200
    assert (
        Pixels(4, channels=1, invert=True).prepare(Image.fromarray(wide)).tolist()
        == [[[55]] * 4] * 4
    )
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (60, 30))).convert("RGB")
    assert np.abs(Pixels(7).prepare(stripes) - 127.5).max() < 8
    assert Pixels(5).prepare(Image.new("RGB", (1, 3000))).shape == (5, 5, 3)
