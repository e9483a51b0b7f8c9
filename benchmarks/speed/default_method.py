"""The whole of `predict`, with no cached features: its defaults beside `lda` on `:layers`.

    python -m benchmarks.speed.default_method --support=FOLDER --query=FOLDER [--rounds=2]

Both keep their compiled code, as they would after a first run. Linux and macOS only.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LAUNCHER = Path(__file__).parents[2] / "launch" / "main.py"


def cpu_seconds(cache: Path, *flags: str) -> float:
    shutil.rmtree(cache / "features", ignore_errors=True)
    before = sum(os.times()[2:4])
    subprocess.run(
        [sys.executable, LAUNCHER, "predict", *flags],
        env=os.environ | {"PROTODIFF_CACHE": str(cache)},
        capture_output=True,
        check=True,
    )
    return sum(os.times()[2:4]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--support", required=True)
    parser.add_argument("--query", required=True)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    flags = f"--support={arguments.support}", f"--query={arguments.query}"
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(arguments.rounds):
            lda, weighed = (
                cpu_seconds(Path(folder), *flags, f"--method={each}") for each in ("lda", "weighed")
            )
            print(
                f"lda {lda:.1f} s, weighed {weighed:.1f} s: {weighed / lda:.2f} times", flush=True
            )


if __name__ == "__main__":
    main()
