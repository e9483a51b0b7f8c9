"""Few-shot learning in JAX: ProtoDiff and Infinite Mixture Prototypes.

Names load on first use, so that the command line can answer before JAX is imported.
"""

import importlib
from typing import Any

__version__ = "0.2.0"
__all__ = [
    "Denoiser",
    "FewShotClassifier",
    "Generator",
    "Learner",
    "UserError",
    "choose",
    "diffusion",
    "episodes",
    "evaluate",
    "overfit",
    "protodiff",
    "prototypes",
    "register",
    "train",
    "training",
]

_HOMES = {
    "Denoiser": "generators.denoiser",
    "FewShotClassifier": "classifier",
    "Generator": "generators.base",
    "Learner": "learners.base",
    "UserError": "errors",
    "choose": "labelling.queue",
    "evaluate": "experiments.evaluate",
    "register": "models.registering",
    "train": "experiments.experiment",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
