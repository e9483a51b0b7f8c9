"""What `tune` gains over the untuned default, and over `lda` on the frozen encoder.

    python -m benchmarks.accuracy.practitioner_tuning --data=DIR [--sets=trash,...] [--shots=4,12]

Every draw runs `tune` whole, with its defaults, and all three classifiers answer the same other
images. Every task gets one draw before any gets a second. Finished draws are kept in --out, so a
rerun goes on, and --draws=0 prints what is there.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from benchmarks.accuracy import practitioner_sets
from benchmarks.accuracy.practitioner_sets import Photos, open_sets
from protodiff_jax import FewShotClassifier
from protodiff_jax.hub.names import DEFAULT_ENCODER, PLAIN_ENCODER
from protodiff_jax.runtime import process

SETS = practitioner_sets.REPORTING | {"hand signs": (["hand-signs"], -40)}
# Grocery has 11 photos of a product, so it keeps three for the test.
_FEWEST_QUERIES = 3


def one_draw(photos: Photos, support: np.ndarray, minutes: float) -> dict[str, Any]:
    files = np.array(photos.files)
    examples, truth = (files[support], photos.labels[support]), photos.labels[~support]
    models = {
        "lda": FewShotClassifier("lda", encoder=PLAIN_ENCODER).fit(*examples),
        "default": FewShotClassifier(encoder=DEFAULT_ENCODER).fit(*examples),
    }
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        models["tune"] = FewShotClassifier().tune(*examples, folder, minutes=minutes)
        row = {"seconds": time.process_time() - started, **models["tune"].tuning_}
        for name, model in models.items():
            chances = model.predict_proba(files[~support])
            row[name] = 100 * np.mean(model.classes_[chances.argmax(1)] == truth)
            row[f"{name} confidence"] = 100 * chances.max(1).mean()
    return row


def summary(task: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    def column(key: str) -> np.ndarray:
        return np.array([row[key] for row in rows], float)

    gains = column("tune") - column("default")
    held_out = np.where(column("tuned"), column("after"), column("before"))
    return {
        "Task": task,
        "Kept": f"{int(column('tuned').sum())} of {len(rows)}",
        **{key: f"{column(key).mean():.1f}" for key in ("lda", "default", "tune")},
        "Over lda": f"{(column('tune') - column('lda')).mean():+.1f}",
        "Over the default": f"{gains.mean():+.1f}",
        "Draw by draw": ", ".join(f"{gain:+.1f}" for gain in gains),
        "Held out": f"{held_out.mean():.1f}",
        "Confidence": f"{column('tune confidence').mean():.1f}",
        "CPU seconds": f"{column('seconds').mean():.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--sets", default=",".join(SETS))
    parser.add_argument("--shots", default="4,12")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/tuning.json"))
    arguments = parser.parse_args()
    process.prepare(on_pod=False, trains=False)
    done = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    sets = {name: SETS[name] for name in arguments.sets.split(",")}
    tasks = [
        (name, photos, min(int(shot), abs(sets[name][1]) - _FEWEST_QUERIES))
        for name, photos in open_sets(arguments.data, sets).items()
        for shot in arguments.shots.split(",")
    ]
    for draw, (name, photos, shot) in itertools.product(range(arguments.draws), tasks):
        rows = done.setdefault(f"{name}, {shot} shots", [])
        if len(rows) == draw:
            rows.append(one_draw(photos, [*photos.draws(shot, draw + 1)][-1], arguments.minutes))
            arguments.out.write_text(json.dumps(done, indent=1))
    table = [summary(task, rows) for task, rows in done.items()]
    print(tabulate(table, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
