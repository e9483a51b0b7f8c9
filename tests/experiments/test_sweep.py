"""`protodiff sweep`: what is trained, what is shared, and what the tables say."""

import csv
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from protodiff_jax import published
from protodiff_jax.cli.sweep import _default_name
from protodiff_jax.configuration import flatten
from protodiff_jax.experiments import sweep
from protodiff_jax.experiments.sweep_files import load_sweep
from protodiff_jax.models.datasets import Source
from protodiff_jax.reporting import ablations

SWEEP = """
from protodiff_jax.ablation import Ablation, Row
from protodiff_jax.configs import base

def get_config():
    config = base.get_config()
    base.smoke(config)
    config.encoder.update(name="mlp", widths=(8,), frozen=True)
    config.methods = ("meta_baseline",)
    rows = [
        Row("trained"),
        Row("=same", {"sampler.samples": 3}),
        Row("stage 1", method="classifier_baseline", published=12.5),
    ]
    return {"kinds": Ablation("Kind", config, rows, shots=(1, 5)), EXTRA}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    (tmp_path / "data").mkdir()
    for split in ("train", "val", "test"):
        features = random.normal(size=(6, 1, 10)) + random.normal(size=(6, 20, 10))
        labels = np.repeat([f"{split}{number}" for number in range(6)], 20)
        np.savez(f"data/{split}.npz", features=features.reshape(120, 10), labels=labels)
    (tmp_path / "mine.py").write_text(SWEEP.replace("EXTRA", ""))
    return tmp_path


def test_a_sweep_shares_its_trainings_agrees_with_eval_and_resumes(cli, folder, monkeypatch):
    command = ("sweep", "--config=mine.py", "--data=data", "--workdir=out")
    status, printed, log = cli(*command)
    assert status == 0, log
    runs = sorted((folder / "out/runs").iterdir())
    assert [run.name.split("-")[1] for run in runs] == ["1shot", "5shot"]
    assert [(run / "checkpoints/pretrain").exists() for run in runs] == [True, False]
    assert printed.strip() == (folder / "out/kinds.md").read_text().strip()
    assert (folder / "out/kinds.png").read_bytes().startswith(b"\x89PNG")
    with open("out/kinds.csv", encoding="utf-8") as file:
        rows = {(row["setting"], row["shot"]): row for row in csv.DictReader(file)}
    assert len(rows) == 6 and all(float(row["ms"]) > 0 for row in rows.values())
    assert rows["trained", "1"]["gain"] == "" and float(rows["'=same", "5"]["gain_ci95"]) == 0
    assert [rows["stage 1", shot]["published"] for shot in "15"] == ["12.5", ""]

    methods = "--method=classifier_baseline,meta_baseline"
    assert (
        cli(
            "eval", f"--workdir={runs[1]}", "--data=data", "--episodes=50", methods, "--out=e.json"
        )[0]
        == 0
    )
    tested = {row["method"]: row for row in json.loads((folder / "e.json").read_text())["results"]}
    trained = tested["meta_baseline"]
    assert float(rows["trained", "5"]["accuracy"]) == pytest.approx(trained["accuracy"])
    assert float(rows["stage 1", "5"]["gain"]) == pytest.approx(-trained["gain"])
    assert float(rows["stage 1", "5"]["gain_ci95"]) == pytest.approx(trained["gain_ci95"])

    assert cli(*command, "--split=val", "--shots=5")[0] == 0
    on_val = json.loads((folder / "out/kinds-val.json").read_text())
    assert on_val["rows"][0]["accuracy"] != pytest.approx(trained["accuracy"])
    assert sorted((folder / "out/runs").iterdir()) == runs

    monkeypatch.setattr(sweep, "run_experiment", None)
    (folder / "out").rename("moved")
    assert cli(*command[:-1], "--workdir=moved")[:2] == (0, printed)


def test_a_plain_config_gives_a_table_of_its_methods_over_seeds(cli, folder):
    flags = "--config=mini_1shot:smoke", "--data=data", "--config.methods=protonet,meta_baseline"
    status, printed, log = cli("sweep", *flags, "--seeds=0,1")
    assert status == 0, log
    out = folder / "runs/mini_1shot-smoke-seeds"
    result = json.loads((out / "methods.json").read_text())
    rows = {row["setting"]: row for row in result["rows"]}
    assert list(rows)[2:] == ["whitening", "protonet", "meta_baseline"]
    assert (result["seeds"], result["reference"]) == ([0, 1], "protonet")
    difference = rows["whitening"]["accuracy"] - rows["protonet"]["accuracy"]
    assert rows["whitening"]["gain"] == pytest.approx(difference)
    assert len(rows["meta_baseline"]["runs"]) == 2 and "SD of seeds" in printed
    assert r"meta\_baseline &" in (out / "methods.tex").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("extra", "flag", "message"),
    [
        ('"b": Ablation("B", config, [Row("x", {"generator.layer": 1})])', "", "generator.layers"),
        ('"b": Ablation("B", config, [Row("x", method="protodif")])', "", "protodiff"),
        ('"b": Ablation("B", config, [Row("x", {"episode.way": 7})])', "", "too few for 7-way"),
        ('"b": Ablation("B", config, rows, reference="y")', "", "no row 'y'"),
        ('"b": Ablation("B", config, rows * 2)', "", "its own label"),
        ('"../b": Ablation("B", config, rows)', "", "names files"),
        ("", "--shots=0", "episode.shot"),
        ("", "--seeds=a", "whole numbers"),
        ("", "--config=ablations", "Name an ablation"),
        ("", "--config=ablations:layer,cpu", "Did you mean 'layers'"),
    ],
)
def test_a_bad_row_is_refused_before_any_training(cli, folder, extra, flag, message):
    (folder / "mine.py").write_text(SWEEP.replace("EXTRA", extra))
    status, _, log = cli("sweep", "--config=mine.py", "--data=data", "--workdir=out", *flag.split())
    assert status == 2 and message in log
    assert not (folder / "out").exists()


@pytest.mark.parametrize("variant", ["", "cpu", "smoke", "paper"])
def test_every_shipped_row_is_valid_and_test_time_rows_train_once(variant):
    imp = ",imp_tied,imp_threshold" * (variant != "paper")
    shipped = load_sweep(f"ablations:all,paper_choices{imp},{variant}")
    counts = {}
    for name, ablation in shipped.items():
        assert {row.label for row in ablation.rows} >= set(published.ABLATIONS.get(name, {}))
        trials = [
            sweep.make_trial(flatten(ablation.config), row, ablation.shots[-1], 0, Source())
            for row in ablation.rows
        ]
        counts[name] = len({json.dumps(trial.plan.settings) for trial in trials})
    assert shipped["layers"].shots == [1, 5]
    expected = {"samples": 1, "stride": 1, "timesteps": 5, "layers": 4, "generator": 6}
    expected["paper_choices"] = 7
    assert counts.items() >= (expected | ({"imp_threshold": 2} if imp else {})).items()


def test_the_command_line_replaces_the_shots_and_seeds():
    (ablation,) = load_sweep("ablations:heads", ["--config.episode.shot=2"], seeds=[4, 4]).values()
    assert (ablation.shots, ablation.seeds) == ([2], [4])


def scored(episodes, *scores):
    return {"episodes": episodes, "scores": scores, "ms": 1.0, "cpu_ms": 2.0, "untrained": False}


def test_seeds_are_averaged_and_paired_only_on_the_same_episodes():
    seeds = [scored("a", 50, 60), scored("a", 70, 80)]
    row = sweep.summarise(seeds, [scored("a", 49, 57), scored("a", 69, 77)])
    assert (row["accuracy"], row["gain"], row["episodes"]) == (65, 2, 2)
    # The differences 1 and 3 have the standard error 1, and t(1) is 12.706.
    assert row["gain_ci95"] == pytest.approx(12.706, abs=1e-3)
    assert row["seed_sd"] == pytest.approx(200**0.5)
    assert sweep.summarise(seeds, [scored("c", 49, 57), scored("c", 69, 77)])["gain"] is None


def test_seeds_with_the_same_weights_score_the_same_even_on_training_classes(cli, folder):
    flags = "--seeds=0,1", "--shots=1", "--split=val", "--config.data.validate_on_train"
    assert cli("sweep", "--config=mine.py", "--data=data", "--workdir=out", *flags)[0] == 0
    rows = json.loads((folder / "out/kinds-val.json").read_text())["rows"]
    assert [row["seed_sd"] for row in rows] == [0, 0, 0]


def test_sweeps_on_other_features_keep_their_files_apart(tmp_path):
    names = {_default_name(f"ablations:generator{more}", ["generator"]) for more in ("", ",dinov2")}
    assert names == {"ablations", "ablations-dinov2"}
    first = {"format": 1, "dataset": "d", "encoder": "conv4", "frozen": False}
    (tmp_path / "generator.json").write_text(json.dumps(first))
    assert ablations.free_name(tmp_path, "generator", first) == "generator"
    assert (
        ablations.free_name(tmp_path, "generator", first | {"encoder": "a/b"}) == "generator-d-a-b"
    )


def test_labels_stay_text_in_every_format(tmp_path):
    row = sweep.summarise([scored("a", 50, 60)], []) | {"series": "", "shot": 1, "method": "m"}
    rows = [row | {"setting": r"a|b & $\x$ 5%", "published": None}]
    result = {"title": "T_1", "dataset": "d", "split": "test", "way": 5, "encoder": "e"}
    result |= {"frozen": True, "seeds": [0], "reference": "r", "rows": rows}
    ablations.write_ablation(tmp_path, "t", result)
    lines = (tmp_path / "t.md").read_text(encoding="utf-8").splitlines()[:3]
    assert [len(re.findall(r"(?<!\\)\|", line)) for line in lines] == [4, 4, 4]
    line = r"a\textbar{}b \& \$\textbackslash{}x\$ 5\% & 55.00 $\pm$ 63.53 & 1.00 \\"
    assert line in (tmp_path / "t.tex").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles_and_fits_the_page(tmp_path, packages):
    if not shutil.which("pdflatex"):
        pytest.skip("LaTeX: pdflatex is not on PATH")
    labels = ["β = 0.1", "λ −1 ± 2 †", "a_b 5% & #", "[x] *y", 'α Δ ε ≤ ᾱ × é "q"', r"\x{$~^<|>"]
    seeds = [scored("a", 50, 60) | {"untrained": True}, scored("b", 40, 45)]
    row = sweep.summarise(seeds, [scored("a", 60, 71), scored("b", 50, 56)]) | {"published": 66.6}
    rows = [
        row | {"setting": label, "series": series, "shot": shot}
        for shot in (1, 5)
        for series in ("paper's sampler", "default sampler")
        for label in labels
    ]
    result = {"title": "Threshold λ", "dataset": "a_b", "split": "test", "way": 5, "encoder": "e"}
    result |= {"frozen": True, "seeds": [0, 1], "reference": "β = 0.1", "rows": rows}
    table = ablations.latex(result)
    assert "$-$10.50" in table and r"`$\beta$ = 0.1'" in table
    start = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (tmp_path / "t.tex").write_text(f"{start}\n{table}\\end{{document}}\n", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "t.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout
    assert "graphicx" not in packages or "Overfull" not in done.stdout
