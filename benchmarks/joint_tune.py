"""Tunes the rival methods on validation classes, and prints the settings that are best on average.

    python -m benchmarks.joint_tune --data=data
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import joint_features
from benchmarks.joint_episodes import POOLS, Cell
from protodiff_jax.files import write_json
from protodiff_jax.methods import alpha_tim, bd_cspn, imp, pt_map, soft_kmeans

FORMAT = 1
TUNED = Path(__file__).with_name("joint_tuned.json")
VALIDATION = (("resnet18", "mini-val"), ("dinov2", "mini-val"), ("resnet18", "omniglot-val"))
# Uncentred features are all alike, and need a higher temperature.
_VIEWS = ((0.0, 20.0), (0.0, 40.0), (0.0, 90.0), (0.6, 12.0), (0.6, 25.0), (0.6, 50.0))
_VIEWS += ((1.0, 4.0), (1.0, 7.0), (1.0, 12.0), (1.0, 25.0))  # type: ignore[assignment]
GRIDS: dict[str, list[Any]] = {
    "soft_kmeans": [
        soft_kmeans.Settings(*view, steps, weight)
        for view in _VIEWS
        for steps, weight in ((1, 0.3), (3, 0.3), (2, 1.0), (4, 1.0), (12, 1.0))
    ],
    "bd_cspn": [
        bd_cspn.Settings(*values)
        for values in itertools.product((0.0, 0.6, 1.0), (1.0, 3.0, 6.0), (0.0, 1.0))
    ],
    "alpha_tim": [
        alpha_tim.Settings(*view, alpha, rate, 40)
        for view in ((0.0, 15.0), (0.5, 8.0), (1.0, 4.0), (1.0, 8.0))
        for alpha, rate in itertools.product((1.0, 2.0, 5.0), (0.003, 0.012))
    ],
    "pt_map": [
        pt_map.Settings(1.0, power, sharpness, rate, 15, 3)
        for power, sharpness, rate in itertools.product((0.5, 1.0), (3.0, 6.0, 12.0), (0.05, 0.3))
    ],
    "imp": [
        imp.Settings(*values)
        for values in itertools.product((0.0, 1.0), (1.0, 1.3, 2.0), (0.02, 0.08))
    ],
}


def main() -> None:
    parser = joint_features.parser(__doc__)
    parser.add_argument("--episodes", type=int, default=150)
    parser.add_argument("--out", type=Path, default=TUNED)
    flags = parser.parse_args()
    best: dict[str, dict[str, list]] = {}
    totals = {name: np.zeros(len(grid)) for name, grid in GRIDS.items()}
    for (encoder, part), shot, pool in itertools.product(VALIDATION, (1, 5), POOLS):
        cell = Cell(*joint_features.load(flags, encoder, part), shot, pool, flags.episodes)
        for name, grid in GRIDS.items():
            means = np.array([cell.rival(name, settings).mean() for settings in grid])
            totals[name] += means
            chosen = grid[means.argmax()]
            best.setdefault(f"{name} {shot}-shot {pool}", {})[f"{encoder} {part}"] = list(chosen)
            print(f"{encoder} {part} {shot}-shot {pool} {name}: {means.max():.2f} {chosen}", flush=True)
    write_json(flags.out, {"format": FORMAT, "settings": best})
    for name, grid in GRIDS.items():
        print(f"On average, {name}: {grid[totals[name].argmax()]}")


if __name__ == "__main__":
    main()
