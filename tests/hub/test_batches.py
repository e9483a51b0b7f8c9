"""The one loop that encodes in batches, and how a process is set up for it."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from protodiff_jax.runtime import process, sharding
from tests.layout_files import split_folders


@pytest.mark.parametrize(
    ("count", "batches"), [(1, [1]), (5, [32]), (128, [128]), (129, [256]), (600, [512, 512])]
)
def test_a_batch_is_padded_to_a_power_of_two_and_runs_at_full_precision(count, batches):
    seen = []

    def forward(scale, batch):
        seen.append((len(batch), jax.config.jax_default_matmul_precision))
        return {"scaled": scale * np.asarray(batch)}

    found = sharding.encode_rows(forward, 2, np.arange(count), 512)
    assert found["scaled"].tolist() == [*range(0, 2 * count, 2)]
    assert seen == [(size, "highest") for size in batches]


@pytest.mark.parametrize(("trains", "setting"), [(True, None), (False, "false")])
def test_only_training_takes_a_gpus_memory_at_once(trains, setting, monkeypatch):
    environment = {"JAX_PLATFORMS": "cuda", "PROTODIFF_CACHE": os.environ["PROTODIFF_CACHE"]}
    monkeypatch.setattr(os, "environ", environment)
    process.prepare(on_pod=True, trains=trains)
    assert environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") == setting


def test_decoding_folders_needs_no_library_for_heic_or_the_hub(tmp_path):
    program = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['pillow_heif', 'tokenizers', 'huggingface_hub']))\n"
        "import protodiff_jax.experiments.experiment\n"
        "from protodiff_jax.data import open_dataset\n"
        "print(open_dataset(sys.argv[1]).splits['train'].read(0).size)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, split_folders(tmp_path)])
    assert printed.strip() == b"(8, 8)"
