"""The CPU time from a new Python process to its first label, with a saved classifier.

    python -m benchmarks.speed.first_label [CHECKOUT ...]

Each checkout, by default this one, fits and saves its own classifier with the default encoder. They
then take turns to load it and label an image that the cache lacks.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

_OPENING = """
import os, time
from PIL import Image
from protodiff_jax import FewShotClassifier
def noise():
    return Image.frombytes("RGB", (256, 256), os.urandom(256 * 256 * 3))
"""
_FIT = """
model = FewShotClassifier(encoder="facebook/dinov2-small:readouts")
model.fit([noise() for _ in range(10)], [*"abcde"] * 2).save("saved")
"""
_LABEL = """
FewShotClassifier.load("saved").predict([noise()])
print(time.process_time())
"""


def run(checkout: Path, folder: Path, program: str) -> bytes:
    folder.mkdir(exist_ok=True)
    places = {"PYTHONPATH": str(checkout.resolve()), "PROTODIFF_CACHE": str(folder / "cache")}
    command = [sys.executable, "-c", _OPENING + program]
    return subprocess.check_output(command, cwd=folder, env=os.environ | places)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path, default=[Path(__file__).parents[2]])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        places = [(each, Path(root, str(n))) for n, each in enumerate(arguments.checkouts)]
        for place in places:
            run(*place, _FIT)
        rounds = [[float(run(*place, _LABEL)) for place in places] for _ in range(arguments.rounds)]
    for checkout, times in zip(arguments.checkouts, zip(*rounds, strict=True), strict=True):
        print(f"{statistics.median(times):5.1f} s  {checkout}")


if __name__ == "__main__":
    main()
