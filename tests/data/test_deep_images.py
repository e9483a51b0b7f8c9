"""Images of more than 8 bits, and transparent ones: each must look as it does in a viewer."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from protodiff_jax import FewShotClassifier
from protodiff_jax.data.images import read_image
from tests.layout_files import encode
from tests.tiny_models import write_model

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
TWELVE_BITS = np.rint(RAMP * (4095 / 255)).astype(np.uint16)


def decoded(content):
    return np.asarray(read_image(io.BytesIO(content))).astype(int)


@pytest.mark.parametrize(
    "values", [TWELVE_BITS, RAMP.astype(np.uint16), RAMP / np.float32(255), RAMP.astype(np.float32)]
)
def test_a_dim_image_stays_dim_beside_a_bright_one(values):
    for share in (1, 0.25, 0.1):
        dimmed = (values * share).astype(values.dtype)
        assert np.abs(decoded(encode(dimmed, "TIFF"))[..., 0] - RAMP * share).max() <= 1


def test_floats_a_little_past_their_range_are_clipped():
    values = RAMP / np.float32(255)
    values[0, 0], values[-1, -1] = -0.02, 1.02
    np.testing.assert_array_equal(decoded(encode(values, "TIFF"))[..., 0], RAMP)


@pytest.mark.parametrize("values", [RAMP / np.float32(127.5) - 1, RAMP / np.float32(51)])
def test_floats_from_minus_one_or_of_no_usual_range_are_seen_whole(values):
    assert np.abs(decoded(encode(values, "TIFF"))[..., 0] - RAMP).max() <= 1


def test_a_depth_that_the_file_states_is_followed():
    content = encode(RAMP.astype(np.uint16) * 4, "TIFF", tiffinfo={281: 1023})
    assert np.abs(decoded(content)[..., 0] - RAMP).max() <= 1


def colour_tiff(values, compressed):
    pixels = values.astype("<u2").tobytes()
    pixels = zlib.compress(pixels) if compressed else pixels
    pixels += bytes(len(pixels) % 2)
    tags = {256: 16, 257: 16, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8, 277: 3}
    tags |= {278: 16, 279: len(pixels)}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    head = b"II*\0" + struct.pack("<I", 8 + len(pixels))
    return head + pixels + struct.pack("<H", len(tags)) + directory + bytes(4)


def colour_png(values):
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    chunks = (header, b"IDAT" + zlib.compress(lines), b"IEND")
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("top", [4095, 65535])
def test_colour_of_twelve_and_of_sixteen_bits(top):
    colour = np.dstack([RAMP, RAMP.T, RAMP[::-1]])
    values = np.rint(colour * (top / 255)).astype(np.uint16)
    for content in (colour_tiff(values, False), colour_tiff(values, True), colour_png(values)):
        np.testing.assert_array_equal(decoded(content), colour)


def icon(shape):
    return Image.fromarray(np.dstack([np.full((16, 16, 3), 255), 255 * shape]).astype(np.uint8))


def test_a_white_icon_is_laid_over_black():
    np.testing.assert_array_equal(decoded(encode(icon(RAMP > 99)))[..., 0], 255 * (RAMP > 99))


def test_a_classifier_sees_deep_images_and_white_icons_as_ordinary_ones(tmp_path):
    shapes = {"rows": RAMP > 127, "columns": RAMP.T > 127}
    model = FewShotClassifier(encoder=str(write_model(tmp_path)))
    plain = [(255 * shape).astype(np.uint8) for shape in shapes.values()]
    expected = model.fit(plain, [*shapes]).predict_proba(plain)
    assert np.abs(expected[0] - expected[1]).max() > 0.1
    for deep in (
        [encode(np.uint16(4095) * shape, "TIFF") for shape in shapes.values()],
        [np.uint16(4095) * shape for shape in shapes.values()],
        [encode(np.float32(1.02) * shape, "TIFF") for shape in shapes.values()],
        [encode(icon(shape)) for shape in shapes.values()],
    ):
        np.testing.assert_allclose(model.predict_proba(deep), expected, atol=1e-4)
