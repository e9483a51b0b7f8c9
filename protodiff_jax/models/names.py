"""Every name of a learner, a generator, an encoder or a method, and what it means.

A name means one algorithm. A trained method's name, such as `protodiff`, needs the workdir that
trained it.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from protodiff_jax import plugins
from protodiff_jax.data.mlti import interpolate_tasks
from protodiff_jax.encoders.convnets import Conv4, ResNet12
from protodiff_jax.encoders.resnet import ResNet, ResNet50
from protodiff_jax.encoders.setfeat import SetFeat4, SetFeat12
from protodiff_jax.encoders.vectors import MLP, Identity
from protodiff_jax.errors import UserError, lookup, suggestion
from protodiff_jax.generators.base import Generator
from protodiff_jax.generators.diffusion import Diffusion
from protodiff_jax.generators.flow import Flow
from protodiff_jax.generators.regressors import MLPRegressor, Regressor
from protodiff_jax.generators.vae import VAE
from protodiff_jax.imp import method as untrained_imp
from protodiff_jax.imp.learner import IMP, DPMeans
from protodiff_jax.learners.base import Learner
from protodiff_jax.learners.feat import FEAT
from protodiff_jax.learners.means import MetaBaseline, ProtoNet, ProtoNetWithSigma
from protodiff_jax.learners.nca import NCA
from protodiff_jax.learners.setfeat import SetFeat
from protodiff_jax.learners.soft_kmeans import SoftKMeans, SoftKMeansWithDistractor
from protodiff_jax.methods import Method, support_only, with_unlabelled
from protodiff_jax.mixing import method as mixing

LEARNERS: dict[str, type[Learner]] = {
    "meta_baseline": MetaBaseline,
    "protonet": ProtoNet,
    "protonet_sigma": ProtoNetWithSigma,
    "feat": FEAT,
    "setfeat": SetFeat,
    "nca": NCA,
    "imp": IMP,
    "dp_means": DPMeans,
    "soft_kmeans": SoftKMeans,
    "soft_kmeans_distractor": SoftKMeansWithDistractor,
}
GENERATORS: dict[str, type[Generator]] = {
    "protodiff": Diffusion,
    "mlp": MLPRegressor,
    "transformer": Regressor,
    "vae": VAE,
    "flow": Flow,
}
TRANSFORMS = {"mlti": interpolate_tasks}
ENCODERS = {
    "conv4": Conv4,
    "resnet10": ResNet,
    "resnet12": ResNet12,
    "resnet50": ResNet50,
    "setfeat4": SetFeat4,
    "setfeat12": SetFeat12,
    "identity": Identity,
    "mlp": MLP,
}
# Stage 1's rows, each with the entry of its weights that transforms the features.
STAGE_ONE_ROWS = {"classifier_baseline": "", "simpleshot": "centring", "whitening": "whitening"}


class Parts(NamedTuple):
    """What an entry of `config.methods` joins.

    `baselines` are its name without the generator, and then without any transform too.
    """

    learner: type[Learner]
    generator: type[Generator] | None
    transform: Any
    baselines: tuple[str, ...]


def table(section: str) -> dict[str, Any]:
    """Every `learner`, `generator` or `encoder`, by name, with those of plug-ins."""
    tables: dict[str, Any] = {"learner": LEARNERS, "generator": GENERATORS, "encoder": ENCODERS}
    return tables[section] | plugins.parts(section)


def is_taken(name: str) -> bool:
    """Whether a name means something without any plug-in."""
    parts = (LEARNERS, GENERATORS, TRANSFORMS, ENCODERS, STAGE_ONE_ROWS, METHODS, ("pretrain",))
    return name == WEIGHED or any(name in each for each in parts)


def parse_method(method: str) -> Parts:
    """The parts of a name such as `feat+protodiff`. The learner is meta_baseline unless named."""
    words, tables = method.split("+"), (table("learner"), table("generator"), TRANSFORMS)
    known = [name for each in tables for name in each]
    if unknown := [word for word in words if word not in known]:
        raise UserError(
            f"Unknown method in config.methods {unknown[0]!r}. {suggestion(unknown[0], known)} "
            "One of your own needs its --plugin."
        )
    found: list[Any] = []
    for each in tables:
        named = [each[word] for word in words if word in each]
        if len(named) > 1:
            raise UserError(f"Method {method!r} joins two of {', '.join(each)}. Keep one.")
        found.append(named[0] if named else None)
    learner, generator, transform = found[0] or MetaBaseline, found[1], found[2]
    if generator and not learner.fixed_slots:
        suitable = ", ".join(name for name, other in tables[0].items() if other.fixed_slots)
        raise UserError(
            f"Method {method!r} puts a generator on a learner whose prototypes change their "
            f"meaning while overfitting. Use one of: {suitable}."
        )
    baseline = "+".join(word for word in words if word not in tables[1]) or "meta_baseline"
    bare = "+".join(word for word in words if word in tables[0]) or "meta_baseline"
    return Parts(learner, generator, transform, tuple(dict.fromkeys([baseline, bare])))


METHODS = {
    method.name: dataclasses.replace(method, skips_empty_classes=True)
    for method in (
        *support_only.METHODS,
        *with_unlabelled.METHODS,
        untrained_imp.METHOD,
        mixing.METHOD,
    )
}
# The default for a user's own task. It is built from others by `labelling.evidence`.
WEIGHED = "weighed"
_WEIGHED = dataclasses.replace(METHODS["lda"], name=WEIGHED, unlabelled="optional")
# On given features these trained methods are the very algorithm of an untrained one.
_SYNONYMS = {
    name: dataclasses.replace(METHODS[same], name=name)
    for name, same in {"classifier_baseline": "cosine", "protonet": "nearest_mean"}.items()
}
# These only resemble one, which an error offers in their place.
_RESEMBLES = {
    "protodiff": "mixing",
    "protodiff_regressor": "mixing",
    "mixing_regressor": "mixing",
    "simpleshot": "centred_cosine",
    "nca": "soft_neighbours",
    "soft_kmeans": "cosine_kmeans",
    "imp": "untrained_imp",
}
Trained = Mapping[str, Method]


def find_method(name: str, trained: Trained) -> Method:
    """One of a workdir's `trained` methods, or one that needs no training."""
    if name in _RESEMBLES and name not in trained:
        raise UserError(
            f"There is no trained method {name!r} here. Give a workdir that has one, or use "
            f"{_RESEMBLES[name]!r}, which is another algorithm and needs no training."
        )
    return lookup({**METHODS, **_SYNONYMS, WEIGHED: _WEIGHED, **trained}, name, "method")


def for_labelling(name: str | None, trained: Trained, unlabelled: bool) -> Method:
    """The one method that labels a user's examples. With no name it is the best that applies."""
    able = [method.name for method in trained.values() if method.reads_unlabelled]
    if name is None:
        name = [WEIGHED, *trained][-1]
        if unlabelled and name not in able:
            name = [*able, WEIGHED][0]
    method = find_method(name, trained)
    if unlabelled and not method.reads_unlabelled:
        able += [WEIGHED]
        able += [method.name for method in METHODS.values() if method.reads_unlabelled]
        raise UserError(
            f"The method {name!r} makes no use of unlabelled examples. Leave them out, "
            f"or choose from: {', '.join(able)}."
        )
    return method


def for_evaluation(names: Iterable[str] | None, trained: Trained, unlabelled: bool) -> list[Method]:
    """The methods to compare. With no names, the trained ones and those that add something."""
    if names is None:
        names = list(trained)
        if not trained:
            # Results call cosine by the name that it has in a workdir's.
            names = ["classifier_baseline"]
            names += [method.name for method in support_only.METHODS if method.baseline]
        if unlabelled:
            names += [method.name for method in METHODS.values() if method.reads_unlabelled]
    chosen = {name: find_method(name, trained) for name in names}
    if chosen.get(WEIGHED) is _WEIGHED:
        raise UserError(
            f"{WEIGHED} is fitted to one task at a time. Score it with predict --truth, or give "
            "lda, which is its main part."
        )
    for name, method in chosen.items():
        if method.unlabelled == "required" and not unlabelled:
            raise UserError(
                f"{name} needs unlabelled examples. "
                "Add --setting=transductive or --setting=semi-supervised."
            )
    if "cosine" not in chosen and _SYNONYMS["classifier_baseline"] in chosen.values():
        for name, method in chosen.items():
            if method.baseline == "cosine":
                chosen[name] = dataclasses.replace(method, baseline="classifier_baseline")
    return list(chosen.values())
