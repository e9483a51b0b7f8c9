"""Learners: from a task's features to prototypes, and from prototypes to logits."""

from protodiff_jax.learners.base import Learner
from protodiff_jax.learners.dp_means import DPMeans
from protodiff_jax.learners.feat import FEAT
from protodiff_jax.learners.imp import IMP
from protodiff_jax.learners.means import MetaBaseline, ProtoNet, ProtoNetWithSigma
from protodiff_jax.learners.nca import NCA
from protodiff_jax.learners.setfeat import SetFeat
from protodiff_jax.learners.soft_kmeans import SoftKMeans, SoftKMeansWithDistractor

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
