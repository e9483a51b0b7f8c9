"""`tune`, on a tiny encoder that is nearly blind to which way an arrow points."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from protodiff_jax import FewShotClassifier, UserError, hub
from protodiff_jax.labelling import tuning
from protodiff_jax.training import fine_tuning
from tests.tiny_models import write_model


def arrow(side, seed):
    """Lighter towards one side, under blotches of any colour. Mirrored, it is the other class."""
    random = np.random.default_rng([seed, side == "left"])
    slope = np.linspace(-30, 30, 6)[None, :, None] * (1 if side == "right" else -1)
    levels = random.uniform(70, 190, 3) + slope + random.normal(0, 12, (6, 6, 3))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8)).resize((24, 24))


def write(folder, seeds, label=lambda side, seed: side):
    for side in ("left", "right"):
        for seed in seeds:
            os.makedirs(f"{folder}/{label(side, seed)}", exist_ok=True)
            arrow(side, seed).save(f"{folder}/{label(side, seed)}/{side}{seed}.png")


@pytest.fixture
def tune(cli, tmp_path, monkeypatch):
    """Runs `tune` in a folder with `encoder`, `support` and `new`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fine_tuning, "_RATE", 7e-3)  # Random weights have far to go.
    monkeypatch.setattr(tuning, "EFFORTS", (tuning.Effort(16, 40),))
    write_model(Path("encoder"))
    write("support", range(18))
    write("new", range(100, 140))
    return lambda *flags: cli("tune", "--encoder=encoder", "--support=support", "--out=t", *flags)


def predicted(cli, *flags):
    status, table, log = cli("predict", "--query=new", "--truth=new", *flags)
    assert status == 0, log
    return table, float(re.search(r"Accuracy: ([\d.]+)%", log)[1]), log


def test_tuning_gains_resumes_and_gives_a_folder_that_stands_alone(tune, cli, monkeypatch):
    runs, run = [], fine_tuning.Tuner.run

    def killed_in_the_third(*given):
        runs.append(given)
        if len(runs) == 3:
            raise KeyboardInterrupt
        return run(*given)

    monkeypatch.setattr(fine_tuning.Tuner, "run", killed_in_the_third)
    assert tune()[0] == 130
    assert "unfinished" in cli("embed", "--encoder=t", "--data=new", "--out=f.npz")[2]
    status, said, log = tune()
    assert (status, len(runs), "Resuming" in log) == (0, 5, True)
    before, after = map(float, re.findall(r"([\d.]+)%", said))
    assert tune()[:2] == (0, said) and len(runs) == 5
    assert "other examples" in tune("--support=new")[2]

    _, frozen, _ = predicted(cli, "--encoder=encoder", "--support=support")
    shutil.rmtree("encoder")
    os.rename("t", "moved")
    table, accuracy, log = predicted(cli, "--encoder=moved", "--support=support", "--save=model")
    assert after > before + 15 and accuracy > frozen + 10 and abs(accuracy - after) < 12
    assert "tuned on these examples" in log and "Leave-one-out" not in log
    log = cli("predict", "--model=model", "--query=support", "--truth=support")[2]
    assert "no accuracy to report" in log

    flags = "--encoder=moved", "--way=2", "--episodes=2", "--method=cosine"
    tables = [cli("eval", f"--data={data}", *flags)[1] for data in ("support", "new")]
    assert ["has seen these classes" in each for each in tables] == [True, False]

    assert cli("export", "--model=model", "--out=shop")[0] == 0
    shutil.rmtree("moved")
    assert predicted(cli, "--model=shop")[0] == table
    pytest.importorskip("onnxruntime")
    assert cli("export", "--model=shop", "--out=shop.onnx")[0] == 0  # It checks the answers.

    (file,) = Path("shop").rglob("tuned.safetensors")
    file.write_bytes(file.read_bytes()[:-40] + bytes(range(40)))
    with pytest.raises(UserError, match="damaged"):
        hub.load_pretrained(file.parent)


def test_crops_under_random_labels_are_learnt_by_heart_and_show_no_gain(tune, cli):
    write("random", range(8), lambda side, seed: "ab"[seed % 2])
    for file in [*Path("random").glob("*/*")]:
        for n in (1, 2):
            Image.open(file).crop((n, 0, 22 + n, 22)).save(file.with_suffix(f".rf.{n}.png"))
        file.rename(file.with_suffix(".rf.0.png"))
    status, said, _ = tune("--support=random")
    assert status == 0 and "on 16 images" in said and "frozen encoder's answers" in said
    tables = [predicted(cli, f"--encoder={x}", "--support=support")[0] for x in ("t", "encoder")]
    assert tables[0] == tables[1]


def test_from_python_with_one_example_a_class_nothing_is_tuned(tune):
    images, labels = [arrow("left", 0), arrow("right", 0)], ["left", "right"]
    model = FewShotClassifier(encoder="encoder").tune(images, labels, "t")
    assert model.tuning_ == {"examples": 0, "before": None, "after": None, "tuned": False}
    assert (model.encoder, model.predict(images).tolist()) == ("t", labels)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--out=new", "holds other files"),
        ("--out=support", "overwrite the data"),
        ("--out=encoder/config.json", "is not a folder"),
        ("--minutes=0", "above 0"),
        ("--support=support/left", "no class folders"),
    ],
)
def test_a_mistake_is_refused_before_the_work(flag, cause, tune):
    status, _, log = tune(flag)
    assert (status, cause in log, os.path.exists("t")) == (2, True, False)


@pytest.mark.parametrize("name", ["{}/siglip", "{}/resnet"])
def test_every_kind_of_network_learns_and_a_run_ends_when_its_time_does(name, tmp_path):
    for family in ("siglip", "resnet"):
        write_model(tmp_path / family, family)
    embedder = hub.load_pretrained(name.format(tmp_path))
    images, labels = [arrow(side, n) for side in ("left", "right") for n in range(6)], [0, 1]
    pixels, labels = np.stack([*map(embedder.prepare, images)]), np.repeat(labels, 6)
    tuner, losses = fine_tuning.Tuner(embedder.network), []
    head = fine_tuning.Head.of(embedder.encode(pixels), labels, 2)
    state = tuner.begin(head)
    for _ in range(8):
        state, loss = tuner.step(state, pixels, labels, tuner.rate)
        losses.append(loss)
    assert losses[-1] < losses[0]
    shares = []
    tuner.run(images, labels, head, 10**9, 1e-9, shares.append)
    assert sum(shares) == pytest.approx(1) and len(shares) <= 2


def test_the_gradient_in_bfloat16_is_that_in_float32(tmp_path):
    embedder = hub.load_pretrained(write_model(tmp_path))
    pixels = np.stack([embedder.prepare(arrow("left", seed)) for seed in range(12)])
    labels, found = np.arange(12) % 2, []
    for bfloat16 in (False, True):
        tuner = fine_tuning.Tuner(embedder.network, bfloat16)
        head = fine_tuning.Head.of(embedder.encode(pixels), labels, 2)
        state, _ = tuner.step(tuner.begin(head), pixels, labels, 0.0)
        found.append(
            np.concatenate([x.ravel() for x in state.optimizer.inner_state[0].mu.values()])
        )
    assert np.linalg.norm(found[1] - found[0]) < 0.1 * np.linalg.norm(found[0])
