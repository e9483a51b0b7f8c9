"""`protodiff report`: the page, its figures, and the quantities behind them."""

import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from PIL import Image
from scipy.spatial.distance import pdist

from protodiff_jax import data
from protodiff_jax.cli import main
from protodiff_jax.episodes import EpisodeSpec
from protodiff_jax.experiments.sweep import summarise
from protodiff_jax.models.model import Encoder
from protodiff_jax.published import published_result
from protodiff_jax.reporting import ablations, pictures
from protodiff_jax.reporting.figures import GREY, colour
from protodiff_jax.reporting.illustration import Illustration, draw_task, grad_cam
from protodiff_jax.reporting.pictures import Points, tsne
from protodiff_jax.reporting.report_pictures import Subject
from protodiff_jax.whitening import whiten
from protodiff_jax.workdir.folder import Workdir
from tests.plans import plan_of

CHARTS = {"results", "stage-1", "stage-2"}
PICTURES = {"paths", "paths-t-sne", "grad-cam-steps", "grad-cam-generators"}
PICTURES |= {"clusters", "cluster-members"}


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
        assert tab.locator("#paths img").bounding_box()["width"] >= 500
        cells = tab.locator("#section-1 tbody tr:last-child td").all_inner_texts()
        headings = tab.locator("#section-1 th").all_inner_texts()
        shown = dict(zip(headings, cells, strict=True))
        assert (shown["Method"], shown["Over"], shown["Paper"]) == ("protodiff", "imp", "66.63")
        assert shown["Validation"] == f"{row['validation']:.2f}"
        assert shown["Paired gain"] == f"{row['gain']:+.2f} ± {row['gain_ci95']:.2f}"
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


def described(path, changes):
    folder = Workdir(path)
    folder.describe({"config": plan_of("mini_1shot:smoke", changes).settings})
    return folder


def test_only_diffusion_has_a_path(tmp_path):
    names = ["meta_baseline", "mlp", "transformer", "vae", "flow", "protodiff"]
    folder = described(tmp_path, {"methods": names})
    assert [name for name in names if Subject(folder, name).has_path] == names[-1:]


@pytest.mark.parametrize(
    ("changes", "weights", "shifted"),
    [
        ({}, {"memory": np.ones(1)}, True),
        ({"generator.blend": 0.0}, {"memory": np.ones(1)}, False),
        ({"encoder.name": "some/model"}, {"memory": np.ones(1)}, False),
        ({"pretrain.steps": 0, "generator.follow": False}, {"unused": np.ones(1)}, False),
    ],
)
def test_classes_are_called_shifted_only_if_they_were(tmp_path, changes, weights, shifted):
    folder = described(tmp_path, changes)
    folder.save_weights("protodiff", weights, {})
    assert Subject(folder, "protodiff").blends == shifted


@pytest.fixture(scope="module")
def shown(trained):
    split = data.open_dataset("glyphs:small").splits["test"]
    episode = draw_task(split, EpisodeSpec(3, 5, 15), 0)
    return Illustration(Workdir(trained), "protodiff", split, episode, 0)


def test_the_path_leaves_noise_and_overfitting_helps(shown):
    episode = shown.episode
    means = [shown.support[episode.support_labels == label].mean(0) for label in range(3)]
    np.testing.assert_allclose(shown.vanilla[:, 0], means, atol=1e-5)
    times, path = shown.times, shown.path()
    assert times.tolist() == list(range(100, -1, -10)) and len(path) == 11
    distances = np.linalg.norm((path - shown.vanilla).reshape(11, -1), axis=1)
    assert distances[-1] < distances[0] / 3
    logits = shown.logits(np.stack([shown.vanilla, shown.overfitted]))
    vanilla, overfitted = (logits.argmax(-1) == episode.query_labels).mean(1)
    assert overfitted >= vanilla and not np.allclose(shown.overfitted, shown.vanilla)


def test_many_tasks_agree_with_the_results(trained, shown):
    spec, accuracies = shown.many_tasks()
    assert (spec.way, spec.shot) == (5, 1) and accuracies.shape == (300, 2 + 11)
    row = json.loads((trained / "results.json").read_text())["results"][-1]
    assert accuracies[:, 1].mean() == pytest.approx(row["accuracy"], abs=2 * row["ci95"])


@pytest.mark.parametrize("parts", [(), ("centre",), ("centre", "matrix")])
def test_a_map_holds_each_positions_share_of_the_cosine(shown, monkeypatch, parts):
    """The gradient through a cosine's lengths gave maps that added up to zero."""
    random, dim = np.random.default_rng(0), shown.queries.shape[1]
    whole = {"centre": random.normal(0, 0.1, dim), "matrix": random.normal(size=(dim, dim))}
    whitening = {part: jnp.asarray(whole[part]) for part in parts}
    positions = random.normal(1, 1, (3, 3, dim)).astype(np.float32)
    monkeypatch.setattr(shown, "whitening", whitening)
    monkeypatch.setattr(shown, "encoder", Encoder(Pooled(), None))
    monkeypatch.setattr(shown, "query_examples", positions[None])
    monkeypatch.setattr(shown, "queries", whiten(whitening, positions.mean((0, 1)))[None])
    heat = shown.grad_cam(shown.vanilla[None], np.array([0]))[0, 0]
    label, logits = shown.episode.query_labels[0], shown.logits(shown.vanilla[None])[0, 0]
    assert heat.sum() == pytest.approx(logits[label] - logits.mean(), abs=1e-4)
    units = shown.vanilla[:, 0] / np.linalg.norm(shown.vanilla[:, 0], axis=1, keepdims=True)
    shares = positions @ whitening.get("matrix", np.eye(dim)) @ (units[label] - units.mean(0))
    assert np.corrcoef(heat.ravel(), np.ravel(shares))[0, 1] > 0.9999


class Pooled(nn.Module):
    def __call__(self, maps, train=False):
        return self.read_out([maps], train)

    def read_out(self, maps, train):
        return maps[-1].mean((1, 2))


def test_grad_cam_by_hand():
    maps = jnp.array([[[[4.0, 0.0], [0.0, 4.0]], [[2.0, 1.0], [0.0, 0.0]]]])
    # The score is 2a − b of the channels' averages, so the channels weigh 2/4 and −1/4.
    heat = grad_cam(lambda: Pooled().apply({}, maps)[0] @ jnp.array([2.0, -1.0]))
    assert heat.tolist() == [[[2.0, -1.0], [0.75, 0.0]]]


@pytest.mark.parametrize(("way", "dim"), [(3, 8), (2, 8), (2, 1)])
def test_the_plane_keeps_the_distances_between_classes(way, dim):
    vectors = np.random.default_rng(0).normal(size=(way, 4, dim))
    examples = Points(vectors.reshape(-1, dim), np.repeat(np.arange(way), 4))
    (points,) = pictures.class_plane([vectors.mean(1)], examples)
    assert points.shape == (way, 2)
    np.testing.assert_allclose(pdist(points), pdist(vectors.mean(1)), rtol=1e-4)


def test_cluster_pictures_show_a_stray_example_and_count_the_hidden_ones():
    examples = Points(np.linspace(0, 1, 20)[:, None], np.array([0] + [-1] * 19))
    clusters, truth = Points(np.zeros((1, 1)), np.array([0])), np.array([0] * 19 + [-1])
    plane = pictures.clusters_picture(examples, clusters, truth, ["cat"]).axes[0]
    assert [dot.get_color() for dot in plane.lines[1::2]] == [colour(0)] * 19 + [GREY]
    images = [Image.new("RGB", (8, 8))] * 20
    sheet = pictures.members_picture(images, examples, clusters, ["cat"]).axes[0]
    assert [text.get_text() for text in (*sheet.texts, *sheet.get_yticklabels())] == [
        "+4 more",
        "cat",
    ]


def test_tsne_takes_identical_and_very_few_points():
    first, second = tsne([np.ones((3, 4)), np.ones((1, 4))])
    assert first.shape == (3, 2) and (first == second).all()


def test_a_published_figure_needs_the_same_kind_of_episode():
    assert published_result("omniglot", "imp", 5, 1, unlabelled=5)[0] == 98.9
    assert published_result("mini_imagenet_s", "mlti+protonet", 5, 5)[0] == 55.34
    assert published_result("omniglot", "imp", 5, 1) is None
    assert published_result("mini_imagenet", "protodiff", 20, 1) is None
