"""Figures that papers published, in percent. None of them was measured here.

ProtoDiff's are from Du, Xiao, Liao and Snoek (2023), and IMP's from Allen, Shelhamer, Shin and
Tenenbaum (2019). FEAT's own are from Ye et al. (2020).
"""

from typing import NamedTuple


class Table(NamedTuple):
    """One experiment's figures: for each method, a figure for each of `shots`."""

    source: str
    figures: dict[str, tuple[float, ...]]
    way: int = 5
    shots: tuple[int, ...] = (1, 5)
    unlabelled: int = 0
    grouped: bool = False


def _cross_domain(protonet: tuple[float, float], protodiff: tuple[float, float]) -> list[Table]:
    source = "the ProtoDiff paper, with a ResNet-10 trained on miniImageNet"
    return [Table(source, {"protonet": protonet, "protodiff": protodiff})]


def _few_task(*figures: tuple[float, float], way: int = 5) -> list[Table]:
    methods = ("protonet", "protonet+mlti", "protonet+mlti+protodiff")
    source = "the ProtoDiff paper's few-task setting"
    return [Table(source, dict(zip(methods, figures, strict=True)), way)]


_RESNET_12 = "the ProtoDiff paper, with a ResNet-12"
_IMP = "the IMP paper, with a Conv-4"
_IMP_OMNIGLOT = f"{_IMP}, on another split of Omniglot"
RESULTS = {
    "mini_imagenet": [
        Table(
            _RESNET_12,
            {
                "classifier_baseline": (58.91, 77.76),
                "meta_baseline": (63.17, 79.26),
                "protodiff": (66.63, 83.48),
                "feat+protodiff": (68.97, 85.16),
                "setfeat": (68.32, 82.71),
                "setfeat+protodiff": (71.25, 83.95),
            },
        ),
        Table(
            _RESNET_12,
            {"mlp": (64.15,), "transformer": (64.97,), "vae": (64.45,), "flow": (65.11,)},
            shots=(1,),
        ),
        Table("the FEAT paper, with a ResNet-12", {"feat": (66.78, 82.05)}),
        Table(_IMP, {"protonet": (66.1,), "protonet_sigma": (67.2,), "imp": (68.1,)}, shots=(5,)),
        Table(_IMP, {"imp": (49.6,)}, shots=(1,), unlabelled=5),
    ],
    "tiered_imagenet": [
        Table(
            _RESNET_12,
            {
                "classifier_baseline": (68.07, 83.74),
                "meta_baseline": (68.62, 83.74),
                "protodiff": (72.95, 85.15),
                "setfeat": (73.63, 87.59),
                "setfeat+protodiff": (75.97, 88.75),
            },
        )
    ],
    "imagenet_800": [
        Table(
            "the ProtoDiff paper, with a ResNet-50",
            {
                "classifier_baseline": (86.07, 96.14),
                "meta_baseline": (89.70, 96.14),
                "protodiff": (92.13, 98.21),
            },
        )
    ],
    "crop_disease": _cross_domain((57.57, 79.72), (68.93, 90.15)),
    "eurosat": _cross_domain((54.19, 73.29), (65.93, 87.25)),
    "isic": _cross_domain((29.62, 39.57), (34.97, 45.65)),
    "chestx": _cross_domain((22.30, 24.05), (23.01, 28.54)),
    "mini_imagenet_s": _few_task((36.26, 50.72), (41.36, 55.34), (44.75, 58.18)),
    "isic_few_task": _few_task((58.56, 66.25), (62.82, 71.52), (66.13, 76.23), way=2),
    "dermnet_s": _few_task((44.21, 60.33), (49.38, 65.19), (51.53, 67.97)),
    "tabula_muris": _few_task((80.03, 89.20), (81.89, 90.12), (84.03, 91.35)),
    "omniglot": [
        Table(
            _IMP_OMNIGLOT,
            {"protonet": (65.2,), "protonet_sigma": (65.2,), "imp": (92.0,)},
            way=10,
            shots=(10,),
            grouped=True,
        ),
        Table(_IMP_OMNIGLOT, {"imp": (98.9,)}, shots=(1,), unlabelled=5),
    ],
}

# By the names and the labels of configs/ablations.py. All are 5-way 1-shot; IMP's are on Omniglot,
# and the others on miniImageNet with a ResNet-12.
ABLATIONS = {
    "generator": {
        "none": 63.17,
        "MLP": 64.15,
        "transformer": 64.97,
        "VAE": 64.45,
        "flow": 65.11,
        "diffusion": 66.63,
    },
    "residual": {"on": 66.63},
    "prediction": {"signal": 66.63},
    "condition": {"none": 20.27, "class embedding": 66.17, "vanilla prototype": 66.63},
    "samples": {"1": 66.63, "10": 68.02, "20": 68.91, "50": 69.14, "100": 69.13},
    "samples_feat": {"1": 68.97, "50": 72.25},
    "layers": {"3": 62.17, "6": 63.25, "9": 65.21, "12": 66.63},
    "heads": {"1": 63.28, "4": 64.43, "8": 65.91, "16": 66.63},
    "timesteps": {"10": 63.98, "50": 65.93, "100": 66.63, "500": 66.65, "1000": 66.74},
    "stride": {"1": 66.78, "5": 66.15, "10": 66.63, "20": 66.12, "100": 63.15},
    "support": {"1": 66.63, "5": 70.25, "8": 73.91, "16": 82.21},
    "imp_tied": {"tied": 93.5, "separate": 98.9},
}


def published_result(
    dataset: str, method: str, way: int, shot: int, unlabelled: int = 0, grouped: bool = False
) -> tuple[float, str] | None:
    """A paper's figure for this method on such episodes, and where it is from.

    >>> published_result("mini_imagenet", "protodiff", 5, 5)
    (83.48, 'the ProtoDiff paper, with a ResNet-12')
    """
    for table in RESULTS.get(dataset, []):
        alike = (table.way, table.unlabelled, table.grouped) == (way, unlabelled, grouped)
        for name, figures in table.figures.items():
            if alike and shot in table.shots and {*name.split("+")} == {*method.split("+")}:
                return figures[table.shots.index(shot)], table.source
    return None
