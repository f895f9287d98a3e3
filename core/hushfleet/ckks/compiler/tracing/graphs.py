"""From a torch module to a torch.fx graph whose every operation can run on ciphertext."""

import contextlib
import copy
import operator
import typing
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from hushfleet.ckks.compiler.tracing import operations, reference
from hushfleet.ckks.compiler.tracing.operations import OperationKind
from hushfleet.ckks.compiler.tracing.probing import zeros
from hushfleet.ckks.finish import Finish, FinishName
from hushfleet.support.errors import CompileError

_MOST_BRANCHES = 64


def graph_of(module: nn.Module, shape: tuple[int, ...]) -> fx.GraphModule:
    """Trace a copy of the module, in evaluation mode and double precision.

    The tracer knows no shapes. So where the module branches, the graph so far is run on zeros to
    see which way it goes, and tracing starts again.
    """
    # Wrapped, so that a lone layer is a call and is not opened up.
    wrapped = nn.Sequential(reference.in_double(module))
    outcomes: list[bool] = []
    try:
        while len(outcomes) <= _MOST_BRANCHES:
            tracer = _Tracer(outcomes)
            try:
                return _with_whole_pieces(fx.GraphModule(wrapped, tracer.trace(wrapped)))
            except _Branch as branch:
                outcomes.append(_outcome(wrapped, tracer.graph, branch.condition, shape))
        raise ValueError("it branches too often")
    except Exception as error:
        if "'len' is not supported" in str(error):
            fault, hint = "it takes the len of a tensor", "Write x.size(0) for len(x)."
        else:
            fault = str(error)
            hint = "It must take one tensor, and its control flow must not depend on values."
        raise CompileError(f"torch.fx cannot trace the module: {fault}", hint) from None


def without_finish(
    graph: fx.GraphModule, shape: tuple[int, ...]
) -> tuple[fx.GraphModule, Finish | None]:
    """Take off a last step that can wait until after decrypting, if the graph has one."""
    body = copy.deepcopy(graph)
    [output] = body.graph.find_nodes(op="output")
    [last] = output.args
    if not isinstance(last, fx.Node) or len(last.all_input_nodes) != 1:
        return graph, None
    name = operations.plain(operations.name_of(last, body))
    if name not in typing.get_args(FinishName):
        return graph, None
    [scores] = last.all_input_nodes
    interpreter = fx.Interpreter(body, garbage_collect_values=False)
    with contextlib.suppress(Exception), torch.no_grad(), reference.InDouble():
        interpreter.run(zeros(shape))
        # Its arguments can be spelled in many ways, so each reading is tried against it.
        probe = np.random.default_rng(0).normal(size=interpreter.env[scores].shape)
        interpreter.env[scores] = torch.tensor(probe)
        expected = interpreter.run_node(last).numpy()
        for axis in range(1, probe.ndim) if name != "sigmoid" else [0]:
            keeps_axis = name == "argmax" and expected.ndim == probe.ndim
            finish = Finish(typing.cast(FinishName, name), axis, keeps_axis)
            found = finish(probe)
            if found.shape == expected.shape and np.allclose(found, expected, rtol=0, atol=1e-12):
                output.args = (scores,)
                body.graph.erase_node(last)
                return fx.GraphModule(body, body.graph), finish
    return graph, None


def check_operations(graph: fx.GraphModule) -> None:
    """Raise with each layer that cannot compile, and what to use in its place."""
    encrypted: set[fx.Node] = set()
    problems = []
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            encrypted.add(node)
        elif node.op != "output" and encrypted.intersection(node.all_input_nodes):
            name = operations.name_of(node, graph)
            if (kind := operations.kind_of(name)) is None:
                advice = operations.replacement_for(name)
                problems.append(f"\n  {label_of(node)} ({name}): replace with {advice}")
            if kind is not OperationKind.SHAPE:
                encrypted.add(node)
    if problems:
        raise CompileError("these layers cannot run on ciphertext:" + "".join(problems))


def label_of(node: fx.Node) -> str:
    """Return the layer's path in the user's module, without the wrapper's."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    inner = paths[-1].partition(".")[2] if paths else ""
    return inner if node.op == "call_module" and inner else f"{inner}.{node.name}".lstrip(".")


class _Branch(BaseException):
    """The tracer has met a condition whose outcome it has not been told."""

    def __init__(self, condition: fx.Node) -> None:
        self.condition = condition


class _Tracer(fx.Tracer):
    def __init__(self, outcomes: list[bool]) -> None:
        super().__init__()
        self._outcomes = iter(outcomes)

    def to_bool(self, obj: fx.Proxy) -> bool:
        if (outcome := next(self._outcomes, None)) is None:
            raise _Branch(obj.node)
        return outcome


@torch.no_grad()
def _outcome(root: nn.Module, graph: fx.Graph, condition: fx.Node, shape: tuple[int, ...]) -> bool:
    """Run an unfinished graph up to a condition, which must depend on shapes alone."""
    graph.output(condition)
    with reference.InDouble():
        outcome = fx.Interpreter(root, graph=graph).run(zeros(shape))
    if isinstance(outcome, Tensor):
        raise ValueError("it branches on the values of a tensor")
    return bool(outcome)


def piece(cut: str, index: int, *args: Any, **kwargs: Any) -> Any:
    """Return one of the pieces that a tensor is cut into."""
    return getattr(torch, cut)(*args, **kwargs)[index]


def _with_whole_pieces(graph: fx.GraphModule) -> fx.GraphModule:
    """Make each piece of a `chunk`, `split` or `unbind` one operation, which gives one tensor."""
    for node in list(graph.graph.nodes):
        name = operations.name_of(node, graph)
        if name not in operations.CUTS or node.op not in ("call_function", "call_method"):
            continue
        for user in [user for user in node.users if user.target is operator.getitem]:
            if isinstance(index := user.args[1], int):
                user.target = piece
                user.args = (name, index, *node.args)
                user.kwargs = node.kwargs
        if not node.users:
            graph.graph.erase_node(node)
    graph.recompile()
    return graph
