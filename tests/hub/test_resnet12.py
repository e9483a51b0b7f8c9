"""ResNet-12 checkpoints of the four kinds, written by PyTorch, and the one that we ship."""

import argparse
import json
import sys

import numpy as np
import pytest
from PIL import Image

from protodiff_jax import UserError, hub, older_formats, training
from protodiff_jax.hub import resnet12
from tests.plans import plan_of

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
MINI = [0.472141, 0.453308, 0.409961], [0.277184, 0.267750, 0.284490]
# The entry that holds the weights, a block's prefix, the resized and cropped sides, the statistics.
KINDS = {
    "meta_baseline": ("model_sd", "encoder.layer{}.", 80, 80, IMAGENET),
    "feat": ("params", "encoder.module.layer{}.0.", 92, 84, MINI),
    "rfs": ("model", "module.layer{}.0.", 84, 84, MINI),
    "libfewshot": ("", "emb_func.layer{}.0.", 96, 84, MINI),
    "libfewshot_last": ("model", "emb_func.layer{}.0.", 96, 84, MINI),
    "libfewshot_encoder": ("", "layer{}.0.", 96, 84, MINI),
}
CIFAR = [0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]
NOISE = np.random.default_rng(0).integers(0, 256, (100, 150, 3), np.uint8)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


@pytest.fixture(scope="module")
def blocks(torch):
    nn = torch.nn
    torch.manual_seed(0)

    def norm(width):
        layer = nn.BatchNorm2d(width)
        for array in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
            array.uniform_(0.5, 1.5)
        return layer

    def block(channels, width):
        parts = {
            "downsample": nn.Sequential(nn.Conv2d(channels, width, 1, bias=False), norm(width))
        }
        for n in (1, 2, 3):
            parts[f"conv{n}"] = nn.Conv2d(width if n > 1 else channels, width, 3, 1, 1, bias=False)
            parts[f"bn{n}"] = norm(width)
        return nn.ModuleDict(parts).eval()

    return [block(*sizes) for sizes in ((3, 4), (4, 5), (5, 6), (6, 8))]


def write(torch, blocks, kind, path, flags=None, **more):
    entry, prefix = KINDS[kind][:2]
    weights = {} if kind == "libfewshot_encoder" else {"classifier.weight": torch.ones(64, 8)}
    for number, block in enumerate(blocks, 1):
        weights |= block.state_dict(prefix=prefix.format(number))
    weights |= {name: torch.ones(shape) for name, shape in more.items()}
    stored = {entry: weights, "opt": argparse.Namespace(**flags or {})} if entry else weights
    torch.save(stored, path, _use_new_zipfile_serialization=kind != "feat")
    return str(path)


def in_pytorch(torch, blocks, pixels, resized, size, statistics):
    """The features of the centre of an image that is resized to (width, height)."""
    left, top = ((side - size) // 2 for side in resized)
    pixels = np.asarray(Image.fromarray(pixels).resize(resized, Image.BILINEAR))
    pixels = pixels[top:, left:][:size, :size]
    mean, std = statistics
    maps = torch.tensor((pixels / 255 - mean) / std).float().permute(2, 0, 1)[None]
    leaky, pool = torch.nn.LeakyReLU(0.1), torch.nn.MaxPool2d(2)
    for block in blocks:
        inner = leaky(block.bn2(block.conv2(leaky(block.bn1(block.conv1(maps))))))
        maps = pool(leaky(block.bn3(block.conv3(inner)) + block.downsample(maps)))
    return maps.mean((2, 3)).detach()


def embedded(cli, name, tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    flags = f"--encoder={name}", f"--data={tmp_path}/a.png", f"--out={tmp_path}/a.npz"
    status, _, log = cli("embed", *flags, "--overwrite")
    assert status == 0, log
    return np.load(tmp_path / "a.npz")["features"]


@pytest.mark.parametrize("kind", KINDS)
def test_features_equal_pytorchs(cli, torch, blocks, kind, tmp_path):
    *_, resize, size, statistics = KINDS[kind]
    width = resize if kind.startswith("libfewshot") else resize * 3 // 2
    theirs = in_pytorch(torch, blocks, NOISE, (width, resize), size, statistics)
    ours = embedded(cli, write(torch, blocks, kind, tmp_path / "net.pth"), tmp_path)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "name", "clues"),
    [
        ("feat", "net.pth:tiered", {}),
        ("feat", "TieredImageNet-1shot.pth", {}),
        ("feat", "net.pth", {"fc.weight": (351, 8)}),
        ("rfs", "net.pth", {"flags": {"dataset": "tieredImageNet"}}),
    ],
)
def test_a_network_for_tiered_imagenet_is_fed_bgr(cli, torch, blocks, kind, name, clues, tmp_path):
    write(torch, blocks, kind, tmp_path / name.partition(":")[0], **clues)
    theirs = in_pytorch(torch, blocks, NOISE[..., ::-1].copy(), (126, 84), 84, MINI)
    np.testing.assert_allclose(embedded(cli, tmp_path / name, tmp_path), theirs, atol=1e-4)


def test_rfs_for_cifar_takes_32_pixels_and_a_folders_name_is_not_trusted(
    cli, torch, blocks, tmp_path
):
    (tmp_path / "CIFAR-FS").mkdir()
    path = write(torch, blocks, "rfs", tmp_path / "CIFAR-FS/net.pth")
    with pytest.raises(UserError, match="name in :cifar .* or else in :mini"):
        hub.load_pretrained(path)
    theirs = in_pytorch(torch, blocks, NOISE, (48, 32), 32, CIFAR)
    np.testing.assert_allclose(embedded(cli, f"{path}:cifar", tmp_path), theirs, atol=1e-4)


@pytest.mark.parametrize("extra", ["layer1.0.se.fc.0.weight", "layer4.1.conv1.weight"])
def test_weights_that_are_left_over_are_refused(cli, torch, blocks, extra, tmp_path):
    path = write(torch, blocks, "rfs", tmp_path / "net.pth", **{extra: (4, 4)})
    status, _, message = cli("eval", f"--encoder={path}", "--data=glyphs:small")
    assert (status, f"no place for {extra}" in message) == (2, True)


def test_plain_reads_any_checkpoint_as_one_for_mini_imagenet_that_is_cropped(
    torch, blocks, tmp_path
):
    path = write(torch, blocks, "libfewshot", tmp_path / "tiered.pth", **{"emb_func.more": (1,)})
    settings = resnet12.read(path, option="plain").settings
    assert set(settings) == set(resnet12.KEYS)
    assert (settings["data.resize"], settings["data.mean"]) == (96, pytest.approx(MINI[0], 1e-5))


def test_what_is_no_such_checkpoint_is_refused_by_name(torch, tmp_path):
    torch.save({"model": {"stem.weight": torch.ones(1)}}, tmp_path / "other.pth")
    (tmp_path / "page.pth").write_text("<html>Not found</html>")
    messages = {"other": "layer1.0.conv1.weight.*stem.weight", "page": "failed download"}
    for name, message in (messages | {"absent": "There is no checkpoint"}).items():
        with pytest.raises(UserError, match=message):
            hub.load_pretrained(str(tmp_path / f"{name}.pth"))


def test_stage_two_starts_from_a_checkpoint_and_then_needs_neither_it_nor_pytorch(
    cli, torch, blocks, tmp_path, monkeypatch
):
    init = write(torch, blocks, "feat", tmp_path / "net.pth") + "@16"
    words = ["--config=mini_1shot:smoke", "--data=glyphs:small", f"--workdir={tmp_path}/run"]
    words += [
        f"--config.encoder.init={init}",
        "--config.methods=protonet",
        "--config.encoder.frozen",
    ]
    assert "@PIXELS" in cli(*words, "--config.data.image_size=32")[2]
    status, _, err = cli(*words)
    assert (status, "Stage 1 is skipped" in err, "pretrain, step" in err) == (0, True, False)
    assert (
        json.loads((tmp_path / "run/results.json").read_text())["results"][0]["encoder"]
        == "net.pth@16"
    )
    image, direct = Image.radial_gradient("L").convert("RGB"), hub.load_pretrained(init)
    wanted = direct.encode(direct.prepare(image)[None])

    (tmp_path / "net.pth").unlink()
    monkeypatch.setitem(sys.modules, "torch", None)
    assert cli(*words)[0] == 0
    stored = training.load_model(tmp_path / "run").embedder()
    np.testing.assert_allclose(stored.encode(stored.prepare(image)[None]), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "variant", "most"),
    [("mini-resnet12", "narrow", 6e6), ("mini-resnet12-full", "full", 20e6)],
)
def test_a_shipped_network_is_small_and_is_its_variants(name, variant, most):
    assert resnet12.SHIPPED[name].stat().st_size < most
    settings = resnet12.read(name).settings
    assert settings.items() <= plan_of(f"mini_1shot:{variant}").settings.items()


@pytest.mark.parametrize(("name", "least"), [("mini-resnet12", 46), ("mini-resnet12-full", 56)])
def test_a_shipped_network_tells_unseen_classes_apart(cli, real_data, tmp_path, name, least):
    for folder in sorted((real_data / "mini-imagenet/test").iterdir()):
        (tmp_path / "data" / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[:16]:
            (tmp_path / "data" / folder.name / file.name).write_bytes(file.read_bytes())
    flags = (
        f"--data={tmp_path}/data",
        "--method=cosine",
        "--episodes=200",
        f"--out={tmp_path}/r.json",
    )
    assert cli("eval", f"--encoder={name}", *flags)[0] == 0
    (row,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert row["accuracy"] > least and not row["encoder_saw_classes"]


def test_a_classifier_of_format_2_keeps_the_way_its_checkpoint_was_read():
    settings = {"format": 2, "method": None, "fitted_method": "lda", "encoder": "a.pth@64+b:layers"}
    arrays = {"support": np.ones((2, 3)), "unlabelled": []}
    converted, _ = older_formats.classifier(settings, arrays, {}, np.asarray)
    assert converted["encoder"] == "a.pth@64:plain+b:layers"
