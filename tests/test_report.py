"""`protodiff report`: the page, its figures, and the quantities behind them."""

import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from protodiff_jax import data
from protodiff_jax.cli import main
from protodiff_jax.episodes import EpisodeSpec
from protodiff_jax.published import published_result
from protodiff_jax.reporting import ablations
from protodiff_jax.reporting.pictures import tsne
from protodiff_jax.training.illustration import Illustration, draw_task, grad_cam
from protodiff_jax.training.sweep import summarise
from protodiff_jax.training.workdir import Workdir

CHARTS = {"results", "stage-1", "stage-2"}
PICTURES = {"paths", "grad-cam-steps", "grad-cam-generators", "clusters", "cluster-members"}


def figures(page):
    return set(re.findall(r'<figure id="(.*?)"', page.read_text(encoding="utf-8")))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("report") / "run"
    changes = ("methods=imp,protodiff", "encoder.frozen=true", "sampler.steps=10")
    words = ["--config=mini_1shot:smoke", "--data=glyphs:small", f"--workdir={workdir}"]
    assert main([*words, *(f"--config.{change}" for change in changes)]) == 0
    return workdir


@pytest.fixture
def workdir(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(scope="module")
def page(trained):
    """A whole report, of a run that has an awkward name and claims to be on miniImageNet."""
    workdir = shutil.copytree(trained, trained.with_name("named"))
    edit(workdir / "config.json", name="<script>alert(1)</script>")
    rows = json.loads((workdir / "results.json").read_text())["results"]
    edit(workdir / "results.json", results=[row | {"dataset": "mini_imagenet"} for row in rows])
    assert main(["report", f"--workdir={workdir}"]) == 0
    return workdir / "report.html"


def test_train_writes_the_charts_and_report_adds_the_pictures(trained, page):
    assert figures(trained / "report.html") == CHARTS
    assert figures(page) == CHARTS | PICTURES
    assert {file.stem for file in (page.parent / "figures").iterdir()} == CHARTS | PICTURES


def test_the_page_in_a_browser(page, tmp_path):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("browser: chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    row = json.loads((page.parent / "results.json").read_text())["results"][-1]
    alone = tmp_path / "alone.html"
    shutil.copy(page, alone)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        tab = browser.new_page(viewport={"width": 360, "height": 700}, offline=True)
        events = []
        tab.on("request", lambda request: events.append(request.url))
        tab.on("console", lambda message: events.append(message.text))
        tab.goto(alone.as_uri())
        assert events == [alone.as_uri()]
        assert tab.inner_text("h1") == "<script>alert(1)</script>"
        widths = tab.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == len(CHARTS | PICTURES) and min(widths) > 200
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        cells = tab.locator("#section-1 tbody tr:last-child td").all_inner_texts()
        assert cells[0] == "protodiff" and cells[-2:] == ["imp", "66.63"]
        assert cells[4] == f"{row['gain']:+.2f} ± {row['gain_ci95']:.2f}"
        tab.click("nav a:last-child")
        tab.click(":target summary")
        assert tab.get_by_text("generator.residual").is_visible()
        browser.close()


def test_absent_data_leaves_the_charts_and_wrong_flags_are_refused(cli, workdir, monkeypatch):
    monkeypatch.setenv("PROTODIFF_DATA", str(workdir / "nowhere"))
    edit(workdir / "source.json", data=str(workdir / "gone"))
    status, printed, log = cli("report", f"--workdir={workdir}")
    assert (status, printed.strip()) == (0, str(workdir / "report.html")) and "--data" in log
    assert figures(workdir / "report.html") == CHARTS
    assert cli("report", f"--workdir={workdir}", f"--data={workdir / 'gone'}")[0] == 2
    assert "not a workdir" in cli("report", f"--workdir={workdir / 'weights'}")[2]


def test_an_unfinished_run_shows_its_finished_stages(cli, workdir):
    for name in ("results.json", "weights/imp.safetensors", "weights/protodiff.safetensors"):
        (workdir / name).unlink()
    assert cli("report", f"--workdir={workdir}")[0] == 0
    assert figures(workdir / "report.html") == {"stage-1"}


def test_a_sweeps_page_has_its_table_and_its_runs_curves(cli, workdir, monkeypatch):
    monkeypatch.setenv("PROTODIFF_DATA", str(workdir / "nowhere"))
    (workdir / "source.json").unlink()
    scores = {"episodes": "", "scores": [50, 60], "ms": 1, "cpu_ms": 1, "untrained": False}
    row = summarise([scores], []) | {"series": "", "shot": 1, "published": None, "runs": ["run"]}
    rows = [row | {"setting": name, "method": name} for name in ("imp", "protodiff")]
    result = {"title": "Method", "dataset": "d", "split": "test", "way": 5, "encoder": "e"}
    result |= {"frozen": True, "seeds": [0], "reference": "imp", "pictures": True, "rows": rows}
    ablations.write_ablation(workdir.parent, "methods", result)
    (workdir.parent / "notes.json").write_text("not ours")
    assert cli("report", f"--workdir={workdir.parent}")[0] == 0
    assert figures(workdir.parent / "report.html") == {"methods", "methods-curves"}
    assert "55.00 ± 63.53" in (workdir.parent / "report.html").read_text(encoding="utf-8")


def test_the_path_leaves_noise_and_overfitting_helps(trained):
    split = data.open_dataset("glyphs:small").splits["test"]
    episode = draw_task(split, EpisodeSpec(3, 5, 15), 0)
    shown = Illustration(Workdir(trained), "protodiff", split, episode, 0)
    means = [shown.support[episode.support_labels == label].mean(0) for label in range(3)]
    np.testing.assert_allclose(shown.vanilla[:, 0], means, atol=1e-5)
    times, path = shown.path()
    assert times.tolist() == list(range(100, -1, -10)) and len(path) == 11
    distances = np.linalg.norm((path - shown.vanilla).reshape(11, -1), axis=1)
    assert distances[-1] < distances[0] / 3
    vanilla, overfitted = shown.accuracies(np.stack([shown.vanilla, shown.overfitted]))
    assert overfitted >= vanilla and not np.allclose(shown.overfitted, shown.vanilla)


def test_grad_cam_by_hand():
    class Pooled(nn.Module):
        def __call__(self, maps):
            return self.read_out([maps], False)

        def read_out(self, maps, train):
            return maps[-1].mean((1, 2))

    maps = jnp.array([[[[4.0, 0.0], [0.0, 4.0]], [[2.0, 1.0], [0.0, 0.0]]]])
    # The score is 2a − b of the channels' averages, so the channels weigh 2/4 and −1/4.
    heat = grad_cam(lambda: Pooled().apply({}, maps)[0] @ jnp.array([2.0, -1.0]))
    assert heat.tolist() == [[[2.0, 0.0], [0.75, 0.0]]]


def test_tsne_takes_identical_and_very_few_points():
    first, second = tsne([np.ones((3, 4)), np.ones((1, 4))])
    assert first.shape == (3, 2) and (first == second).all()


def test_a_published_figure_needs_the_same_kind_of_episode():
    assert published_result("omniglot", "imp", 5, 1, unlabelled=5)[0] == 98.9
    assert published_result("mini_imagenet_s", "mlti+protonet", 5, 5)[0] == 55.34
    assert published_result("omniglot", "imp", 5, 1) is None
    assert published_result("mini_imagenet", "protodiff", 20, 1) is None
