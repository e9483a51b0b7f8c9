"""How well two thumbnails match, once one is moved, zoomed, mirrored or turned to fit the other."""

import functools

import numpy as np

from protodiff_jax.labelling.seen import SIDE

# The middle of one thumbnail, this many pixels wide, is looked for in the other.
_WINDOW = 16
_SHIFTS = np.linspace(-0.15, 0.15, 13) * SIDE
_ZOOMS = (0.8, 0.9, 1.0, 1.11, 1.25)
# Only the detail between these two blurs is compared. Coarser shapes, such as a dark thing on a
# light ground, match between unrelated photographs, and finer ones do not survive a shift.
_FINE, _COARSE = 0.5, 2.0


def misfits(thumbnail: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of the others, 1 − its correlation with the thumbnail where they fit best."""
    detail = _detail(thumbnail[None])[0]
    windows = []
    for zoom in _ZOOMS:
        sampler = _sampler(zoom)
        grid = (sampler @ detail @ sampler.T).reshape(len(_SHIFTS), _WINDOW, len(_SHIFTS), _WINDOW)
        windows.append(grid.swapaxes(1, 2).reshape(-1, _WINDOW**2))
    margin = (SIDE - _WINDOW) // 2
    middles = _detail(others)[:, margin:-margin, margin:-margin]
    sides = middles, middles[:, :, ::-1]
    poses = np.stack([np.rot90(side, turn, (1, 2)) for side in sides for turn in range(4)], axis=1)
    correlations = _patterns(np.concatenate(windows)) @ _patterns(poses.reshape(-1, _WINDOW**2)).T
    return np.maximum(1 - correlations.max(0).reshape(len(others), -1).max(1), 0)


def _detail(thumbnails: np.ndarray) -> np.ndarray:
    grey = thumbnails.reshape(-1, SIDE, SIDE, 3).mean(3, dtype=np.float32)
    fine, coarse = _blur(_FINE), _blur(_COARSE)
    return fine @ grey @ fine.T - coarse @ grey @ coarse.T


def _patterns(windows: np.ndarray) -> np.ndarray:
    """At mean 0 and length 1. A blank window, whose detail is only rounding, matches nothing."""
    centred = windows - windows.mean(1, keepdims=True)
    return centred / np.sqrt(np.einsum("ij,ij->i", centred, centred) + 1)[:, None]


@functools.cache
def _blur(width: float) -> np.ndarray:
    """The matrix of a Gaussian blur along one axis."""
    pixels = np.arange(SIDE, dtype=np.float32)
    weights = np.exp(-np.square((pixels[:, None] - pixels) / width) / 2)
    return weights / weights.sum(1, keepdims=True)


@functools.cache
def _sampler(zoom: float) -> np.ndarray:
    """The matrix that interpolates, along one axis, each pixel of the window at each shift."""
    offsets = zoom * (np.arange(_WINDOW) - (_WINDOW - 1) / 2)
    places = np.clip((SIDE - 1) / 2 + _SHIFTS[:, None] + offsets, 0, SIDE - 1).reshape(-1, 1)
    return np.maximum(1 - np.abs(places - np.arange(SIDE)), 0).astype(np.float32)
