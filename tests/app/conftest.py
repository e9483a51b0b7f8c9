import contextlib
import shutil
import time

import pytest

from tests.tiny_models import scene, write_model

COLOURS = {"red": "#d33", "green": "#3d3", "blue": "#33d"}


@contextlib.contextmanager
def arriving(path):
    """A file that appears whole. The app counts one that it sees half written twice."""
    part = path.with_name(".hidden")
    yield part
    part.replace(path)


def add_photos(folder, seeds):
    """A photo's name starts with its class."""
    folder.mkdir(exist_ok=True)
    for seed in seeds:
        name = [*COLOURS][seed % 3]
        with arriving(folder / f"{name}-{seed}.png") as file:
            scene(seed, COLOURS[name]).save(file, "PNG")
    return folder


def class_of(path):
    return str(path).rpartition("/")[2].partition("-")[0]


def eventually(condition):
    """What a background thread brings about."""
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("encoder"), "resnet")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return add_photos(tmp_path / "photos", range(60))


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("browser: chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(params=[(1280, 720), (360, 700)], ids=["laptop", "phone"])
def page(browser, request):
    """A page that must fit its window, fetch nothing from elsewhere and raise nothing."""
    width, height = request.param
    page, faults = browser.new_page(viewport={"width": width, "height": height}), []
    local = ("http://127.0.0.1:", "file://")
    page.on("pageerror", faults.append)
    page.on("request", lambda asked: asked.url.startswith(local) or faults.append(asked.url))
    yield page
    assert page.evaluate("document.querySelector('main').scrollWidth") <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not faults
    page.close()
