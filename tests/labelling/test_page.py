"""The labelling loop, in a real browser."""

import csv
import io
import os
import shutil
from pathlib import Path

import pytest

from protodiff_jax.data.labelled import read_labelled
from protodiff_jax.labelling import page as pages
from tests.tiny_models import picture

AWKWARD_FILES = ['"><script>alert(1)<.png', os.fsdecode(b"latin-\xe9.png"), "a,b\n.png", "end "]
AWKWARD_CLASSES = ['=say "hi", </script>', "007", "'-" + "long" * 30]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("browser: chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(params=[(1280, 720), (360, 700)], ids=["laptop", "phone"])
def page(browser, request):
    """A page that must fit its window, fetch nothing and raise nothing."""
    width, height = request.param
    page, faults = browser.new_page(viewport={"width": width, "height": height}, offline=True), []
    page.on("pageerror", faults.append)
    page.on("request", lambda asked: asked.url.endswith(".html") or faults.append(asked.url))
    yield page
    assert page.evaluate("document.querySelector('main').scrollWidth") <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not faults
    page.close()


def saved(page):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as("downloads/labels.csv")
    return {
        str(file): label
        for file, label in read_labelled(Path("downloads/labels.csv")).labels.items()
    }


def titles(page):
    return page.locator("figure").evaluate_all("all => all.map(each => each.title)")


def test_labels_given_by_key_and_click_survive_and_are_read_back(page, cli, predict, encoder):
    os.mkdir("=odd")
    for seed, name in enumerate(AWKWARD_FILES):
        picture("#a65", seed).save(f"=odd/{name}", "PNG")
    cli("choose", f"--encoder={encoder}", "--data==odd", "--count=4", "--report=page.html")
    page.goto(Path("page.html").absolute().as_uri())
    for name in AWKWARD_CLASSES:
        page.keyboard.press("/")
        page.keyboard.type(name)
        page.keyboard.press("Enter")
    page.keyboard.press("2")
    assert page.locator(".label").all_inner_texts() == [*AWKWARD_CLASSES, "007"]
    page.click("figure:nth-child(2) .enlarge")
    assert page.locator("#enlarged img").bounding_box()["height"] > 250
    page.click("#classes button:first-child")
    page.click("#close")
    page.reload()
    assert page.locator(".label").nth(1).inner_text() == AWKWARD_CLASSES[0]
    page.click("#undo")
    labels = saved(page)
    assert sorted(labels) == sorted(f"=odd/{name}" for name in AWKWARD_FILES)
    assert sorted(labels.values()) == sorted([*AWKWARD_CLASSES, "007"])
    assert "3 classes from 4 labelled" in predict("--support=downloads/labels.csv")[2]


def test_corrections_join_the_support(page, predict):
    picture("#33d", 5).save("support/007/odd.png")
    picture("#993", 1).save("new/doubtful.png")
    Path("truth.csv").write_text("path,label\n0-8.png,007\n0-9.png,007\n2-8.png,007")
    table = predict("--report=page.html", "--truth=truth.csv")[1]
    page.goto(Path("page.html").absolute().as_uri())
    rows = sorted(csv.DictReader(io.StringIO(table)), key=lambda row: row["confidence"])
    assert titles(page)[:2] == ["support/007/odd.png", rows[0]["path"]]
    page.click("text=Looks like =1+1")
    page.click("text=Confusions")
    assert page.locator("td").all_inner_texts() == ["2", "1", "", ""]
    page.click("text=By class")
    assert page.locator(".examples img").first.bounding_box()["width"] == 96
    page.click("figure[title='new/2-8.png'] img")
    page.keyboard.press("1")
    page.click("section:last-child >> text=Accept all")
    labels = saved(page)
    assert len(labels) == 15
    changed = [labels[path] for path in ("support/007/odd.png", "new/2-8.png", "new/2-9.png")]
    assert changed == ["=1+1", "007", "=1+1"]
    predict("--report=page.html", "--support=downloads/labels.csv")
    page.reload()
    assert page.inner_text("#progress") == "15 labelled"
    assert "new/2-9.png" not in titles(page)


def test_a_cluster_is_labelled_at_once(page, cli, predict, encoder, monkeypatch):
    monkeypatch.setattr(pages, "MOST_PICTURES", 9)
    cli("cluster", f"--encoder={encoder}", "--data=support", "--report=page.html")
    page.goto(Path("page.html").absolute().as_uri())
    assert page.inner_text("h2") == "Cluster 0 3 of 4 images"
    assert page.get_by_text("Most typical").count() == 3
    page.click("text=Select all")
    page.fill("#name", "first")
    page.click("#add")
    assert [Path(path).parent.name for path in saved(page)] == ["007"] * 3
