"""The stored form of a module: a list of calls to PyTorch's operators."""

from typing import Annotated, Literal

from msgspec import Meta

from hushfleet.support.formats import Document, Versioned

MAX_NODES = 4000
MAX_BYTES = 2**21
INPUT = "windows"

# What plain data cannot say: {"value": an earlier result or a weight}, or {"dtype": its name}.
Reference = dict[Literal["value", "dtype"], str]
_Item = bool | int | float | str | Reference | None
Argument = _Item | Annotated[list[_Item], Meta(max_length=256)]


class Node(Versioned, frozen=True):
    """One call. Later nodes refer to its result by its name."""

    name: str
    operator: str  # such as "conv1d.default"
    args: list[Argument]
    kwargs: dict[str, Argument]

    @property
    def family(self) -> str:
        """The operator without its overload, and without the mark of working in place."""
        return self.operator.partition(".")[0].strip("_")


class Program(Versioned, frozen=True):
    """One pass through the module, with the names of the two results that are wanted."""

    nodes: tuple[Node, ...]
    scores: str
    hidden: str  # the activations that the latent is made from


class Graph(Document, frozen=True):
    """A module in each of its modes, since dropout and BatchNorm differ between them."""

    KIND = "graph"

    training: Program
    inference: Program


def values_in(argument: Argument | list[Argument]) -> list[str]:
    """Return the names of the results and weights that an argument refers to."""
    if isinstance(argument, list):
        return [name for item in argument for name in values_in(item)]
    return [argument["value"]] if isinstance(argument, dict) and "value" in argument else []
