"""`protodiff tune`: an encoder that is fine-tuned on the user's examples, if that helps."""

import argparse
import logging
import shlex

from protodiff_jax.cli.flags import add_reader_flags, check_apart, user_path
from protodiff_jax.errors import UserError, counted

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    add = parser.add_argument
    meaning = "examples: a folder for each class, or a table of path,label"
    add("--support", required=True, type=user_path, metavar="PATH", help=meaning)
    add("--out", required=True, type=user_path, metavar="DIR", help="the folder for --encoder")
    add("--encoder", metavar="NAME", help="the pretrained encoder to start from, as for predict")
    add("--minutes", type=float, default=10, metavar="M", help="the most to take (default: 10)")
    add_reader_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    """Tunes, and prints the held-out accuracy before and after."""
    check_apart(arguments, ("out",), arguments.support)

    import numpy as np

    from protodiff_jax.data.labelled import read_labelled
    from protodiff_jax.hub.names import DEFAULT_ENCODER
    from protodiff_jax.labelling.tuning import tune

    path, column = arguments.support, arguments.label_column
    support = read_labelled(path, arguments.nested, label_column=column)
    # A guess is no evidence, and a check can measure the accuracy only while it is new.
    aside = support.guesses | support.checks
    examples = {file: label for file, label in support.labels.items() if file not in aside}
    if aside:
        logger.info("Leaving out %s: guesses and checks.", counted(len(aside), "image", ","))
    if len(set(examples.values())) < 2:
        raise UserError(f"{path} has checked labels of fewer than two classes. Give two or more.")
    encoder, labels = arguments.encoder or DEFAULT_ENCODER, np.array([*examples.values()])
    outcome = tune(
        encoder, [*examples], labels, arguments.out, arguments.minutes, arguments.overwrite
    )
    print(*outcome.sentences(), sep="\n")
    logger.info("Use it with --encoder=%s.", shlex.quote(str(arguments.out)))
