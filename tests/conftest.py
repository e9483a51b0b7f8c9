"""Shared fixtures. Tests run on eight simulated CPU devices, with their own cache folder."""

import contextlib
import logging
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from protodiff_jax.runtime.compilation import quick_compilation

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("quick", derandomize=True, max_examples=15, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """The tests' arrays are small, so compiling costs far more than running."""
    stack = contextlib.ExitStack()
    stack.enter_context(quick_compilation())
    config.add_cleanup(stack.close)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["PROTODIFF_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of unpacked real data sets that `$PROTODIFF_TEST_DATA` names."""
    folder = os.environ.get("PROTODIFF_TEST_DATA")
    if not folder:
        pytest.skip("real data: PROTODIFF_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and returns (status, stdout, stderr)."""
    from protodiff_jax.cli import main

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    yield run
    logging.getLogger("protodiff_jax").handlers.clear()  # They write to this test's streams.
