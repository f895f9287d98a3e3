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
        linear conv1d conv2d convtranspose1d batchnorm batchnorm1d batchnorm2d
        avgpool1d avgpool2d adaptiveavgpool1d adaptiveavgpool2d mean sum matmul
        pad constantpad1d zeropad1d reflectionpad1d replicationpad1d
        flatten unflatten view reshape squeeze unsqueeze transpose permute flip
        getitem narrow select cat concat stack""",
    OperationKind.IDENTITY: "identity dropout dropout1d dropout2d contiguous clone",
    OperationKind.ACTIVATION: "relu leakyrelu gelu silu tanh sigmoid softplus elu mish",
    OperationKind.ARITHMETIC: "add sub mul truediv div neg pow square",
    OperationKind.SHAPE: "size dim getattr",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}

_REPLACEMENTS = {
    "maxpool": "average pooling",
    "adaptivemaxpool": "adaptive average pooling",
    "max": "a mean",
    "amax": "a mean",
    "layernorm": "BatchNorm1d, which folds into the weights",
    "groupnorm": "BatchNorm1d, which folds into the weights",
    "instancenorm": "BatchNorm1d, which folds into the weights",
    "softmax": "nothing: apply it after decrypting",
    "logsoftmax": "nothing: apply it after decrypting",
    "argmax": "nothing: apply it after decrypting",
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
