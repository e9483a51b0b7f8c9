"""The app as people use it: the real command, in a real browser."""

import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from protodiff_jax import FewShotClassifier
from protodiff_jax.data.labelled import read_labelled
from tests.app.conftest import COLOURS, add_photos, class_of, eventually

LAUNCHER = Path(__file__).parents[2] / "launch" / "main.py"
KEYS = {name: str(place + 1) for place, name in enumerate(COLOURS)}


@pytest.fixture
def start(page, photos, encoder):
    """Starts a server, opens its page, and returns its process."""
    started = []

    def start():
        command = [sys.executable, LAUNCHER, "label", "--data=photos", f"--encoder={encoder}"]
        started.append(subprocess.Popen([*command, "--no-browser"], stdout=subprocess.PIPE))
        page.goto(started[-1].stdout.readline().decode())
        expect(page.locator("#counts")).to_contain_text("labelled")
        expect(page.locator("#encoding")).to_be_hidden()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def labels(photos):
    table = photos / "labels.csv"
    return {x.name: y for x, y in read_labelled(table).labels.items()} if table.exists() else {}


def add_classes(page, names):
    for name in names:
        page.keyboard.type(name)
        page.keyboard.press("Enter")
    expect(page.locator("#classes button")).to_have_count(len(names))
    page.keyboard.press("Escape")


def shown(page):
    """The class of the large image, going by its colour."""
    page.wait_for_function("() => document.querySelector('.stage img')?.complete")
    levels = page.locator(".stage img").evaluate(
        """image => {
            const context = new OffscreenCanvas(1, 1).getContext("2d");
            context.imageSmoothingQuality = "high";
            context.drawImage(image, 0, 0, 1, 1);
            return [...context.getImageData(0, 0, 1, 1).data.slice(0, 3)];
        }"""
    )
    return [*COLOURS][levels.index(max(levels))]


def click_once_loaded(image, **options):
    """The page refuses to label an image that has not been drawn yet."""
    image.scroll_into_view_if_needed()
    expect(image).to_have_js_property("complete", True)
    image.click(**options)


def expect_count(page, count):
    expect(page.locator("#counts")).to_contain_text(f"{count} of")


def test_from_no_labels_to_an_export_by_keyboard(page, start, photos, tmp_path):
    process, press = start(), page.keyboard.press
    add_classes(page, [*COLOURS, "<img src=x onerror=throw(1)>", "glas", "green glass"])
    assert not labels(photos)
    for _ in range(5):
        press(KEYS[shown(page)])
    expect_count(page, 5)

    page.reload()
    expect(page.locator("aside .guess")).to_contain_text(f"{shown(page)}?")
    expect(page.locator("aside .reasons img").first).to_be_visible()
    press("Enter")
    expect_count(page, 6)
    process.kill()
    expect(page.locator("#problems")).to_contain_text("does not answer")
    press(KEYS[shown(page)])
    expect(page.locator("#message")).to_contain_text("Not done")

    start()
    expect_count(page, 6)
    page.keyboard.type(shown(page)[1:4])
    press("Enter")
    expect_count(page, 7)
    press("Control+z")
    expect_count(page, 6)
    press("Control+y")
    expect_count(page, 7)
    assert page.locator("#classes button").count() == 6

    for _ in range(3):
        press("[")
    for _ in range(16):
        assert "?" not in page.inner_text("aside").replace("guesses?", "")
        press(KEYS[shown(page)])
    expect(page.locator("aside")).to_contain_text("from 16 checks")
    expect(page.locator("#accuracy")).to_contain_text("Estimated accuracy: 100.0%")

    for key in ("]", "]", "Tab", "Control+a", *"0.8", "Enter"):
        press(key)
    expect(page.locator("#job")).to_contain_text("Accepted")
    page.focus("#export")
    press("Enter")
    expect(page.locator("#job")).to_contain_text("Wrote")
    model = FewShotClassifier.load(tmp_path / "photos-classifier")
    assert model.predict([photos / "green-1.png"]) == ["green"]
    assert len(labels(photos)) > 50
    assert all(class_of(name) == label for name, label in labels(photos).items())


def test_nothing_unseen_changes_and_a_group_keeps_its_strays(page, start, photos):
    add_photos(photos, range(60, 150))
    start()
    press = page.keyboard.press
    add_classes(page, [*COLOURS, *(f"c{number}" for number in range(4, 82))])
    shown(page)
    page.dblclick("#classes button[value=red]")
    expect_count(page, 1)
    shown(page)
    page.keyboard.type("081")
    expect_count(page, 2)
    assert sorted(labels(photos).values()) == ["c81", "red"]
    press("Control+z")
    press("Control+z")
    expect_count(page, 0)

    page.click("nav >> text=Groups")
    group = page.locator("section").first
    size = int(group.locator("h2 small").inner_text().split()[0])
    press("4")
    expect(page.locator("#message")).to_contain_text("Select an image first")
    click_once_loaded(group.locator("figure > img").first)
    page.evaluate("document.querySelector('main').scrollTop = 900")
    press("4")
    expect(page.locator("#message")).to_contain_text("out of sight")
    assert not labels(photos)
    press("4")
    expect_count(page, 1)
    (stray,) = labels(photos)
    group.get_by_text("Name the group").click()
    press(KEYS[class_of(stray)])
    eventually(lambda: len(labels(photos)) == size > 12)
    assert [name for name, label in labels(photos).items() if label != class_of(name)] == [stray]
    assert size - 12 <= len(read_labelled(photos / "labels.csv").guesses) < size - 1

    page.click("nav >> text=Classes")
    page.get_by_label("The name of c4", exact=True).fill(class_of(stray))
    press("Enter")
    eventually(lambda: set(labels(photos).values()) == {class_of(stray)})
    expect(page.locator("#classes button[value=c5] kbd")).to_have_text("5")
    expect(page.locator(".row")).to_have_count(80)
    press("Control+z")
    expect(page.locator(".row")).to_have_count(81)
    page.get_by_text("Remove").nth(5).dblclick(delay=200)
    expect(page.locator("#message")).to_contain_text("Removed c6")
    assert page.locator(".row").count() == 80

    before = labels(photos)
    page.click("nav >> text=Guesses")
    page.get_by_text("Show more").first.click()
    click_once_loaded(page.locator("figure > img").first)
    click_once_loaded(page.locator("figure > img").last, modifiers=["Control"])
    press("5")
    expect(page.locator("#message")).to_contain_text("1 of the selected")
    assert labels(photos) == before


def test_enter_agrees_with_all_of_a_selection_or_says_why_not(page, start, photos):
    add_photos(photos, range(60, 540))
    start()
    page.click("nav >> text=Groups")
    figures, press = page.locator("figure"), page.keyboard.press
    click_once_loaded(figures.first.locator("> img"))
    press("Enter")
    expect(page.locator("#message")).to_contain_text("no guess yet for 1 image.")
    expect(figures.first).to_have_class("selected")

    (photos / "labels.csv").write_text("path,label\nred-0.png,red\ngreen-1.png,green\n")
    expect(page.locator("figure .guess").first).to_be_visible()
    page.click("nav >> text=Guesses")
    more = page.get_by_role("button", name="Show more")
    expect(more.first).to_be_visible()
    while more.count():
        more.first.click()
    click_once_loaded(figures.first.locator("> img"))
    click_once_loaded(figures.last.locator("> img"), modifiers=["Shift"])
    expect(page.locator("#message")).to_have_text("538 images selected.")
    press("Enter")
    expect(page.locator("#message")).to_contain_text("out of sight")

    def agrees():
        """It refuses until the page has been told the guesses."""
        press("Enter")
        return len(labels(photos)) > 2

    eventually(agrees)
    expect_count(page, 540)


def test_a_list_that_is_opened_again_has_captions_though_nothing_changed(page, start):
    start()
    page.click("nav >> text=Groups")
    expect(page.locator("figcaption").first).to_contain_text(".png")
    page.route("**/state", lambda route: route.fulfill(json={}))
    page.click("nav >> text=Groups")
    expect(page.locator("figcaption").first).to_contain_text(".png")


def test_a_second_tab_and_a_spreadsheet_are_seen_at_once(page, start, photos, browser):
    (photos / "labels.csv").write_text("path,label\nred-0.png,red\ngreen-1.png,green\n")
    start()
    expect(page.locator("aside .guess")).to_be_visible()
    other = browser.new_page()
    other.goto(page.url)
    page.click("nav >> text=Guesses")
    click_once_loaded(page.locator("figure > img").first)
    expect(page.locator("figure.selected .guess")).to_be_visible()
    page.keyboard.press("Enter")
    expect_count(other, 3)
    with (photos / "labels.csv").open("a") as table:
        table.write("blue-59.png,blue\n")
    expect(other.locator("#classes button")).to_have_count(3)
    other.click("#undo")
    expect_count(page, 3)
    assert labels(photos) == {"blue-59.png": "blue", "green-1.png": "green", "red-0.png": "red"}
    other.close()
