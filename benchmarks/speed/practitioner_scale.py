"""The time and peak memory of `predict` on many queries and on many classes. Linux only.

    python -m benchmarks.speed.practitioner_scale

The images are noise. The default encoder sees them at 28 pixels, which keeps its weights and the
size of its features, and takes minutes instead of hours.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

LAUNCHER = Path(__file__).parents[2] / "launch" / "main.py"


def write_images(folder: Path, count: int, random: np.random.Generator) -> None:
    folder.mkdir(parents=True)
    for number in range(count):
        Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
            folder / f"{number}.bmp"
        )


def measure(root: Path, encoder: str, way: int, shot: int, queries: int) -> str:
    """Runs `predict` with an empty cache, and returns a row of the table."""
    random = np.random.default_rng(0)
    for label in range(way):
        write_images(root / "support" / str(label), shot, random)
    write_images(root / "query", queries, random)
    flags = ["--support=support", "--query=query", "--out=labels.csv", "--report=labels.html"]
    process = subprocess.Popen(
        [sys.executable, LAUNCHER, "predict", f"--encoder={encoder}", "--unknown", *flags],
        cwd=root,
        env=os.environ | {"PROTODIFF_CACHE": str(root / "cache")},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status or len((root / "labels.csv").read_text().splitlines()) != queries + 1:
        sys.exit("predict did not label every query.")
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    return f"| {way:,} | {shot} | {queries:,} | {seconds:.0f} | {peak:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="facebook/dinov2-small@28:readouts")
    parser.add_argument("--sizes", default="5x5x100000,2000x3x1000", help="WAYxSHOTxQUERIES,...")
    arguments = parser.parse_args()
    print("| Classes | Shots | Queries | CPU seconds | Peak memory, GB |\n" + "|---" * 5 + "|")
    for size in arguments.sizes.split(","):
        with tempfile.TemporaryDirectory() as root:
            print(measure(Path(root), arguments.encoder, *map(int, size.split("x"))), flush=True)


if __name__ == "__main__":
    main()
