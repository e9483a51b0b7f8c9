"""`protodiff label`: label a collection in the browser, while a classifier learns from it."""

import argparse
import logging
import os
import sys
import threading
import webbrowser

from protodiff_jax.cli.flags import add_encoder_flags, user_path

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    add_encoder_flags(parser, required=False)
    add = parser.add_argument
    add("--data", required=True, type=user_path, metavar="PATH", help="a folder of images")
    meaning = "the table of labels, to go on with or to start (default: labels.csv in the folder)"
    add("--labels", type=user_path, metavar="FILE.csv", help=meaning)
    add("--port", type=int, default=0, metavar="N", help="default: any free one")
    add("--no-browser", action="store_true", help="only print the address")


def run(arguments: argparse.Namespace) -> None:
    """Serves the app until Ctrl-C."""
    from threadpoolctl import threadpool_limits

    from protodiff_jax.app import server
    from protodiff_jax.app.session import Session
    from protodiff_jax.labelling.labeller import Labeller

    # The app has a thread for each job, and BLAS's own threads would spin on the same cores.
    threadpool_limits(1, "blas")
    encoder = arguments.encoder or (None if arguments.workdir else arguments.default_encoder)
    with server.listen(arguments.port) as listening:
        blank = Labeller(encoder=encoder, workdir=arguments.workdir)
        session = Session(arguments.data, arguments.labels, blank)
        running, address = server.serve(session, listening)
    print(address, flush=True)
    table = session.sheet.table.path
    logger.info("Label your images at that address. Each label is saved in %s at once.", table)
    logger.info("Press Ctrl-C to stop.")
    if not arguments.no_browser:
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    try:
        running.serve_forever()
    finally:
        # All is on disk, and Python would otherwise end under threads that are still computing.
        sys.stderr.flush()
        os._exit(0)
