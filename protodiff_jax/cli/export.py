"""`protodiff export`: a saved classifier and its encoder, in one folder or one ONNX file."""

import argparse
import logging

from protodiff_jax.cli.flags import claim_outputs, user_path

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    add = parser.add_argument
    add("--model", required=True, type=user_path, metavar="FILE", help="what --save wrote")
    add("--out", required=True, type=user_path, metavar="PATH", help="a folder, or FILE.onnx")
    add("--encoder", metavar="DIR", help="the encoder's folder, if it has moved")


def run(arguments: argparse.Namespace) -> None:
    """Copies the files, or translates them."""
    from protodiff_jax.labelling import saving

    if arguments.out.suffix.lower() == ".onnx":
        from protodiff_jax.onnx_export import writing

        claim_outputs(arguments, ("out",), arguments.model)
        writing.write(saving.load(arguments.model, arguments.encoder), arguments.out)
        logger.info("Wrote %s. ONNX Runtime gives the classifier's answers with it.", arguments.out)
        return
    file = arguments.out / saving.IN_FOLDER
    with saving.locked(file):
        labeller = saving.load(arguments.model, arguments.encoder)
        if not arguments.overwrite:
            saving.check_keeps(labeller, file)
        saving.export(labeller, file)
    logger.info("Wrote %s. Copy it to any machine, and give it as --model.", arguments.out)
