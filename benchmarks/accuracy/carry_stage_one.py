"""Carries an unfinished stage 1 to another machine, in an eighth of its checkpoint's size.

python -m benchmarks.accuracy.carry_stage_one pack WORKDIR FILE
python -m benchmarks.accuracy.carry_stage_one unpack WORKDIR FILE

After `unpack`, the train command resumes in the new WORKDIR. Three things are lost on the way. The
kernels are rounded to half precision. Their momentum starts from zero, and takes some tens of steps
to build up. The latest weights stand in for their running average and for the best ones.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from orbax.checkpoint import v1 as orbax

from protodiff_jax.errors import UserError
from protodiff_jax.files import check_format
from protodiff_jax.workdir import checkpoints
from protodiff_jax.workdir.folder import STAGE_ONE

FORMAT = 1
_COPIES = {
    "latest:average:": "latest:params:",
    "best:params:": "latest:params:",
    "best:statistics:": "latest:statistics:",
}


def pack(folder: Path, file: Path) -> None:
    """Writes the newest checkpoint of a folder as one small file."""
    saved = checkpoints.steps(folder)
    if not saved:
        raise UserError(f"{folder} has no checkpoint. Give a workdir whose stage 1 has begun.")
    path = (folder / str(saved[0])).resolve()
    stored = orbax.metadata(path)
    loaded: dict[str, np.ndarray] = orbax.load(path, stored.metadata)
    arrays, momenta = {}, {}
    for name, array in loaded.items():
        if name.startswith(tuple(_COPIES)):
            continue
        if ":kernel" not in name:
            arrays[name] = np.asarray(array)
        elif name.startswith("latest:params:"):
            arrays[name] = np.asarray(array, np.float16)
        else:
            momenta[name] = array.shape
    record = stored.custom_metadata["record"] | {"best_step": saved[0]}
    about = {"format": FORMAT, "record": record, "momenta": momenta}
    safetensors.numpy.save_file(arrays, file, {"stage": json.dumps(about)})


def unpack(folder: Path, file: Path) -> None:
    """Makes a checkpoint of such a file, in a folder that has none."""
    if checkpoints.steps(folder):
        raise UserError(f"{folder} already has checkpoints. Give a new workdir.")
    with safetensors.safe_open(file, "numpy") as opened:
        about = json.loads(opened.metadata()["stage"])
    check_format(about["format"], FORMAT, file)
    arrays = {name: np.zeros(shape, np.float32) for name, shape in about["momenta"].items()}
    for name, array in safetensors.numpy.load_file(file).items():
        arrays[name] = array.astype(np.float32) if array.dtype == np.float16 else array
        for copy, original in _COPIES.items():
            if name.startswith(original):
                arrays[copy + name.removeprefix(original)] = arrays[name]
    checkpoints.save(folder, int(arrays["latest:step"]), arrays, about["record"])


def main() -> None:
    actions = {"pack": pack, "unpack": unpack}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    try:
        actions[arguments.action](arguments.workdir / "checkpoints" / STAGE_ONE, arguments.file)
    except UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
