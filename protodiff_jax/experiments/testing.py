"""Tests methods on one split, on the features of a trained model or of a frozen encoder."""

import dataclasses
import functools
from collections.abc import Sequence

from protodiff_jax.errors import UserError
from protodiff_jax.evaluation.results import Comparison, Features, Protocol, compare
from protodiff_jax.evaluation.views import mean_over_views
from protodiff_jax.methods.base import Method
from protodiff_jax.models.features import load_examples
from protodiff_jax.models.plan import Plan
from protodiff_jax.models.trained import TrainedModel


def compare_trained(
    model: TrainedModel, methods: Sequence[Method], protocol: Protocol, seen: bool
) -> Comparison:
    """Encodes the split once for each encoder. Others' methods get the model's default one."""
    encoded: dict[str, Features] = {}

    def features(method: Method) -> Features:
        owner = model.owner(method)
        name = model.encoder_name(owner)
        if name not in encoded:
            encode = functools.partial(model.features, owner)
            encoded[name] = Features(mean_over_views(encode, protocol.split, protocol.views), name)
        return encoded[name]

    # An untrained method runs on the default method's features, so that one can be its baseline.
    known = {None, *model.methods, *(method.name for method in methods)}
    methods = [
        each if each.baseline in known else dataclasses.replace(each, baseline=model.default)
        for each in methods
    ]
    comparison = compare(methods, features, protocol, seen)
    for row in comparison.rows:
        row |= model.outcomes.get(row["method"], {})
    return comparison


def compare_frozen(
    plan: Plan, methods: Sequence[Method], protocol: Protocol, seen: bool
) -> Comparison:
    """Tests on the features of the plan's pretrained encoder, or on vectors as they are."""
    name = plan.encoder_name
    if plan.encoder.learns:
        raise UserError(f"The encoder {name} has no weights yet. Train it, and give its --workdir.")

    @functools.cache
    def features() -> Features:
        encode = functools.partial(load_examples, plan)
        return Features(mean_over_views(encode, protocol.split, protocol.views), name)

    return compare(methods, lambda _: features(), protocol, seen)
