"""A stage 1 that is packed and unpacked goes on from where it was."""

import numpy as np
import pytest

from benchmarks.accuracy.carry_stage_one import pack, unpack
from protodiff_jax.errors import UserError
from protodiff_jax.workdir import checkpoints
from protodiff_jax.workdir.folder import Workdir
from tests.plans import write_vectors


def test_a_carried_stage_resumes_with_its_weights_and_its_curve(cli, tmp_path):
    flags = [
        "--config=mini_1shot:smoke",
        write_vectors(tmp_path / "vectors.npz"),
        "--config.encoder.name=mlp",
        "--config.methods=meta_baseline",
        "--config.pretrain.optimizer=muon",
        "--config.pretrain.validate_every=4",
        "--config.pretrain.steps=4",
    ]
    here, there, file = Workdir(tmp_path / "here"), Workdir(tmp_path / "there"), tmp_path / "file"
    assert cli(*flags, f"--workdir={here.path}")[0] == 0
    weights, record = here.load_weights("pretrain")
    like = {"latest": {"params": weights["params"]}}
    latest = checkpoints.restore(here.path / "checkpoints/pretrain", like)[0]["latest"]

    pack(here.path / "checkpoints/pretrain", file)
    unpack(there.path / "checkpoints/pretrain", file)
    status, _, err = cli(*flags, f"--workdir={there.path}")
    assert (status, "Resuming pretrain at step 4" in err) == (0, True)
    carried, carried_record = there.load_weights("pretrain")
    assert carried_record["validation"] == record["validation"]
    for name, layer in latest["params"]["encoder"].items():
        for kind, array in layer.items():
            expected = array.astype(np.float16) if kind == "kernel" else array
            np.testing.assert_array_equal(carried["params"]["encoder"][name][kind], expected)

    with pytest.raises(UserError, match="already has checkpoints"):
        unpack(there.path / "checkpoints/pretrain", file)
