"""Which torch operations compile, and what to use in place of those that do not.

To support a new layer that is linear or an elementwise activation, add its name to `_NAMES`. Its
matrix or its polynomial is then read off by running torch's own code. Any other layer also needs a
case in `trace._Tracer`, which builds it from sums and products.
"""

import enum

from torch import fx, nn


class OperationKind(enum.Enum):
    LINEAR = enum.auto()  # in one tensor, or in a list of them
    IDENTITY = enum.auto()
    ACTIVATION = enum.auto()
    ARITHMETIC = enum.auto()
    SHAPE = enum.auto()


# Modules, functions and methods go by one name: lower case, with no underscores.
_NAMES = {
    OperationKind.LINEAR: """
        linear matmul mm bmm addmm einsum mean sum cumsum diff
        conv1d conv2d conv3d convtranspose1d convtranspose2d convtranspose3d
        batchnorm batchnorm1d batchnorm2d batchnorm3d
        avgpool1d avgpool2d avgpool3d adaptiveavgpool1d adaptiveavgpool2d adaptiveavgpool3d
        upsample interpolate pixelshuffle pixelunshuffle unfold fold
        pad constantpad1d zeropad1d reflectionpad1d replicationpad1d circularpad1d
        constantpad2d zeropad2d reflectionpad2d replicationpad2d circularpad2d
        flatten unflatten view viewas reshape reshapeas squeeze unsqueeze
        transpose swapaxes permute movedim flip roll expand expandas repeat tile repeatinterleave
        getitem narrow select indexselect piece cat concat stack""",
    OperationKind.IDENTITY: """
        identity dropout dropout1d dropout2d dropout3d contiguous clone detach
        float double to type typeas cpu""",
    OperationKind.ACTIVATION: "relu leakyrelu gelu silu tanh sigmoid softplus elu mish",
    OperationKind.ARITHMETIC: "add sub mul truediv div neg pow square",
    OperationKind.SHAPE: "size dim getattr",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}

CUTS = ("chunk", "split", "unbind")  # which compile one piece at a time

_REPLACEMENTS = {
    **dict.fromkeys(CUTS, "slices, or take its pieces one by one: a, b = x.chunk(2, 1)"),
    "maxpool": "average pooling",
    "adaptivemaxpool": "adaptive average pooling",
    "max": "a mean",
    "amax": "a mean",
    "layernorm": "BatchNorm1d, which folds into the weights",
    "groupnorm": "BatchNorm1d, which folds into the weights",
    "instancenorm": "BatchNorm1d, which folds into the weights",
    **dict.fromkeys(
        ("softmax", "logsoftmax", "argmax"),
        "nothing: it can only be the module's last step, along an axis of each sample",
    ),
    "lstm": "dilated Conv1d layers",
    "gru": "dilated Conv1d layers",
    "rnn": "dilated Conv1d layers",
    "multiheadattention": "dilated Conv1d layers",
    "embedding": "a Linear layer on one-hot inputs",
}


def name_of(node: fx.Node, root: nn.Module) -> str:
    """Return the name of the module's class, the function or the method that a node calls."""
    if node.op == "call_module":
        module = root.get_submodule(str(node.target))
        return nn.utils.parametrize.type_before_parametrizations(module).__name__
    return str(getattr(node.target, "__name__", node.target))


def plain(name: str) -> str:
    """Return a name in the form that the tables above use."""
    return name.lower().replace("_", "")


def kind_of(name: str) -> OperationKind | None:
    """Return how an operation compiles, or None if it does not."""
    return _KINDS.get(plain(name))


def replacement_for(name: str) -> str:
    advice = (text for start, text in _REPLACEMENTS.items() if plain(name).startswith(start))
    return next(advice, "a polynomial such as x * x, or run it on the device")
