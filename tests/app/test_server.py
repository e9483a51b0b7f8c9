"""The app through its requests, with no browser."""

import io
import socket
from pathlib import Path

import pytest
from PIL import Image

from protodiff_jax import FewShotClassifier
from protodiff_jax.app import server
from protodiff_jax.app.session import Session
from protodiff_jax.data.labelled import read_labelled
from protodiff_jax.labelling import tuning
from protodiff_jax.labelling.labeller import Labeller
from tests.app.conftest import COLOURS, add_photos, arriving, class_of, eventually


class App:
    def __init__(self, session):
        self.session, self.client = session, server.make_app(session, "token").test_client()

    def post(self, path, **body):
        return self.client.post(f"/token/{path}", json=body).json

    def state(self, *images):
        return self.post("state", images=images)

    def sections(self, name):
        return self.client.get(f"/token/list/{name}").json["sections"]

    def truth(self, number):
        return class_of(self.session.images.files[number])

    def label_next(self, count, source="queue"):
        for _ in range(count):
            number = eventually(lambda: self.state()[source])[0]
            self.post("label", images=[number], label=self.truth(number), check=source == "checks")
        eventually(lambda: (state := self.state())["learnt"] == state["own"])

    def job(self, name, value):
        self.post(f"job/{name}", value=str(value))
        return eventually(lambda: not (state := self.state())["busy"] and state["job"])


@pytest.fixture
def app(photos, encoder):
    app = App(Session(photos, None, Labeller(encoder=encoder)))
    for name in COLOURS:
        app.post("add", name=name)
    eventually(lambda: app.state()["encoded"] == [60, 60])
    yield app
    assert not app.session.problems()
    app.session.close()


def test_only_our_own_page_with_the_token_is_answered(app, photos):
    (photos / "secret.txt").write_text("secret")
    get, body = app.client.get, {"name": "new"}
    assert get("/token/").status_code == 200
    for path in ("/", "/image/0/small", "/tokem/", "/tøken/", "/page/app.js"):
        assert get(path).status_code == 403
    assert get("/token/", headers={"Host": "example.test"}).status_code == 403
    for origin in ("http://example.test", "http://localhost:1", "null"):
        assert (
            app.client.post("/token/add", json=body, headers={"Origin": origin}).status_code == 403
        )
    for path in ("secret.txt", "labels.csv", "page/../server.py", "image/60/small", "image/0/x"):
        assert get(f"/token/{path}").status_code == 404
    for images in ([60], [-1], ["0"], 0):
        assert "Reload" in app.post("label", images=images, label="red")["error"]
    assert len(app.state()["classes"]) == 3
    assert Image.open(io.BytesIO(get("/token/image/0/large").data)).size == (72, 72)


def test_the_queue_finds_every_class_and_guesses_come_with_their_reasons(app):
    app.label_next(6)
    state = eventually(lambda: (state := app.state())["queue"] and state)
    assert all(each["size"] for each in state["classes"])
    for number in state["queue"]:
        card = state["cards"][str(number)]
        assert {card["guess"], *map(app.truth, card["reasons"])} == {app.truth(number)}
    assert state["accuracy"] is None
    app.post("skip", images=state["queue"][:1])
    assert state["queue"][0] not in app.state()["queue"]


def test_photos_may_come_go_and_be_unreadable(app, photos):
    app.label_next(4)
    whole = (photos / "red-0.png").read_bytes()
    with arriving(photos / "half.png") as file:
        file.write_bytes(whole[:100])
    add_photos(photos / "later", range(60, 200))
    eventually(lambda: app.state()["encoded"] == [201, 201])
    assert app.state()["images"] == 200
    assert "1 image could not be read" in app.state()["notices"][0]
    with arriving(photos / "half.png") as file:
        file.write_bytes(whole)
    next(iter(read_labelled(photos / "labels.csv").labels)).unlink()
    eventually(lambda: (state := app.state())["learnt"] == 3 and state["encoded"] == [202, 202])
    assert app.state()["notices"] == ["The table has 1 label of no image that is here."]
    assert len((photos / "labels.csv").read_text().splitlines()) == 5
    later = [section for section in app.sections("guesses") for _ in section["images"]]
    assert len(later) == 197


def test_a_wrong_label_is_brought_up(app):
    app.label_next(15)
    number = app.state()["queue"][0]
    wrong = next(name for name in COLOURS if name != app.truth(number))
    app.post("label", images=[number], label=wrong)
    eventually(lambda: app.state(number)["cards"][str(number)]["doubt"] == app.truth(number))
    assert app.sections("labelled")[0] == {"title": "Labels that look wrong", "images": [number]}


def test_checks_give_the_estimate_that_predict_does_and_let_guesses_be_accepted(
    app, photos, cli, encoder
):
    app.label_next(6)
    assert "about 14 checks are needed" in app.job("accept", 0.8)
    app.label_next(20, "checks")
    printed = cli(
        "predict", f"--encoder={encoder}", "--support=photos/labels.csv", "--query=photos"
    )
    assert app.state()["accuracy"]["figure"] in printed[2]
    assert app.job("accept", "0,8").startswith("Accepted 3")
    found = read_labelled(photos / "labels.csv")
    assert len(found.checks) == 20
    assert len(found.guesses) == app.state()["accepted"] == len(found.labels) - 26
    assert all(class_of(file) == label for file, label in found.labels.items())
    again = cli("predict", f"--encoder={encoder}", "--support=photos/labels.csv", "--query=photos")
    assert again[1] == printed[1]
    app.post("undo")
    assert "Copied 60 images" in app.job("sort", "sorted")
    assert len([*Path("sorted/_unlabeled").iterdir()]) == 34
    app.post("redo")
    app.job("sort", "sorted")
    assert len([*Path("sorted").glob("*/*")]) == 60
    assert len([*Path("sorted/_unlabeled").iterdir()]) == 60 - len(found.labels)


def test_jobs_replace_nothing_of_the_users(app, photos, tmp_path):
    assert "two classes or more" in app.job("save", "model")
    app.label_next(6)
    (tmp_path / "mine.onnx").write_text("mine")
    assert app.job("save", "mine.onnx").endswith("would be lost. Give another name.")
    assert "not an earlier output" in app.job("export", "mine.onnx")
    for name in ("sort", "export", "tune"):
        assert "outside it" in app.job(name, photos / "inner")
    assert (tmp_path / "mine.onnx").read_text() == "mine"
    assert "Saved" in app.job("save", "model")
    app.post("undo")
    assert "Saved" in app.job("save", "model")
    assert FewShotClassifier.load("model").predict([photos / "blue-2.png"]) == ["blue"]


def test_a_tuning_leaves_out_the_checks_and_is_used_if_it_helped(app, tmp_path, monkeypatch):
    app.label_next(9)
    app.label_next(3, "checks")
    real, given = tuning.tune, []

    def helping(encoder, examples, *others):
        given.extend(examples)
        return real(encoder, examples, *others)._replace(before=50.0, after=60.0, tuned=True)

    monkeypatch.setattr(tuning, "tune", helping)
    assert "gained 10.0 points" in app.job("tune", "tuned")
    assert len(given) == 9
    assert app.session.adviser.blank.encoder == tmp_path / "tuned"
    eventually(lambda: len(app.sections("guesses")) == 3)


def test_mistakes_are_refused_before_anything_is_served(cli, photos, encoder):
    label = "label", f"--encoder={encoder}", "--no-browser"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "another --port" in cli(*label, "--data=photos", f"--port={port}")[2]
    assert "does not exist" in cli(*label, "--data=absent")[2]
    assert "FILE.csv" in cli(*label, "--data=photos", "--labels=labels.xlsx")[2]
    (photos / "labels.csv").write_text("my,shopping\nlist,1\n")
    assert cli(*label, "--data=photos")[0] == 2
