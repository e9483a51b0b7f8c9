"""The plug-in of docs/extending.md works as that page says."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from protodiff_jax import UserError, plugins, register
from protodiff_jax.data import open_dataset
from protodiff_jax.data.layouts import LAYOUTS
from tests.layout_files import encode, put
from tests.plans import write_vectors

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
*PARTS, LAYOUT = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SMOKE = ["--config=mini_1shot:smoke", "--data=data.npz", "--workdir=run"]


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Runs a command in a folder with the plug-in. Like a new process, it knows no earlier one."""
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("\n".join(PARTS), encoding="utf-8")
    write_vectors("data.npz")

    def fresh(*words):
        monkeypatch.setattr(plugins, "REGISTERED", {})
        return cli(*words)

    return fresh


def change_plugin():
    Path("mine.py").write_text("\n".join(PARTS).replace("10 *", "-10 *"), encoding="utf-8")


def accuracies(path):
    return {row["method"]: row["accuracy"] for row in json.loads(Path(path).read_text())["results"]}


def test_a_forgotten_plugin_and_logits_of_the_wrong_shape_are_named(run):
    train = [*SMOKE, "--config.encoder.name=identity", "--config.methods=shrunk"]
    assert "--plugin" in run(*train, "--config.learner.shrinkage=0.5")[2]
    code = "\n".join(PARTS).replace("temperature=1.0)", "temperature=1.0).T")
    Path("mine.py").write_text(code, encoding="utf-8")
    status, _, err = run(*train, "--plugin=mine.py")
    assert status and "Shrunk.logits returned the shape (5, 75)" in err


def test_a_learner_and_a_generator_train_evaluate_and_report(run):
    train = [*SMOKE, "--config.encoder.name=identity", "--config.learner.shrinkage=0.5"]
    train += ["--config.methods=protonet,shrunk+linear", "--config.generator.must_win=false"]
    status, _, err = run(*train, "--plugin=mine.py")
    assert status == 0, err
    stored, trained = (
        json.loads(Path("run/config.json").read_text()),
        accuracies("run/results.json"),
    )
    assert stored["config"]["learner.shrinkage"] == 0.5 and "plugins.linear" in stored["config"]
    assert trained["shrunk+linear"] > 35
    evaluate = "eval", "--workdir=run", "--data=data.npz", "--out=again.json"
    assert run(*evaluate, "--plugin=mine.py")[0] == 0
    assert accuracies("again.json") == pytest.approx(trained, abs=0.06)
    assert run("report", "--workdir=run", "--plugin=mine.py")[0] == 0

    status, _, err = run(*evaluate)
    assert status == 0 and "plug-in shrunk are left out" in err
    assert [*accuracies("again.json")] == [*trained][:-1]
    assert run("report", "--workdir=run")[0] == 0
    assert "plug-in shrunk are left out" in Path("run/report.html").read_text(encoding="utf-8")

    change_plugin()
    assert "plug-in shrunk has changed" in run(*evaluate, "--plugin=mine.py")[2]
    status, _, err = run(*train, "--plugin=mine.py")
    assert (status, "code has changed" in err) == (2, True)


def test_a_learner_with_no_weights_is_scored_with_no_workdir(run):
    command = "eval", "--plugin=mine.py", "--encoder=identity", "--data=data.npz", "--episodes=20"
    command += "--method=cosine,shrunk", "--out=out.json"

    def gain(shrinkage):
        assert run(*command, f"--config.learner.shrinkage={shrinkage}")[0] == 0
        row = json.loads(Path("out.json").read_text())["results"][1]
        assert (row["method"], row["baseline"]) == ("shrunk", "cosine")
        return row["gain"]

    assert gain(0) == 0
    assert gain(2) < -20  # Each mean goes past the centre, to the wrong side.
    weighted = "    def setup(self):\n        self.scale = self.param('scale', lambda _: 1.0)\n\n"
    code = PARTS[0].replace("    def logits", f"{weighted}    def logits")
    Path("mine.py").write_text(code, encoding="utf-8")
    status, _, err = run(*command)
    assert (status, "shrunk has weights" in err) == (2, True)


def test_an_encoder_trains_and_is_named_when_it_is_missing(run):
    flags = (
        "--config.encoder.name=projection",
        "--config.encoder.size=6",
        "--config.methods=protonet",
    )
    assert run(*SMOKE, *flags, "--plugin=mine.py")[0] == 0
    embed = "embed", "--workdir=run", "--data=data.npz", "--out=out.npz"
    assert run(*embed, "--plugin=mine.py")[0] == 0
    assert np.load("out.npz")["features"].shape[1] == 6
    status, _, err = run(*embed)
    assert (status, "projection is a plug-in" in err) == (2, True)


SWEEP = """
from protodiff_jax.ablation import Ablation, Row
from protodiff_jax.configs import mini_1shot

def get_config():
    config = mini_1shot.get_config("smoke")
    config.encoder.name = "identity"
    return {"mine": Ablation("Mine", config, [Row("half", {"learner.shrinkage": 0.5}, "shrunk")])}
"""


def test_a_sweep_trains_a_changed_plugin_again(run):
    Path("sweep.py").write_text(SWEEP)

    def swept():
        assert run("sweep", "--config=sweep.py", *SMOKE[1:], "--plugin=mine.py")[0] == 0
        return json.loads(Path("run/mine.json").read_text())["rows"][0]["accuracy"]

    assert swept() > 35
    change_plugin()
    assert swept() < 20


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--config.methods=shrunk"], "needs its --plugin"),
        (["--plugin=absent.py"], "There is no plug-in absent.py"),
        (["--plugin=data.npz"], "The plug-in data.npz failed"),
        (["--plugin=mine.py", "--config.learner.shrinkage=1"], "does not use"),
        (["--plugin=mine.py", "--config.learner.shrinkage=much"], "takes a number"),
    ],
)
def test_mistakes_are_named(run, words, message):
    status, _, err = run(*SMOKE, *words)
    assert (status, message in err) == (2, True), err


def test_a_built_in_name_cannot_be_taken():
    for name in ("protonet", "lda", "simpleshot", "conv4", "a+b"):
        with pytest.raises(UserError, match="name"):
            register(name)


def test_a_new_layout_is_recognised(monkeypatch, tmp_path):
    exec(LAYOUT, found := {})
    monkeypatch.setitem(LAYOUTS, "dashes", found["read"])
    for shade, name in enumerate(["wren--1", "owl--1", "owl--2"]):
        put(tmp_path / f"{name}.jpg", encode(np.full((8, 8, 3), 99 * shade, np.uint8), "JPEG"))
    dataset = open_dataset(tmp_path)
    assert (dataset.layout, dataset.splits["test"].classes) == ("dashes", ("owl", "wren"))
    assert dataset.splits["test"].labels.tolist() == [0, 0, 1]
