"""The practitioner's side: choosing images to label, learning from them, and labelling the rest."""

from protodiff_jax import older_formats

older_formats.admit_pickled_names(__name__)
