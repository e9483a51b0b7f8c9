"""The `protodiff` command.

Each command is a module with `add_arguments(parser)` and `run(arguments)`. Those modules import
JAX inside `run` only, which keeps `--help` quick.
"""

import argparse
import importlib
import io
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Sequence

from protodiff_jax import plugins
from protodiff_jax.cache import cache_limit
from protodiff_jax.cli import cache
from protodiff_jax.cli.flags import add_overwrite_flag
from protodiff_jax.cli.interrupts import insistent_interrupts
from protodiff_jax.cli.pod import on_pod
from protodiff_jax.errors import UserError, lookup, suggestion
from protodiff_jax.runtime import process

_BROKEN_PIPE = 141  # What a shell reports for a program that SIGPIPE ended.
COMMANDS = {
    "train": "train and test the methods of a config (the default command)",
    "eval": "score a workdir or a pretrained encoder on episodes",
    "embed": "write the features of a data set",
    "label": "label a folder of images in your browser, with a classifier that learns as you go",
    "predict": "label images, given a few labelled ones",
    "choose": "find the images that are most worth labelling",
    "tune": "fine-tune an encoder on a few labelled images, if that helps",
    "export": "write a saved classifier as a folder that needs no network, or as an ONNX file",
    "cluster": "group unlabelled images",
    "inspect": "describe a data set",
    "sweep": "run the rows of an ablation",
    "report": "write a workdir's results and figures as one HTML page",
    "cache": "show or clear the cache",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: protodiff [COMMAND] [FLAGS]\n\n{listing}\n\nSee protodiff COMMAND --help.")
        return 0
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Labels may hold any letter, in any locale.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with insistent_interrupts():
            _run(words)
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has all that it wants, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (UserError, OSError) as error:
        print(f"protodiff: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print("protodiff: interrupted", file=sys.stderr)
        # Training gives the number of the signal that it caught.
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    return 0


def _run(words: list[str]) -> None:
    name = "train" if words[0].startswith("-") or "=" in words[0] else words.pop(0)
    if not sys.stderr.isatty():  # A log keeps every redrawing of a progress bar.
        os.environ.setdefault("TQDM_MININTERVAL", "60")
        os.environ.setdefault("TQDM_MAXINTERVAL", "60")
    summary = lookup(COMMANDS, name, "command")
    command = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(f"protodiff {name}", description=summary, allow_abbrev=False)
    command.add_arguments(parser)
    if "--workdir" in parser.format_usage():
        summary = "a Python file that registers learners, generators or encoders of your own"
        parser.add_argument("--plugin", action="append", default=[], metavar="FILE", help=summary)
    if "--out" in parser.format_usage():
        add_overwrite_flag(parser)
    _check_flags(parser, words)
    # A command that sets a default for `overrides` takes the words that no flag claims.
    if parser.get_default("overrides") is None:
        arguments = parser.parse_args(words)
    else:
        arguments, rest = parser.parse_known_args(words)
        arguments.overrides = rest
    _log_to_stderr()
    process.prepare(on_pod(arguments), trains=name in ("train", "sweep"))
    plugins.load(vars(arguments).get("plugin", ()))
    cache_limit()  # A bad setting is refused before the work.
    started = time.time() - 0.1  # A file's time lags the clock.
    command.run(arguments)
    cache.trim(started)


def _check_flags(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """Names a mistyped flag, where argparse would say only that the right one is missing."""
    if {"-h", "--help"} & set(words):
        return
    known = re.findall(r"--[\w-]+", parser.format_usage())
    for flag in (word.partition("=")[0] for word in words):
        if re.fullmatch(r"--[\w-]+", flag) and flag not in known:
            from protodiff_jax.configuration import keys_ending

            keys = [] if parser.get_default("overrides") is None else keys_ending(flag[2:])
            meant = " or ".join(f"--config.{key}" for key in keys)
            hint = f"Did you mean {meant}?" if keys else suggestion(flag, known)
            raise UserError(f"Unknown flag {flag}. {hint}")


def _log_to_stderr() -> None:
    logger = logging.getLogger("protodiff_jax")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
