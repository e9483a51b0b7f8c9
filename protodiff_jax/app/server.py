"""The app's web server. It answers this machine alone, and only at an address with its token."""

import logging
import mimetypes
import os
import secrets
import socket
from typing import Any

import flask
from werkzeug.serving import BaseWSGIServer, make_server

from protodiff_jax.app import finishing, views
from protodiff_jax.app.images import jpeg
from protodiff_jax.app.session import Session
from protodiff_jax.app.table import Mark
from protodiff_jax.data.images import read_image
from protodiff_jax.errors import UserError, lookup
from protodiff_jax.files import printable

LOOPBACK = "127.0.0.1"
SIDES = {"small": 320, "large": 1280}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def listen(port: int) -> socket.socket:
    """Takes a port of the loopback address; any free one for 0."""
    try:
        return socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port}. Give another --port, or none.") from error


def serve(session: Session, listening: socket.socket) -> tuple[BaseWSGIServer, str]:
    """A server that is ready to `serve_forever`, and its page's address."""
    token, port = secrets.token_urlsafe(24), listening.getsockname()[1]
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # It would print every request.
    mimetypes.add_type("text/javascript", ".js")  # Windows may have another.
    app = make_app(session, token)
    server = make_server(LOOPBACK, port, app, threaded=True, fd=listening.fileno())
    return server, f"http://{LOOPBACK}:{port}/{token}/"


def make_app(session: Session, token: str) -> flask.Flask:
    """Everything is under `/TOKEN/`, so the page's own addresses are relative ones."""
    app = flask.Flask(__name__, static_folder="page", static_url_path=f"/{token}/page")
    app.config["MAX_CONTENT_LENGTH"] = 32 << 20
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.register_blueprint(_routes(session), url_prefix=f"/{token}")

    @app.before_request
    def guard() -> None:
        """Another site's page can reach this port, under its own name or with its own origin."""
        request = flask.request
        is_local = request.host.partition(":")[0] in (LOOPBACK, "localhost")
        is_ours = request.origin in (None, f"http://{request.host}")
        given = request.path.split("/")[1].encode(errors="replace")
        if not (is_local and is_ours and secrets.compare_digest(given, token.encode())):
            flask.abort(403, "Open the address that `protodiff label` printed.")

    @app.after_request
    def restrict(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(UserError)
    def refuse(error: UserError) -> tuple[views.Json, int]:
        return {"error": printable(str(error))}, 400

    return app


def _routes(session: Session) -> flask.Blueprint:
    routes, sheet, images = flask.Blueprint("app", __name__), session.sheet, session.images

    def numbers(key: str) -> list[int]:
        found = _field(key, list, [])
        if not all(isinstance(each, int) and 0 <= each < len(images.files) for each in found):
            raise UserError("There is no such image. Reload the page.")
        return found

    def edited(files: list[str] | None = None) -> views.Json:
        session.edited()
        return {"images": [images.numbers[x] for x in files or () if x in images.numbers]}

    @routes.get("/")
    def page() -> flask.Response:
        return flask.current_app.send_static_file("app.html")

    @routes.get("/about")
    def about() -> views.Json:
        names = {"name": images.path.name, "table": os.fspath(sheet.table.path)}
        return {key: printable(text) for key, text in (names | finishing.offers(session)).items()}

    @routes.get("/image/<int:number>/<size>")
    def image(number: int, size: str) -> flask.Response:
        if number >= len(images.files) or size not in SIDES:
            flask.abort(404)
        picture = jpeg(read_image(images.files[number], side=SIDES[size]), SIDES[size])
        headers = {"Cache-Control": "private, max-age=86400, immutable"}
        return flask.Response(picture, mimetype="image/jpeg", headers=headers)

    @routes.post("/state")
    def state() -> views.Json:
        if _field("since", int, -1) == session.version:
            return {}
        return views.state(session, numbers("images"))

    @routes.get("/list/<name>")
    def listing(name: str) -> views.Json:
        return {"sections": lookup(views.LISTS, name, "list")(session.adviser)}

    @routes.post("/label")
    def label() -> views.Json:
        """The `images` were looked at, and the `unseen` ones were not."""
        name, unseen = _field("label", str), numbers("unseen")
        marks = {images.files[number]: Mark(name, guess=True) for number in unseen}
        own = Mark(name, check=_field("check", bool, False))
        marks |= {images.files[number]: own for number in numbers("images")}
        sheet.label(marks, replace=_field("replace", bool, True))
        return edited()

    @routes.post("/skip")
    def skip() -> views.Json:
        adviser = session.adviser
        left = set(adviser.without(sheet.table.marks).tolist())
        skipped = adviser.skipped.union(numbers("images"))
        adviser.skipped = frozenset() if skipped >= left else skipped
        return edited()

    @routes.post("/add")
    def add() -> views.Json:
        sheet.add_class(_field("name", str))
        return edited()

    @routes.post("/rename")
    def rename() -> views.Json:
        sheet.rename(_field("name", str), _field("to", str))
        return edited()

    @routes.post("/remove")
    def remove() -> views.Json:
        sheet.rename(_field("name", str), None)
        return edited()

    @routes.post("/undo")
    def undo() -> views.Json:
        return edited(sheet.undo())

    @routes.post("/redo")
    def redo() -> views.Json:
        return edited(sheet.redo())

    @routes.post("/job/<name>")
    def job(name: str) -> views.Json:
        finishing.start(session, name, _field("value", str))
        return edited()

    return routes


def _field(key: str, kind: type, default: Any = None) -> Any:
    """An entry of the request's JSON."""
    body = flask.request.get_json()
    value = body.get(key, default) if isinstance(body, dict) else None
    if not isinstance(value, kind):
        raise UserError(f"The request has no {key}. Reload the page.")
    return value
