"""The operators that a graph may call, and the rules for calling them.

Each is a function of its arguments alone, apart from dropout's randomness, and exists in torch
2.9.1. None fails on some readings and not on others, or gives a shape that depends on them: the
cloud sees whether a device answers.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hushfleet.ml import weights
from hushfleet.ml.graph.document import INPUT, Node, Program, values_in

DTYPES = {"float32": torch.float32, "int64": torch.int64, "bool": torch.bool}

_FAMILIES = {
    "layers": "linear conv1d conv2d conv_transpose1d conv_transpose2d gru lstm rnn_tanh rnn_relu "
    "gru_cell lstm_cell scaled_dot_product_attention dropout feature_dropout",
    "normalising": "batch_norm group_norm instance_norm layer_norm rms_norm",
    "pooling": "avg_pool1d avg_pool2d max_pool1d max_pool2d adaptive_avg_pool1d "
    "adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d upsample_nearest1d "
    "upsample_linear1d",
    "activations": "relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu sigmoid tanh "
    "hardtanh hardsigmoid hardswish softplus log_sigmoid softmax log_softmax",
    "arithmetic": "add sub rsub mul div neg abs sign pow square sqrt rsqrt reciprocal exp log "
    "log1p log2 log10 sin cos erf clamp clamp_min clamp_max clip maximum minimum matmul mm bmm "
    "addmm baddbmm einsum cumsum diff",
    "reductions": "sum mean std var max min amax amin logsumexp linalg_vector_norm sort topk",
    "masks": "eq ne lt le gt ge and or logical_and logical_or logical_not bitwise_not where "
    "masked_fill triu tril",
    "shapes": "sym_size view view_as reshape reshape_as flatten unflatten squeeze unsqueeze "
    "permute transpose swapaxes movedim t mT numpy_T expand expand_as repeat cat concat stack "
    "split split_with_sizes chunk unbind select slice narrow flip roll pad unfold",
    "copies": "alias clone contiguous copy detach lift_fresh_copy to type_as",
    "constants": "zeros ones full arange linspace eye zeros_like ones_like full_like new_zeros "
    "new_ones new_full scalar_tensor fill",
}
# These fail on an index that is out of range, so it may not follow from readings or from training.
# The value is the index's place among the arguments.
_INDEXING = {"index": 1, "index_select": 2, "embedding": 1}
_ALLOWED = {name for names in _FAMILIES.values() for name in names.split()} | _INDEXING.keys()
# These divide whole numbers, return the places where a mask is true, or leave the processor.
_REFUSED_OVERLOADS = ("_mode", "where.default", "to.device")
_LARGEST_SIZE = 2**31

_BATCH_NORM_IS_TRAINING = 5  # the argument's place, also in instance_norm
_REPLACEMENTS = {
    "fft": "nn.Conv1d, or a product with a fixed matrix of sines and cosines",
    "stft": "nn.Conv1d with fixed weights",
    "rand": "nn.Dropout, or `augment = true` for noise",
    "bernoulli": "nn.Dropout",
    "alpha_dropout": "nn.Dropout",
    "rrelu": "nn.LeakyReLU",
    "median": "sort, and then a slice",
    "quantile": "sort, and then a slice",
    "gather": "a product with a mask",
    "argmax": "softmax, or amax",
    "conv3d": "nn.Conv2d",
    "weight_norm": "a plain layer",
}
_USUAL_REPLACEMENT = "convolutions, linear layers, pooling or arithmetic"


def _on_sizes(function: Callable[[int, int], int]) -> Callable[[int, int], int]:
    def checked(a: int, b: int) -> int:
        if not all(isinstance(n, int) and abs(n) <= _LARGEST_SIZE for n in (a, b)):
            raise ValueError("a size is not a whole number in range")
        return function(a, b)

    return checked


# Python's own: taking one of an operator's results, and arithmetic on the size of the batch.
BUILT_IN: dict[str, Callable[..., Any]] = {
    "getitem": lambda results, place: tuple(results)[place],
    **{name: _on_sizes(getattr(operator, name)) for name in ("add", "sub", "mul", "floordiv")},
}


def function_of(node: Node) -> Callable[..., Any] | None:
    """Return what a node calls, or None if that is not allowed or this torch lacks it."""
    if node.operator in BUILT_IN:
        return BUILT_IN[node.operator]
    if node.family not in _ALLOWED or node.operator.endswith(_REFUSED_OVERLOADS):
        return None
    name, _, overload = node.operator.partition(".")
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket) or overload not in packet.overloads():
        return None
    function: Callable[..., Any] = getattr(packet, overload)
    # An overload with `out` writes into another tensor.
    return (
        None
        if any(each.is_out for each in getattr(packet, overload)._schema.arguments)
        else function
    )


def takes_device(function: Callable[..., Any]) -> bool:
    """Whether an operator makes a new tensor, and can be told on which device."""
    arguments = function._schema.arguments if isinstance(function, torch._ops.OpOverload) else ()
    return any(each.name == "device" and each.kwarg_only for each in arguments)


def problems(program: Program, *, private: bool) -> Iterator[tuple[Node, str]]:
    """Yield each node that breaks a rule, with the reason and what to use in its place."""
    varying = {INPUT}
    names = {INPUT}
    for node in program.nodes:
        used = values_in([*node.args, *node.kwargs.values()])
        varying.update(name for name in used if weights.role_of(name) in weights.CHANGING)
        if node.name in names or weights.role_of(node.name):
            yield node, "its result has a name that is taken"
        elif problem := _problem(node, varying, private=private):
            yield node, problem
        names.add(node.name)
        if varying.intersection(used) and node.family != "sym_size":
            varying.add(node.name)


def _problem(node: Node, varying: set[str], *, private: bool) -> str | None:
    if not function_of(node):
        advice = next((to for of, to in _REPLACEMENTS.items() if of in node.family), None)
        return f"{node.family} cannot travel. Use {advice or _USUAL_REPLACEMENT}"
    if node.family in _INDEXING:
        indices = [*node.args[_INDEXING[node.family] :], *node.kwargs.values()]
        if varying.intersection(values_in(indices)):
            return "its index depends on the readings. Use a product with a mask, or torch.where"
    in_place = node.operator.partition(".")[0] == f"{node.family}_"
    if in_place and any(map(weights.role_of, values_in(node.args[:1]))):
        return "it changes a weight or a buffer as it runs. Use nn.BatchNorm1d for running means"
    if private and _keeps_statistics(node):
        return "its statistics of a batch escape differential privacy. Use nn.GroupNorm"
    return None


def _keeps_statistics(node: Node) -> bool:
    """Whether a node normalises by its batch, or adds the batch to running statistics."""
    if node.family not in ("batch_norm", "instance_norm"):
        return False
    if node.args[_BATCH_NORM_IS_TRAINING : _BATCH_NORM_IS_TRAINING + 1] == [False]:
        return False
    return node.family == "batch_norm" or node.args[3:5] != [None, None]
