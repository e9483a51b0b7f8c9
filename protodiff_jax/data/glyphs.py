"""The built-in data set: characters drawn from the fonts that matplotlib ships.

A class is a character, and an example is one typeface's rendering of it, distorted.
"""

import importlib.metadata
import logging
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from protodiff_jax.cache import cache_dir
from protodiff_jax.data.examples import Example, Parts
from protodiff_jax.data.split_names import SPLITS
from protodiff_jax.errors import lookup
from protodiff_jax.files import atomic_path

logger = logging.getLogger(__name__)

FORMAT = 1
SIZE = 32
EXAMPLES = 20
# Classes in train, val and test, and how strongly they are distorted.
VARIANTS = {
    "glyphs": ((400, 80, 120), 1),
    "glyphs:small": ((24, 10, 10), 1),
    "glyphs:hard": ((200, 40, 60), 3),
}

_FEWEST_FACES = 12
_CANVAS = 2 * SIZE
# Characters whose blurred shapes correlate more than this are look-alikes.
_LIKENESS = 0.85

Faces = list[ImageFont.FreeTypeFont]


def read_glyphs(variant: str) -> Parts:
    """The examples of one of `VARIANTS`, which are drawn once and then kept in the cache."""
    counts, strength = lookup(VARIANTS, variant, "built-in data set")
    fonts = importlib.metadata.version("matplotlib")
    path = cache_dir("glyphs") / f"v{FORMAT}-{sum(counts)}x{strength}-matplotlib-{fonts}.npz"
    if not path.exists():
        logger.info("Drawing %d characters for the built-in data set.", sum(counts))
        codes, images = draw_glyphs(sum(counts), strength)
        with atomic_path(path) as scratch:
            np.savez(scratch, codes=codes, images=images)
    with np.load(path) as stored:
        codes, images = stored["codes"], stored["images"]
    parts: Parts = {split: [] for split in SPLITS}
    for split, code, drawings in zip(np.repeat(SPLITS, counts), codes, images, strict=True):
        label = f"U+{code:04X}"
        for number, drawing in enumerate(drawings):
            parts[split].append(Example(label, f"glyphs/{label}/{number:02}", str(path), drawing))
    return parts


def draw_glyphs(count: int, strength: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """Unlike code points in a fixed random order, and their images `[count, 20, 32, 32]`."""
    faces_of = _faces_by_character()
    # RandomState's streams, unlike Generator's, are the same in every version of NumPy.
    candidates = np.random.RandomState(0).permutation(sorted(faces_of))
    codes: list[int] = []
    images = []
    shapes = np.zeros((count, (SIZE // 2) ** 2), np.float32)
    for code in map(int, candidates):
        faces = faces_of[code]
        plain = _render(faces[0], code)
        if plain is None or (shapes @ (shape := _shape(plain))).max() > _LIKENESS:
            continue
        renderings = [drawn for face in faces if (drawn := _render(face, code)) is not None]
        if len(renderings) < _FEWEST_FACES:
            continue
        shapes[len(codes)] = shape
        codes.append(code)
        random = np.random.RandomState(code)
        picks = random.permutation(EXAMPLES) % len(renderings)
        images.append([_distort(renderings[pick], random, strength) for pick in picks])
        if len(codes) == count:
            return np.array(codes), np.array(images)
    raise RuntimeError(f"matplotlib's fonts hold only {len(codes)} unlike characters of {count}.")


def _faces_by_character() -> dict[int, Faces]:
    """The faces that have each letter, number, symbol or punctuation mark; plain sans is first."""
    import matplotlib
    from fontTools.ttLib import TTFont

    folder = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    files = [*folder.glob("DejaVu*.ttf"), *folder.glob("STIXGeneral*.ttf")]
    faces_of: dict[int, Faces] = defaultdict(list)
    for file in sorted(files, key=lambda file: file.stem):
        if "Display" not in file.name:
            face = ImageFont.truetype(file, 48, layout_engine=ImageFont.Layout.BASIC)
            with TTFont(file, lazy=True) as tables:
                for code in tables.getBestCmap() or ():
                    faces_of[code].append(face)
    return {
        code: faces
        for code, faces in faces_of.items()
        if len(faces) >= _FEWEST_FACES and unicodedata.category(chr(code))[0] in "LNSP"
    }


def _render(face: ImageFont.FreeTypeFont, code: int) -> Image.Image | None:
    """A character's ink, light on black, centred and scaled to fill most of the canvas."""
    page = Image.new("L", (128, 128))
    ImageDraw.Draw(page).text((64, 64), chr(code), fill=255, font=face, anchor="mm")
    box = page.getbbox()
    if box is None:
        return None
    left, top, right, bottom = box
    half = 0.7 * max(right - left, bottom - top)
    x, y = (left + right) / 2, (top + bottom) / 2
    square = page.crop((round(x - half), round(y - half), round(x + half), round(y + half)))
    return square.resize((_CANVAS, _CANVAS), Image.Resampling.BILINEAR)


def _shape(ink: Image.Image) -> np.ndarray:
    blurred = np.asarray(ink.reduce(4).filter(ImageFilter.GaussianBlur(0.5)), np.float32).ravel()
    centred = blurred - blurred.mean()
    return centred / np.linalg.norm(centred)


def _distort(ink: Image.Image, random: np.random.RandomState, strength: float) -> np.ndarray:
    """A random turn, stretch, shear and shift, as dark ink on white."""
    angle = strength * random.uniform(-0.2, 0.2)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix = turn @ (np.eye(2) + strength * random.uniform(-0.12, 0.12, (2, 2)))
    centre = np.full(2, _CANVAS / 2)
    offset = centre - matrix @ centre + random.uniform(-3, 3, 2)
    terms = np.column_stack([matrix, offset]).ravel().tolist()
    moved = ink.transform(ink.size, Image.Transform.AFFINE, terms, Image.Resampling.BILINEAR)
    return 255 - np.asarray(moved.reduce(_CANVAS // SIZE))
