"""Checks that a split can supply the episodes asked of it."""

import numpy as np

from protodiff_jax.data.dataset import Split
from protodiff_jax.episodes import EpisodeSpec, labelled_counts
from protodiff_jax.errors import UserError, counted


def check_episodes(split: Split, spec: EpisodeSpec) -> None:
    """Raises a `UserError` that names the class or the count that falls short."""
    if spec.grouped:
        _check_groups(split, spec)
    elif len(split.classes) < spec.way + spec.distractors:
        others = f" with {counted(spec.distractors, 'distractor class')}" * bool(spec.distractors)
        raise UserError(
            f"The {split.name} split has {counted(len(split.classes), 'class')}, too few for "
            f"{spec.way}-way episodes{others}. Add classes, or lower the way."
        )
    counts = np.bincount(split.labels, minlength=len(split.classes))
    labelled = 1 + -(-spec.query // spec.shot) if spec.grouped else spec.shot + spec.query
    short = counts < labelled + spec.unlabelled
    need = f"{labelled + spec.unlabelled} (shot + query{' + unlabelled' * bool(spec.unlabelled)})"
    if spec.labelled_share < 1:
        share = labelled_counts(spec.labelled_share, counts)
        short |= (share < labelled) | (counts - share < spec.unlabelled)
        need += f", {labelled} of them in its labelled share of {spec.labelled_share}"
    if short.any():
        first = int(short.argmax())
        more = f" Classes that fall short: {short.sum()}." if short.sum() > 1 else ""
        raise UserError(
            f"Class {split.classes[first]!r} in the {split.name} split has "
            f"{counted(counts[first], 'example')}, and an episode needs {need}. Add examples, or "
            f"ask for fewer shots or queries.{more}"
        )


def _check_groups(split: Split, spec: EpisodeSpec) -> None:
    if split.groups is None or spec.unlabelled or spec.imbalance:
        raise UserError(
            "Episodes of groups need classes in groups, as in Omniglot's alphabet/character "
            "folders, and take neither unlabelled examples nor imbalance."
        )
    _, first_class, sizes = np.unique(split.groups, return_index=True, return_counts=True)
    if len(sizes) < spec.way:
        raise UserError(
            f"The {split.name} split has {counted(len(sizes), 'group')}, too few for "
            f"{spec.way}-way episodes. Use a split with more, or lower the way."
        )
    if sizes.min() < spec.shot:
        raise UserError(
            f"The group of class {split.classes[first_class[sizes.argmin()]]!r} has "
            f"{counted(sizes.min(), 'class')}, and {spec.shot} shots need as many. Lower the shot."
        )
