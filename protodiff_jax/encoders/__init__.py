"""Encoders: Flax modules from a batch of inputs, and whether this is training, to features."""

from flax import linen as nn

from protodiff_jax.encoders.convnets import Conv4, ResNet12
from protodiff_jax.encoders.resnet import ResNet, ResNet50
from protodiff_jax.encoders.setfeat import SetFeat4, SetFeat12
from protodiff_jax.encoders.vectors import MLP, Identity

IMAGE_ENCODERS: dict[str, type[nn.Module]] = {
    "conv4": Conv4,
    "resnet10": ResNet,
    "resnet12": ResNet12,
    "resnet50": ResNet50,
    "setfeat4": SetFeat4,
    "setfeat12": SetFeat12,
}
VECTOR_ENCODERS: dict[str, type[nn.Module]] = {"identity": Identity, "mlp": MLP}
ENCODERS = IMAGE_ENCODERS | VECTOR_ENCODERS
