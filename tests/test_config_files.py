"""Shipped configs, and copies of them that a user has edited."""

import shutil

import pytest

from protodiff_jax import UserError, configuration
from protodiff_jax.config_files import SHIPPED
from protodiff_jax.configuration import load_request
from protodiff_jax.models import checks


def test_an_edit_in_a_clone_is_used(tmp_path):
    folder = shutil.copytree(SHIPPED, tmp_path / "configs", ignore=shutil.ignore_patterns("__py*"))
    text = (folder / "base.py").read_text(encoding="utf-8")
    (folder / "base.py").write_text(text.replace("config.seed = 0", "config.seed = 7"), "utf-8")
    edited, shipped = load_request(f"{folder}/mini_5shot.py:cpu"), load_request("mini_5shot:cpu")
    assert (edited.settings["seed"], shipped.settings["seed"]) == (7, 0)


def test_a_key_that_reaches_no_field_is_an_error(monkeypatch):
    settings = configuration.defaults() | {"learner.shrinkge": 0.5}
    monkeypatch.setattr(checks, "defaults", lambda: settings)
    with pytest.raises(UserError, match="learner.shrinkge reaches no field"):
        checks.check_settings(settings)
