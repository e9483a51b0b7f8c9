"""The papers' ablations, for `protodiff sweep --config=configs/ablations.py:NAME[,VARIANT]`.

NAME is one or more entries of `ABLATIONS`, or `all` for the ProtoDiff paper's table. The variants
are `dinov2` and those of `mini_1shot`. protodiff_jax/published.py has the papers' figures, and
docs/results/ablations.md has ours. To add an ablation, add a function and its entry.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ml_collections import ConfigDict

from protodiff_jax import published
from protodiff_jax.ablation import Ablation, Row
from protodiff_jax.configs import base, imp_omniglot_semi, mini_1shot, mini_dinov2
from protodiff_jax.errors import UserError, lookup

Entry = Callable[[str], Ablation]
# The paper's rows are all tested this way, whichever sampler the config has.
DDIM = {
    "sampler.name": "ddim",
    "sampler.steps": 10,
    "sampler.samples": 1,
    "sampler.latent_scale": 1.0,
}


def cpu(config: ConfigDict) -> None:
    """`mini_1shot:cpu`'s encoder, frozen, under a denoiser that trains in seconds."""
    mini_1shot.cpu(config)
    config.encoder.frozen = True
    config.sampler.update(gate=0.0, fade=0.0)
    config.episodic.update(steps=300, tasks=4, query=15, validate_every=300)
    config.episodic.head_learning_rate = 3e-3
    config.generator.update(layers=1, width=32, heads=4, mlp_width=32, dropout=0.0)
    config.evaluation.update(episodes=600, validation_episodes=300)


def dinov2(config: ConfigDict) -> None:
    """`cpu` on DINOv2's features. It needs no stage 1, and its rows differ by more."""
    cpu(config)
    mini_dinov2.cpu(config)
    config.pretrain.steps = 0
    config.episodic.keep_start = False


_VARIANTS = mini_1shot.VARIANTS | {"cpu": cpu, "dinov2": dinov2}


def _seeds(variants: str) -> tuple[int, ...]:
    return (0,) if {"cpu", "dinov2", "smoke"} & {*variants.split(",")} else (0, 1, 2)


def _mini(variants: str) -> ConfigDict:
    """`mini_1shot`, in which a generator that loses is shown to."""
    config = base.with_variants(base.get_config(), variants, _VARIANTS)
    config.generator.must_win = False
    return config


def on_mini(title: str, rows: Sequence[Row], reference: str = "", **options: Any) -> Entry:
    """Rows that change `mini_1shot`, at 1 and 5 shots."""

    def entry(variants: str) -> Ablation:
        config = _mini(variants)
        return Ablation(title, config, rows, reference, (1, 5), _seeds(variants), **options)

    return entry


def with_both_samplers(title: str, rows: Sequence[Row], reference: str, **options: Any) -> Entry:
    """Tests each trained row with the paper's sampler, and with the config's if that differs."""

    def entry(variants: str) -> Ablation:
        ablation = on_mini(title, rows, reference, **options)(variants)
        sampler = {f"sampler.{key}": value for key, value in ablation.config.sampler.items()}
        samplers = {"paper's sampler": DDIM}
        if not sampler.items() >= DDIM.items():
            samplers["default sampler"] = {}
        both = [
            dataclasses.replace(row, changes={**row.changes, **changes}, series=series)
            for series, changes in samplers.items()
            for row in rows
        ]
        return dataclasses.replace(ablation, rows=both)

    return entry


def on_omniglot(title: str, rows: Sequence[Row], reference: str) -> Entry:
    """Rows that change `imp_omniglot_semi`."""

    def entry(variants: str) -> Ablation:
        config = imp_omniglot_semi.get_config(variants)
        return Ablation(title, config, rows, reference, (), _seeds(variants))

    return entry


def values(key: str, settings: Iterable[Any] | dict[str, Any], **options: Any) -> list[Row]:
    """A row for each value of one key. A dictionary gives the values labels."""
    labelled = settings if isinstance(settings, dict) else {str(each): each for each in settings}
    return [Row(label, {key: value}, **options) for label, value in labelled.items()]


def _trained(row: Row) -> Row:
    """A row that keeps its trained weights even if they are worse, so that a loss shows."""
    return dataclasses.replace(row, changes={**row.changes, "episodic.keep_start": False})


def paper_choices(variants: str) -> Ablation:
    """The paper's stage 2, with one of its choices changed in each row."""
    rows = [
        Row("no generator", method="meta_baseline"),
        Row("paper"),
        Row("schedule that ends in noise", {"generator.schedule": "cosine"}),
        Row("one sampling step", {"sampler.steps": 1}),
        Row("16 samples", {"sampler.samples": 16}),
        *values("generator.beta", {"β = 1": 1.0, "β = 100": 100.0}),
        Row("Adam", {"episodic.optimizer": "adam", "episodic.head_learning_rate": 1e-4}),
        Row("cross-entropy from noise", {"generator.classify_from_noise": True}),
    ]
    return on_mini("The paper's choices", rows, "no generator")(f"{variants},paper_episodes")


_GENERATORS = {
    "none": "meta_baseline",
    "MLP": "mlp",
    "transformer": "transformer",
    "VAE": "vae",
    "flow": "flow",
    "diffusion": "protodiff",
}
_CONDITIONS = {"none": "none", "class embedding": "embedding", "vanilla prototype": "vanilla"}
_THRESHOLDS = {"derived": -1.0} | {f"{each}": float(each) for each in (1, 2, 4, 8, 16, 32)}

PROTODIFF_TABLE = {
    "generator": with_both_samplers(
        "Generator",
        [Row(label, method=method) for label, method in _GENERATORS.items()],
        "none",
        pictures=True,
    ),
    "residual": with_both_samplers(
        "Residual", values("generator.residual", {"on": True, "off": False}), "on", pictures=True
    ),
    "prediction": with_both_samplers(
        "Prediction", values("generator.predict_noise", {"signal": False, "noise": True}), "signal"
    ),
    "condition": with_both_samplers(
        "Condition", values("generator.condition", _CONDITIONS), "vanilla prototype"
    ),
    "samples": on_mini(
        "Monte Carlo samples",
        [Row(f"{count}", DDIM | {"sampler.samples": count}) for count in (1, 10, 20, 50, 100)],
    ),
    "stride": on_mini(
        "DDIM stride",
        [Row(f"{each}", DDIM | {"sampler.steps": 100 // each}) for each in (1, 5, 10, 20, 100)],
        "10",
    ),
    "timesteps": on_mini(
        "Timesteps, at stride 10",
        [
            Row(f"{each}", DDIM | {"generator.timesteps": each, "sampler.steps": each // 10})
            for each in (10, 50, 100, 500, 1000)
        ],
        "100",
    ),
    "layers": with_both_samplers("Layers", values("generator.layers", (3, 6, 9, 12)), "12"),
    "heads": with_both_samplers("Heads", values("generator.heads", (1, 4, 8, 16)), "16"),
    "support": with_both_samplers("Shots in training", values("episodic.shot", (1, 5, 8, 16)), "1"),
    "samples_feat": on_mini(
        "Monte Carlo samples, on FEAT",
        [Row(f"{count}", DDIM | {"sampler.samples": count}, "feat+protodiff") for count in (1, 50)],
    ),
}
# Each row changes one of our own choices. Run these with --split=val.
_RECIPE = [
    Row("default"),
    Row("no generator", method="meta_baseline"),
    Row("plain regressor", method="transformer"),
    Row("no memory", {"generator.memory": False}),
    Row("no blend", {"generator.blend": 0.0}),
    Row("blend towards one class", {"generator.blend_partners": 1, "generator.blend_floor": 0.0}),
    Row("sees coordinates", {"generator.decode": True}),
    Row("sees other classes", {"generator.context": True}),
    Row("no whitening", {"episodic.whiten": False}),
    Row("paper's schedule", {"generator.schedule": "paper"}),
    Row("unscaled residual", {"generator.signal_scale": 0.0}),
    Row("cross-entropy from x_t", {"generator.classify_from_noise": False}),
    *values("generator.beta", {"β = 0.1": 0.1, "β = 10": 10.0}),
    *values("overfit.frozen_learning_rate", {"weak inner loop": 0.03, "strong inner loop": 0.3}),
    Row("weight average", {"episodic.average": 0.99}),
    Row("DDIM, 10 steps", DDIM),
    Row("DDIM, 10 steps, 16 samples", DDIM | {"sampler.samples": 16}),
    *(
        Row(f"{name}, 10 steps", DDIM | {"sampler.name": name})
        for name in ("ancestral", "feedback")
    ),
]
_METHODS = ("classifier_baseline", "whitening", "meta_baseline", "transformer", "protodiff")
ABLATIONS = PROTODIFF_TABLE | {
    "baselines": on_mini(
        "Baselines", [Row(method, method=method) for method in _METHODS], "meta_baseline"
    ),
    "recipe": on_mini("Recipe", [_trained(row) for row in _RECIPE], "default"),
    "paper_choices": paper_choices,
    "imp_tied": on_omniglot(
        "Variances", values("learner.tied", {"tied": True, "separate": False}, method="imp"), "tied"
    ),
    "imp_threshold": on_omniglot(
        "Threshold λ",
        values("learner.threshold", _THRESHOLDS, method="imp", series="IMP")
        + values("learner.threshold", _THRESHOLDS, method="dp_means", series="DP-means"),
        "derived",
    ),
}


def _with_published(name: str, ablation: Ablation) -> Ablation:
    figures, series = published.ABLATIONS.get(name, {}), ablation.rows[0].series
    rows = [
        dataclasses.replace(row, published=figures.get(row.label)) if row.series == series else row
        for row in ablation.rows
    ]
    return dataclasses.replace(ablation, rows=rows)


def get_config(words: str = "") -> dict[str, Ablation]:
    groups = {name: [name] for name in ABLATIONS} | {"all": list(PROTODIFF_TABLE)}
    given = [word for word in words.split(",") if word]
    variants = [word for word in given if word in ("smoke", *_VARIANTS)]
    asked = [lookup(groups, word, "ablation") for word in given if word not in variants]
    if not asked:
        raise UserError(f"Name an ablation, as in ablations.py:layers,cpu: {', '.join(groups)}.")
    names = [name for group in asked for name in group]
    return {name: _with_published(name, ABLATIONS[name](",".join(variants))) for name in names}
