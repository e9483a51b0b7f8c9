"""The arithmetic between one label and the next, on a large collection. Linux only.

    python -m benchmarks.speed.labelling_loop [--images=10000 --classes=81 --labels=486]

The features are random, and as many as the default encoder's. Times are medians of five labels.
"""

import argparse
import resource
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from protodiff_jax.hub.names import DEFAULT_ENCODER
from protodiff_jax.labelling import checks, queue
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.labelling.seen import LEVELS, Seen

ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"images": 10_000, "classes": 81, "labels": 486}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    labeller = Labeller(encoder=DEFAULT_ENCODER)
    embedder = labeller.open()[1]
    assert embedder is not None
    labels, shape = (
        np.arange(arguments.images) % arguments.classes,
        (arguments.images, embedder.width),
    )
    features = np.empty(shape, np.float16 if arguments.images > 38_000 else np.float32)
    for label in range(arguments.classes):
        rows = features[label :: arguments.classes]
        rows[:] = random.normal(size=shape[1]) / 5 + random.standard_normal(rows.shape, np.float32)
    count = arguments.labels + ROUNDS
    looks = random.integers(256, size=(count, LEVELS + 8), dtype=np.uint8)
    given = Seen.of(features[:count].astype(np.float32), looks)
    labeller = labeller.learn(given.rows(np.arange(arguments.labels)), labels[: arguments.labels])
    times = defaultdict(list)

    def timed(name: str, function: Callable[..., Any], *values: Any, **more: Any) -> Any:
        start = time.process_time(), time.perf_counter()
        result = function(*values, **more)
        times[name].append([time.process_time() - start[0], time.perf_counter() - start[1]])
        return result

    for done in range(arguments.labels + 1, count + 1):
        waiting = np.arange(done, arguments.images)
        labeller = timed("The fit", labeller.relearn, given.rows(np.arange(done)), labels[:done])
        found = timed("Every image's guess", queue.guesses, labeller, features)
        timed("The next 20", queue.next_to_label, labeller, features, waiting, 20, sample=2048)
        timed("New groups", queue.new_groups, labeller, features, waiting)
        timed("Reasons for 20", queue.nearest_examples, labeller, features[:20], found.best[:20])
        timed("The recent change", checks.recent_change, labeller, features[waiting[:1000]])
    print("| Work | CPU seconds | Seconds |\n|---|---|---|")
    for name, each in times.items():
        print("| {} | {:.2f} | {:.2f} |".format(name, *np.median(each, axis=0)))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
