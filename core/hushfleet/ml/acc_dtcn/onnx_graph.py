"""The device stage as an ONNX graph, laid out for ONNX Runtime.

A traced graph runs at half the speed. Here a signal is an image one pixel high, since only 2-D
convolutions get the runtime's blocked kernels, and each convolution does its own padding. The
bytes depend on the weights alone, and not on the version of PyTorch.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from hushfleet.ml import least_squares
from hushfleet.ml.acc_dtcn import features
from hushfleet.ml.config import JobConfig

_OPSET, _IR_VERSION = 17, 8


class _Graph:
    """An ONNX graph under construction, with the weights that its layers take."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._weights = weights
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def array(self, name: str) -> np.ndarray:
        return self._weights[name].numpy()

    def layer(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a layer's weight and bias."""
        return self.array(f"{name}.weight"), self.array(f"{name}.bias")

    def op(self, kind: str, *inputs: ArrayLike, output: str = "", **attributes: Any) -> str:
        """Add a node, and return the name of its result. An input is a name, or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = output or f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def linear(self, x: str, name: str, output: str = "") -> str:
        return self.op("Gemm", x, *self.layer(name), transB=1, output=output)

    def conv(self, x: str, name: str, *, left_pad: int, stride: int = 1, dilation: int = 1) -> str:
        weight, bias = self.layer(name)
        along = {"pads": [0, left_pad, 0, 0], "strides": [1, stride], "dilations": [1, dilation]}
        return self.op("Conv", x, weight[:, :, None], bias, output="", **along)

    def _constant(self, value: ArrayLike) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name


def device_stage(job_config: JobConfig, weights: Mapping[str, torch.Tensor]) -> bytes:
    """Return the encoder and the head as ONNX: windows -> latents and scores."""
    data = job_config.data
    graph = _Graph(weights)
    if least_squares.WEIGHT in weights:
        _blend(graph, _encode(graph, job_config, ""), _summarise(graph, features.Layout.of(data)))
    else:
        _encode(graph, job_config, "latents")
    graph.linear("latents", "head", output="scores")

    shapes = {
        "windows": [len(data.channels), data.window],
        "latents": [job_config.model.latent],
        "scores": [data.outputs],
    }
    windows, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["window", *shape])
        for name, shape in shapes.items()
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "device stage", [windows], outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return model.SerializeToString()


def _encode(graph: _Graph, job_config: JobConfig, output: str) -> str:
    """Add the nodes of `Encoder`, whose layers are named by their place in it."""
    window = job_config.data.window
    blocks = job_config.model.blocks
    filters, _, patch = graph.layer("encoder.1")[0].shape
    norm = f"encoder.{blocks + 4}"
    last = f"encoder.{blocks + 5}"
    stretches = len(graph.layer(norm)[0]) // filters
    stretch = math.ceil(window / patch / stretches)
    steps = stretches * stretch

    x = graph.op("Unsqueeze", "windows", [2])
    x = graph.conv(x, "encoder.1", left_pad=steps * patch - window, stride=patch)
    for index in range(blocks):
        branch = f"encoder.{index + 2}.branch"
        dilation = 2**index
        # GroupNorm with one group is LayerNorm with the same scale and shift at every step.
        affine = (
            graph.op("Expand", each[:, None, None], [filters, 1, steps])
            for each in graph.layer(f"{branch}.0")
        )
        y = graph.op("LayerNormalization", x, *affine, axis=1)
        for name in (f"{branch}.1", f"{branch}.3"):
            reach = dilation * (graph.layer(name)[0].shape[-1] - 1)
            y = graph.op("Relu", graph.conv(y, name, left_pad=reach, dilation=dilation))
        x = graph.op("Add", x, y)
    x = graph.op("AveragePool", x, kernel_shape=[1, stretch], strides=[1, stretch])
    x = graph.op("LayerNormalization", graph.op("Flatten", x), *graph.layer(norm))
    return graph.op("Tanh", graph.linear(x, last), output=output)


def _summarise(graph: _Graph, layout: features.Layout) -> str:
    """Add the nodes of `features.Features`."""
    op = graph.op
    if layout.window == 1:
        return op("Flatten", "windows")

    def mean(x: str) -> str:
        return op("ReduceMean", x, axes=[2])

    def square(x: str) -> str:
        return op("Mul", x, x)

    def steps(x: str, start: int, end: int) -> str:
        return op("Slice", x, [start], [end], [2])

    def transposed(x: str) -> str:
        return op("Transpose", x, perm=[0, 2, 1])

    x = "windows"
    if layout.vectors.size:
        lengths = op("Sqrt", op("MatMul", layout.vectors, square(op("Sub", x, mean(x)))))
        x = op("Concat", x, lengths, axis=1)
    level = mean(x)
    centred = op("Sub", x, level)
    changes = op("Sub", steps(x, 1, layout.window), steps(x, 0, -1))
    floor = np.float32(features.VARIANCE_FLOOR)
    variances = [op("Add", mean(square(each)), floor) for each in (centred, changes)]
    deviations = [op("Sqrt", variance) for variance in variances]
    z = op("Div", centred, deviations[0])

    if layout.frame == layout.window:
        power = square(op("MatMul", centred, layout.waves))
    else:
        used = steps(centred, -layout.frames * layout.frame, layout.window)
        frames = op("Reshape", used, [0, 0, layout.frames, layout.frame])
        power = op("ReduceMean", square(op("MatMul", frames, layout.waves)), axes=[2], keepdims=0)
    bands = op("Add", op("MatMul", power, layout.bands), np.float32(features.POWER_FLOOR))
    logs = op("Log", op("Concat", *variances, bands, axis=2))
    skew = op("Tanh", op("Mul", mean(op("Mul", square(z), z)), np.float32(features.SKEW_SCALE)))
    extremes = (op(kind, x, axes=[2]) for kind in ("ReduceMin", "ReduceMax"))
    parts = [op("Concat", level, *deviations, *extremes, skew, logs, axis=2)]
    if layout.has_pairs:
        leads = op(
            "MatMul", steps(z, 1, layout.window), transposed(op("Div", changes, deviations[1]))
        )
        parts += [op("MatMul", z, transposed(z)), op("Sub", leads, transposed(leads))]
    table = op("Flatten", op("Concat", *parts, axis=2))
    chosen = op(
        "Add", op("Mul", op("Gather", table, layout.places, axis=1), layout.gains), layout.offsets
    )
    bent = op("Relu", op("MatMul", chosen, graph.array(f"features.{features.RANDOM}")))
    return _clip(graph, op("Concat", chosen, bent, axis=1), least_squares.LIMIT)


def _blend(graph: _Graph, learned: str, summary: str) -> None:
    """Add the nodes that make the latents of `Ensemble`."""
    weight, bias = graph.array(least_squares.WEIGHT), graph.array(least_squares.BIAS)
    unsolved = len(shares := graph.array(features.SHARES)) - len(bias)
    weight, bias = np.pad(weight, [(0, unsolved), (0, 0)]), np.pad(bias, (0, unsolved))
    solved = _clip(graph, graph.op("Gemm", summary, weight, bias, transB=1), 1)
    parts = graph.op("Mul", solved, shares), graph.op("Mul", learned, 1 - shares)
    graph.op("Add", *parts, output="latents")


def _clip(graph: _Graph, x: str, limit: float) -> str:
    return graph.op("Clip", x, np.float32(-limit), np.float32(limit))
