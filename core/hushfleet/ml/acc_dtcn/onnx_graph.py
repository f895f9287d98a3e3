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

from hushfleet.ml.acc_dtcn.network import Network

_OPSET, _IR_VERSION = 17, 8


class _Graph:
    """An ONNX graph under construction, with the weights that its layers take."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._weights = weights
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def layer(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a layer's weight and bias."""
        return self._weights[f"{name}.weight"].numpy(), self._weights[f"{name}.bias"].numpy()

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


def device_stage(network: Network) -> bytes:
    """Return the encoder and the head as ONNX: windows -> latents and scores."""
    data = network.job_config.data
    graph = _Graph(network.state_dict())
    latents = _encode(graph, network)
    graph.linear(latents, "head", output="scores")

    shapes = {
        "windows": [len(data.channels), data.window],
        "latents": [network.job_config.model.latent],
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


def _encode(graph: _Graph, network: Network) -> str:
    """Add the nodes of `Encoder`, whose layers are named by their place in it."""
    window = network.job_config.data.window
    blocks = network.job_config.model.blocks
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
    return graph.op("Tanh", graph.linear(x, last), output="latents")
