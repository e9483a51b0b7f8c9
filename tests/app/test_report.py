"""The read-only page of `--report`, in a real browser."""

from pathlib import Path

from protodiff_jax.app import report
from tests.app.conftest import class_of


def opened(page):
    page.goto(Path("page.html").absolute().as_uri())
    return page


def test_every_error_is_under_its_pair_and_names_stay_text(page, cli, photos, encoder):
    odd = '"><script>throw(1)<.png'
    (photos / "red-57.png").rename(photos / odd)
    examples = [f"photos/{x.name},{class_of(x)}" for x in photos.glob("*-?.png")]
    Path("s.csv").write_text("\n".join(["path,label", *examples, "photos/red-12.png,blue"]))
    # Each of these has a true class of its own, and so makes a pair that is confused once.
    rare = [f"photos/{x.name},<b>{x.stem}" for x in photos.glob("*-[1-4]?.png")]
    common = [f"photos/{name},green" for name in ("blue-50.png", "blue-53.png", "green-52.png")]
    Path("t.csv").write_text("\n".join(["path,label", *rare, *common]))
    flags = "--support=s.csv", "--query=photos", "--truth=t.csv", "--report=page.html"
    assert cli("predict", f"--encoder={encoder}", *flags)[0] == 0
    assert opened(page).get_by_text(odd).count() == 1
    page.click("nav >> text=Examples")
    assert page.locator("details").first.locator("figure").get_attribute("title").endswith("12.png")
    page.click("nav >> text=Confusions")
    assert page.locator("figure").count() == 39 + 2
    assert page.inner_text("h2") == "green taken for blue 2 images"
    assert page.locator("figure:visible").count() == 0
    page.click("h2")
    assert page.locator("figure:visible .wrong").all_inner_texts() == ["truth: green"] * 2
    page.locator(".enlarge").first.click()
    assert page.locator("dialog img").bounding_box()["height"] > 250


def test_the_sections_of_a_large_view_take_turns(page, cli, photos, encoder, monkeypatch):
    monkeypatch.setattr(report, "MOST_IN_A_VIEW", 9)
    cli("cluster", f"--encoder={encoder}", "--data=photos", "--report=page.html")
    assert opened(page).inner_text("h2") == "Cluster 0 20 images"
    assert page.get_by_text("Only 3 of these are shown.").count() == 3
    assert page.get_by_text("Most typical").count() == 3
    cli("choose", f"--encoder={encoder}", "--data=photos", "--count=4", "--report=page.html")
    assert opened(page).locator("figure").count() == 4
