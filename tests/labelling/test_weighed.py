"""The default method: its read-outs, their weights, and what may be held out."""

import dataclasses
import os
import re

import jax
import numpy as np
import pytest
from PIL import Image

from protodiff_jax import FewShotClassifier, UserError, hub
from protodiff_jax.data.pixels import PADDING, Pixels
from protodiff_jax.encoders import readouts
from protodiff_jax.hub.embedder import Embedder, Readout, join
from protodiff_jax.labelling import labeller, prediction, seen
from protodiff_jax.models.names import for_evaluation
from tests.tiny_models import noise, picture, scene, write_model

LABELS = np.tile(np.arange(4), 106)


def use(monkeypatch, embedder):
    monkeypatch.setattr(labeller, "_pretrained", lambda *_: embedder)
    return "given"


def test_the_whole_image_is_shown_in_its_own_shape():
    image = Image.new("RGB", (40, 20), "red")
    image.paste("blue", (0, 0, 10, 20))
    pixels = Pixels(8, whole=True).prepare(image)
    assert (pixels[[0, 1, 6, 7]] == PADDING).all()
    assert (pixels[2:6, 0] == (0, 0, 255)).all() and (pixels[2:6, 7] == (255, 0, 0)).all()
    assert Pixels(8, whole=True).prepare(Image.new("RGB", (1, 9000))).shape == (8, 8, 3)


def test_each_read_out_looks_where_it_says_and_none_at_the_padding():
    tokens, shown = noise((4, 1, 256, 5), 0), np.arange(256)[None] >= 32

    def moved_by(patch):
        changed = tokens.copy()
        changed[:, :, patch, 0] = 9
        before, after = (readouts.read_out(np.ones((1, 5)), x, shown)[0] for x in (tokens, changed))
        assert np.square(after).sum() == pytest.approx(1)
        parts = np.split(np.abs(after - before), 5 * np.cumsum([*readouts.PARTS.values()])[:-1])
        return {name for name, part in zip(readouts.PARTS, parts, strict=True) if part.max() > 0.01}

    assert moved_by(0) == set()
    assert moved_by(255) == {"texture", "rim"}
    assert moved_by(7 * 16 + 7) == {"middle", "texture", "layout"}


@pytest.mark.parametrize("family", ["dinov2", "siglip"])
def test_the_subject_is_the_models_own_output(tmp_path, family):
    folder = write_model(tmp_path, family)
    plain, every = hub.load_pretrained(folder), hub.load_pretrained(f"{folder}:readouts")
    pixels = np.stack([every.prepare(picture("#d33", seed)) for seed in range(3)])
    own, features = plain.encode(pixels), every.encode(pixels)
    assert features.shape == (3, every.width) == (3, every.readouts[-1].stop)
    unit = own / np.linalg.norm(own, axis=1, keepdims=True)
    np.testing.assert_allclose(features[:, :8], unit / 2, atol=1e-5)
    joined = join([plain, every]).readouts
    assert [each[1:3] for each in joined[:3]] == [(0, 8), (8, 16), (16, 32)]


def test_evidence_at_the_rim_is_used_and_named(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part, seeds in (("support", range(6)), ("test", range(6, 12))):
        for colour in ("red", "blue"):
            os.makedirs(f"{part}/{colour}")
            for seed in seeds:
                image = scene(seed + 20 * len(colour), size=(64, 32))
                image.paste(colour, (0, 0, 14, 32))
                image.save(f"{part}/{colour}/{seed}.png")
    flags = ("predict", "--support=support", "--query=test", "--truth=test")
    folder = write_model(tmp_path / "model")
    log = cli(*flags, f"--encoder={folder}:readouts")[2]
    assert "Accuracy: 100.0% on 12" in log and "with weighed on" in log
    line = re.search("Relied on: (.*)", log)[1]
    assert set(re.findall("[a-z]+", line)) == set(readouts.PARTS)
    assert sum(map(int, re.findall(r"\d+", line))) == pytest.approx(100, abs=2)
    assert "Accuracy: 100.0%" not in cli(*flags, f"--encoder={folder}:layers", "--method=lda")[2]


def test_a_read_out_of_little_fixed_weight_wins_when_it_alone_knows(monkeypatch, tmp_path):
    random = np.random.default_rng(0)
    features = random.normal(size=(424, 400)).astype(np.float32)
    features[:, 380:] += random.normal(size=(4, 20))[LABELS]
    parts = Readout("noise", 0, 380, 1.0), Readout("signal", 380, 400, 0.05)
    encoder = use(monkeypatch, Embedder("e", "e", np.asarray, np.asarray, readouts=parts))
    weighed, lda = (
        FewShotClassifier(method, encoder=encoder).fit(features[:24], LABELS[:24])
        for method in (None, "lda")
    )
    assert weighed.score(features[24:], LABELS[24:]) > 0.92
    assert lda.score(features[24:], LABELS[24:]) < 0.85
    weights = [source.weight for source in weighed._labeller.sources]
    assert weights[1] > weights[0]


def test_a_misleading_pool_costs_nothing():
    random = np.random.default_rng(0)
    features = random.normal(size=(4, 60))[LABELS] / 3 + random.normal(size=(424, 60))
    # Tight groups that lie across the classes.
    pool = features[:60].repeat(5, 0) / 2 + features[1:61].repeat(5, 0) / 2
    pool += random.normal(size=pool.shape) / 9
    alone, helped = (
        FewShotClassifier()
        .fit(features[60:124], LABELS[60:124], each)
        .score(features[124:], LABELS[124:])
        for each in (None, pool)
    )
    assert helped > alone - 0.015


def test_a_pool_that_is_unlike_the_support_decides_alone_and_gives_no_accuracy():
    random = np.random.default_rng(0)
    features = random.normal(size=(4, 60))[LABELS] + random.normal(size=(424, 60))
    support, queries = features[:16], features[16:] + 3 * (features[0] - features[1]) + 4
    alone, helped = (FewShotClassifier().fit(support, LABELS[:16], x) for x in (None, queries))
    assert helped.score(queries, LABELS[16:]) > 0.9 > 0.6 > alone.score(queries, LABELS[16:])
    assert "no accuracy" in prediction.verdict(helped._labeller)


def test_examples_that_the_encoder_was_tuned_on_vouch_for_nothing(monkeypatch, encoder):
    images = [scene(seed, ("#d33", "#33d")[seed % 2]) for seed in range(18)]
    labels, frozen = [0, 1] * 9, hub.load_pretrained(encoder)
    learnt = seen.see(frozen, images[:6])
    marks = {key: getattr(learnt, key) for key in ("digests", "sketches", "origins")}
    name = use(monkeypatch, dataclasses.replace(frozen, tuned_on=(marks,)))
    model = FewShotClassifier(encoder=name).fit(images[:6], labels[:6])
    assert model._labeller.review is None and np.isnan(model.held_out_proba()).all()
    assert sum(source.weight for source in model._labeller.sources) == pytest.approx(1)
    with pytest.raises(UserError, match="tuned on"):
        model.is_unknown(images)
    model.add_examples(images[6:], labels[6:])
    held_out = ~np.isnan(model.held_out_proba()).any(1)
    assert not held_out[:6].any() and model._labeller.review.examples == held_out.sum() > 9


def test_a_fitted_classifier_is_a_pure_function_of_one_image(tmp_path):
    name = f"{write_model(tmp_path)}:readouts"
    images = [picture(colour, seed) for seed in range(3) for colour in ("#d33", "#a55")]
    fitted = FewShotClassifier(encoder=name).fit(images[:4], [0, 1] * 2)._labeller
    features = seen.features_of(hub.load_pretrained(name), images)
    traced = jax.jit(fitted.pure_probabilities())(features[5:])
    np.testing.assert_allclose(traced, fitted.probabilities(features)[5:], atol=1e-4)


def test_what_cannot_work_is_refused(encoder):
    with pytest.raises(UserError, match="Use :layers"):
        hub.load_pretrained(f"{encoder}:readouts")
    with pytest.raises(UserError, match="predict --truth"):
        for_evaluation(["weighed"], {}, unlabelled=False)
