"""Builds an ONNX graph from pure JAX functions, one primitive operation at a time.

So the exported classifier is the code that `predict` runs, and no second copy of it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from protodiff_jax.errors import UserError

OPSET = 18
# Operations that differ only in name. ONNX broadcasts as JAX does.
_RENAMED = {
    **{name: name.title() for name in ("abs", "add", "and", "div", "erf", "exp", "floor", "log")},
    **{name: name.title() for name in ("max", "min", "mul", "neg", "not", "or", "pow", "round")},
    **{name: name.title() for name in ("sign", "sqrt", "sub", "tanh")},
    **{"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"},
    **{"logistic": "Sigmoid", "copy": "Identity", "name": "Identity", "stop_gradient": "Identity"},
}
_REDUCTIONS = {
    **{"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"},
    **{"reduce_or": "ReduceMax", "reduce_and": "ReduceMin"},
}
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")


class Graph:
    """Nodes and constants. A value is known by its name."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._numbers = itertools.count()

    def add(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Adds a node, and names its output or outputs. An input that is no name is a constant."""
        names = [f"{operator}_{next(self._numbers)}" for _ in range(outputs)]
        given = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(onnx.helper.make_node(operator, given, names, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value: Any) -> str:
        """Stores an array. Shapes and axes, which are given as lists, are int64."""
        array = np.asarray(value, np.int64 if isinstance(value, list | tuple) else None)
        name = f"constant_{next(self._numbers)}"
        self.constants.append(onnx.numpy_helper.from_array(array, name))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        """The value in a type of NumPy's."""
        return self.add("Cast", value, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def call(self, function: Callable[..., Any], *inputs: tuple[str, Any]) -> list[str]:
        """Adds a function of values, each given with an example of it, and names its results.

        A function whose examples are scalars works on each element of arrays of any shape.
        """
        with jax.disable_jit():  # So that loops are written out.
            traced = jax.make_jaxpr(function)(*(example for _, example in inputs))
        return self._inline(traced, [name for name, _ in inputs])

    def _inline(self, closed: Any, inputs: Sequence[str]) -> list[str]:
        jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))

        def read(variable: Any) -> str:
            dtype = variable.aval.dtype
            if isinstance(variable, Literal):
                return self.constant(np.asarray(variable.val, dtype))
            if variable not in values:
                array = np.asarray(constants[variable], dtype)
                values[variable] = self.constant(array)
            return values[variable]

        for step in jaxpr.eqns:
            found = self._translate(step, [*map(read, step.invars)])
            values |= zip(step.outvars, [found] if isinstance(found, str) else found, strict=True)
        return [*map(read, jaxpr.outvars)]

    def _translate(self, step: Any, inputs: list[str]) -> str | list[str]:
        name, settings = step.primitive.name, step.params
        first, result = inputs[0] if inputs else "", step.outvars[0].aval
        if name in _RENAMED:
            return self.add(_RENAMED[name], *inputs)
        if name in _REDUCTIONS:
            return self._reduce(_REDUCTIONS[name], first, settings["axes"], result.dtype)
        if name in _CALLS:
            return self._inline(settings.get("jaxpr") or settings["call_jaxpr"], inputs)
        match name:
            case "ne":
                return self.add("Not", self.add("Equal", *inputs))
            case "rem":
                return self.add("Mod", *inputs, fmod=1)
            case "square":
                return self.add("Mul", first, first)
            case "rsqrt":
                return self.add("Reciprocal", self.add("Sqrt", first))
            case "log1p":
                return self.add("Log", self.add("Add", first, np.float32(1)))
            case "integer_pow":
                return self.add("Pow", first, np.float32(settings["y"]))
            case "is_finite":
                return self.add("Less", self.add("Abs", first), np.float32(np.inf))
            case "select_n" if len(inputs) == 3:
                # ONNX Runtime cannot choose between booleans.
                dtype = np.int32 if result.dtype == bool else result.dtype
                no, yes = (self.cast(each, dtype) for each in inputs[1:])
                return self.cast(self.add("Where", first, yes, no), result.dtype)
            case "convert_element_type":
                return self.cast(first, result.dtype)
            case "iota":
                return self.constant(step.primitive.bind(**settings))
            case "reshape" | "squeeze" if not settings.get("dimensions") or name == "squeeze":
                return self.add("Reshape", first, result.shape, allowzero=1)
            case "broadcast_in_dim":
                shape = step.invars[0].aval.shape
                sizes = dict(zip(settings["broadcast_dimensions"], shape, strict=True))
                lined_up = [sizes.get(axis, 1) for axis in range(result.ndim)]
                return self.add("Expand", self.add("Reshape", first, lined_up), result.shape)
            case "transpose":
                return self.add("Transpose", first, perm=settings["permutation"])
            case "concatenate":
                return self.add("Concat", *inputs, axis=settings["dimension"])
            case "stack":
                lifted = [self.add("Unsqueeze", each, [settings["axis"]]) for each in inputs]
                return self.add("Concat", *lifted, axis=settings["axis"])
            case "slice":
                axes, strides = [*range(result.ndim)], settings["strides"] or [1] * result.ndim
                bounds = settings["start_indices"], settings["limit_indices"]
                return self.add("Slice", first, *bounds, axes, strides)
            case "pad" if not any(inner for *_, inner in settings["padding_config"]):
                before, after, _ = zip(*settings["padding_config"], strict=True)
                return self.add("Pad", first, before + after, inputs[1])
            case "argmax":
                numbers = self.cast(first, np.float32)
                places = self.add("ArgMax", numbers, axis=settings["axes"][0], keepdims=0)
                return self.cast(places, result.dtype)
            case "cumsum":
                axis = np.int64(settings["axis"])
                return self.add("CumSum", first, axis, reverse=int(settings["reverse"]))
            case "top_k":
                values, places = self.add("TopK", first, [settings["k"]], outputs=2)
                return [values, self.cast(places, np.int32)]
            case "gather":
                return self._gather(step, *inputs)
            case "dot_general":
                return self._product(step, *inputs)
            case "conv_general_dilated":
                return self._convolve(settings, *inputs)
            case "reduce_window_max":
                return self._max_pool(settings, first)
        raise UserError(
            f"This classifier cannot be written as ONNX: its method uses the operation {name}. "
            "Fit it with the default method, or export it as a folder."
        )

    def _reduce(self, operator: str, value: str, axes: Sequence[int], dtype: Any) -> str:
        numbers = self.cast(value, np.int32) if dtype == np.bool_ else value
        reduced = self.add(operator, numbers, axes, keepdims=0, noop_with_empty_axes=1)
        return self.cast(reduced, dtype)

    def _gather(self, step: Any, source: str, indices: str) -> str:
        """Takes from the flat array, at the places for indices of zero, plus the indices' shift."""
        shape, index = step.invars[0].aval.shape, step.invars[1].aval
        numbers, result = step.params["dimension_numbers"], step.outvars[0].aval
        places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        zeros, sizes = np.zeros(index.shape, np.int32), step.params["slice_sizes"]
        starts = jax.lax.gather(places, zeros, numbers, sizes)
        strides = np.array([math.prod(shape[axis + 1 :]) for axis in numbers.start_index_map])
        steps = self.add("Mul", self.cast(indices, np.int32), strides.astype(np.int32))
        lined_up = [1 if axis in numbers.offset_dims else n for axis, n in enumerate(result.shape)]
        shifts = self.add("Reshape", self.add("ReduceSum", steps, [-1]), lined_up)
        return self.add(
            "Gather", self.add("Reshape", source, [-1]), self.add("Add", starts, shifts)
        )

    def _product(self, step: Any, left: str, right: str) -> str:
        """Arranges both sides as stacks of matrices."""
        summed, stacked = step.params["dimension_numbers"]
        sides = []
        for side, value in enumerate((left, right)):
            shape = step.invars[side].aval.shape
            kept = [
                axis for axis in range(len(shape)) if axis not in (*summed[side], *stacked[side])
            ]
            groups = [kept, summed[side]] if side == 0 else [summed[side], kept]
            groups = [stacked[side], *groups] if stacked[side] else groups
            turned = self.add("Transpose", value, perm=[*itertools.chain(*groups)])
            sizes = [math.prod(shape[axis] for axis in group) for group in groups]
            sides.append(self.cast(self.add("Reshape", turned, sizes), np.float32))
        return self.add("Reshape", self.add("MatMul", *sides), step.outvars[0].aval.shape)

    def _convolve(self, settings: dict[str, Any], images: str, kernel: str) -> str:
        """ONNX has the channels before the rows and columns."""
        of_images, of_kernel, of_result = settings["dimension_numbers"]
        before, after = zip(*settings["padding"], strict=True)
        maps = self.add(
            "Conv",
            self.add("Transpose", images, perm=of_images),
            self.add("Transpose", kernel, perm=of_kernel),
            strides=settings["window_strides"],
            pads=before + after,
            dilations=settings["rhs_dilation"],
            group=settings["feature_group_count"],
        )
        return self.add("Transpose", maps, perm=np.argsort(of_result).tolist())

    def _max_pool(self, settings: dict[str, Any], images: str) -> str:
        before, after = zip(*settings["padding"][1:3], strict=True)
        pooled = self.add(
            "MaxPool",
            self.add("Transpose", images, perm=(0, 3, 1, 2)),
            kernel_shape=settings["window_dimensions"][1:3],
            strides=settings["window_strides"][1:3],
            pads=before + after,
        )
        return self.add("Transpose", pooled, perm=(0, 2, 3, 1))
