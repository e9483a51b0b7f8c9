"""`protodiff label` in a real browser, on a large collection. It needs Linux and Chromium.

    python -m benchmarks.speed.app [--images=10000 --side=640 --classes=81 --labels=486]

The images are made up. The default encoder sees them at 28 pixels, which gives as many features as
usual without the wait. Once all are encoded, a key is pressed every second and a half.
"""

import argparse
import csv
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from tabulate import tabulate

LAUNCHER = Path(__file__).parents[2] / "launch" / "main.py"
ENCODER = "facebook/dinov2-small@28:readouts"
PRESSES, PAUSE_SECONDS = 30, 1.5
# Presses a key. It gives the milliseconds until another image is painted, and until the page has
# guesses from a classifier that has learnt that label.
TIMED_PRESS = """async () => {
    const { server } = await import("./page/server.js");
    const image = () => document.querySelector(".stage img");
    const [earlier, learnt, start] = [image(), server.state.learnt, performance.now()];
    const until = async (condition) => {
        do await new Promise(requestAnimationFrame); while (!condition());
        await new Promise(setTimeout);
        return performance.now() - start;
    };
    document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
    const shown = await until(() => image() !== earlier && image()?.complete);
    return [shown, await until(() => server.state.learnt > learnt)];
}"""


def write_collection(folder: Path, images: int, side: int, classes: int, labels: int) -> None:
    random = np.random.default_rng(0)
    patterns = random.uniform(60, 200, (classes, 3, 4, 3))
    for number in range(images):
        blotches = patterns[number % classes].repeat(3, 0).repeat(3, 1)
        levels = (blotches + random.normal(0, 40, blotches.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(levels).resize((side, side * 3 // 4)).save(folder / f"{number}.jpg")
    with (folder / "labels.csv").open("w") as table:
        rows = [(f"{number}.jpg", f"class {number % classes}") for number in range(labels)]
        csv.writer(table).writerows([("path", "label"), *rows])


def seconds_to_open(page: Page, view: str) -> float:
    started = time.perf_counter()
    page.click(f"nav >> text={view}")
    page.wait_for_selector("figcaption small")
    return time.perf_counter() - started


def measure(page: Page) -> list[tuple[str, float, float | None]]:
    page.wait_for_selector("aside .guess")
    page.wait_for_selector("#encoding", state="hidden")
    time.sleep(10)
    times = []
    for _ in range(PRESSES):
        page.wait_for_selector("aside .guess")
        times.append(page.evaluate(TIMED_PRESS))
        time.sleep(max(PAUSE_SECONDS - times[-1][1] / 1000, 0))
    seconds = np.array(times).T / 1000
    names = "The next image", "New guesses"
    rows = [(name, np.median(x), x.max()) for name, x in zip(names, seconds, strict=True)]
    return rows + [(f"Open {x}", seconds_to_open(page, x), None) for x in ("Guesses", "Groups")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"images": 10_000, "side": 640, "classes": 81, "labels": 486}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        write_collection(Path(folder), **vars(parser.parse_args()))
        flags = f"--data={folder}", f"--encoder={ENCODER}", "--no-browser"
        with subprocess.Popen(
            [sys.executable, LAUNCHER, "label", *flags], stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                assert server.stdout
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page()
                page.set_default_timeout(0)
                page.goto(server.stdout.readline())
                rows, status = measure(page), Path(f"/proc/{server.pid}/status").read_text()
            finally:
                server.kill()
    print(tabulate(rows, ["Seconds", "Median", "Worst"], "github", floatfmt=".3f"))
    peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024
    print(f"The server's peak memory: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
