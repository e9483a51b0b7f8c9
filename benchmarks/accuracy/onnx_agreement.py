"""How often an exported ONNX file gives its classifier's label, on photos of mixed sizes.

    python -m benchmarks.accuracy.onnx_agreement --data=DIR --python=VENV/bin/python [ENCODER ...]

--python runs the files. It needs onnxruntime and Pillow, and must not have JAX.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.accuracy.practitioner_sets import open_sets
from protodiff_jax import FewShotClassifier
from protodiff_jax.data.images import read_image
from protodiff_jax.hub import DEFAULT_ENCODER

ENCODERS = (DEFAULT_ENCODER, "best", "timm/resnet18.a1_in1k:layers", "mini-resnet12")
_RUN = """
import importlib.util, json, sys, time
import numpy, onnxruntime
from PIL import Image

assert importlib.util.find_spec("jax") is None
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, started = onnxruntime.InferenceSession(sys.argv[1], options), time.process_time()
images = (numpy.asarray(Image.open(file)) for file in sys.argv[2:])
found = [session.run(None, {"image": image})[0].tolist() for image in images]
json.dump([found, (time.process_time() - started) / len(found)], sys.stdout)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoders", nargs="*", default=ENCODERS)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--python", required=True)
    parser.add_argument("--photos", type=int, default=400)
    arguments = parser.parse_args()
    sets = {"all": (["clothing", "trash", "hand-signs"], 24)}
    photos, random = open_sets(arguments.data, sets)["all"], np.random.default_rng(0)
    files, support = np.array(photos.files), next(photos.draws(2, 1))
    alone = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        queries: list[Path] = []
        file = Path(folder, "model.onnx")
        for source in random.permutation(files[~support])[: arguments.photos]:
            image, factor = read_image(source), 2 ** random.uniform(-1, 3)
            queries.append(Path(folder, f"{len(queries)}.jpg"))
            image.resize((round(image.width * factor), round(image.height * factor))).save(
                queries[-1]
            )
        table = []
        for encoder in arguments.encoders:
            model = FewShotClassifier(encoder=encoder).fit(files[support], photos.labels[support])
            model.export(file, overwrite=True)
            command = [arguments.python, "-c", _RUN, file, *queries]
            found, seconds = json.loads(subprocess.check_output(command, env=alone))
            ours, theirs = model.predict_proba(queries), np.array(found)
            row = {
                "Encoder": encoder,
                "Same label": f"{(ours.argmax(1) == theirs.argmax(1)).sum()} of {len(queries)}",
                "Greatest gap in a probability": f"{np.abs(ours - theirs).max():.3f}",
                "File": f"{file.stat().st_size / 1e6:.0f} MB",
                "Seconds a photo": f"{seconds:.2f}",
            }
            table.append(row)
    print(tabulate(table, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
