"""From a user's `nn.Module` to a graph and its weights. This runs only on the owner's machine."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from hushfleet.data.schema import Scaling
from hushfleet.ml import weights
from hushfleet.ml.config import JobConfig
from hushfleet.ml.graph import operators
from hushfleet.ml.graph.document import INPUT, Argument, Graph, Node, Program
from hushfleet.ml.graph.interpreter import GraphModule
from hushfleet.ml.onnx_export import probe_windows, quietly
from hushfleet.ml.weights import Role
from hushfleet.support.errors import Error, InputError
from hushfleet.support.hashing import digest

_DTYPE_NAMES = {dtype: name for name, dtype in operators.DTYPES.items()}
_IGNORED_KEYWORDS = ("device", "layout", "pin_memory", "memory_format")
_MOVES = ("to.device", "to.dtype_layout")
_RUNNING = ("running_mean", "running_var")
_TOLERANCE = 1e-4


def capture(
    module: nn.Module,
    job_config: JobConfig,
    *,
    latent_from: str | None = None,
    undo: Scaling | None = None,
) -> dict[str, Tensor]:
    """Return what a `GraphModule` is built from, or raise with all that cannot travel.

    The module is changed, so pass a copy. With `undo`, it takes and gives values in their own
    units, and not scaled ones.
    """
    tapped = _Tapped(module.float().cpu(), job_config, latent_from, undo)
    windows = probe_windows(job_config.data)
    try:
        with torch.no_grad():
            expected, _ = tapped.eval()(windows.clone())
    except Error:
        raise
    except Exception as error:  # it is the user's code
        raise InputError(
            f"the module fails on windows of shape {list(windows.shape)}: {error}",
            "It must take one tensor, [batch, channel, step].",
        ) from None

    recorder = _Recorder(tapped, windows, job_config)
    graph = Graph(
        training=recorder.record(training=True), inference=recorder.record(training=False)
    )
    if recorder.problems:
        listed = "".join(f"\n  {problem}." for problem in recorder.problems)
        raise InputError(f"these parts of the module cannot go to the devices:{listed}")
    stored = torch.frombuffer(bytearray(graph.to_bytes()), dtype=torch.uint8)
    tensors = recorder.tensors | {weights.GRAPH: stored}
    _check_same(GraphModule(job_config, tensors), windows, expected, recorder.finish)
    return tensors


class _Tapped(nn.Module):
    """The user's module, which also gives the activations that the latent is made from."""

    def __init__(
        self, module: nn.Module, job_config: JobConfig, layer: str | None, undo: Scaling | None
    ) -> None:
        super().__init__()
        self.module = module
        self._undo = undo
        self._gives_value = job_config.data.regression
        self._seen: list[Any] = []
        layers = dict(module.named_modules())
        if not layer:
            for linear in (each for each in layers.values() if isinstance(each, nn.Linear)):
                linear.register_forward_pre_hook(lambda _, inputs: self._seen.append(inputs))
        elif layer in layers:
            layers[layer].register_forward_hook(lambda _, __, result: self._seen.append(result))
        else:
            known = ", ".join([*filter(None, layers)][:30])
            raise InputError(f"the module has no layer {layer!r}", f"It has {known}.")

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        count = windows.shape[0]
        if undo := self._undo:
            windows = windows * torch.tensor([undo.deviation]).T + torch.tensor([undo.mean]).T
        scores = self.module(windows)
        hidden = self._seen[-1] if self._seen else None
        self._seen.clear()
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        if not isinstance(scores, Tensor) or scores.shape[:1] != (count,):
            raise InputError("the module must return one tensor, [batch, output]")
        if not isinstance(hidden, Tensor) or hidden.shape[:1] != (count,):
            raise InputError(
                "the module has no place to take the latent from",
                "End it in an nn.Linear, or set `latent_from` to a layer that gives [batch, ...].",
            )
        if undo and self._gives_value:
            scores = (scores - undo.label_mean) / undo.label_deviation
        return scores, hidden


class _Recorder:
    """Records a module's passes, and gathers the tensors and the problems of all of them."""

    def __init__(self, tapped: _Tapped, windows: Tensor, job_config: JobConfig) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.problems: dict[str, None] = {}  # each once, in order
        self.finish = ""  # a last softmax that was taken off
        self._tapped = tapped
        self._windows = windows
        self._job_config = job_config
        self._names: dict[int, str] = {}  # by the tensor's id, since layers may share one
        module = tapped.module
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            role = Role.RUNNING if name.endswith(_RUNNING) else Role.FIXED
            self._keep(
                weights.stored_name(Role.TRAINED if tensor.requires_grad else role, name), tensor
            )

    def record(self, *, training: bool) -> Program:
        exported = self._exported(training=training)
        given = exported.state_dict | exported.constants
        renamed = {
            spec.arg.name: self._name_of(given[spec.target]) if spec.target else INPUT
            for spec in exported.graph_signature.input_specs
        }
        scores, hidden = exported.graph.output_node().args[0]
        # The loss and the answers apply a softmax of their own.
        if self._job_config.data.classes and "softmax" in str(scores.target):
            self.finish = str(scores.target)
            scores = scores.args[0]
        calls = {node.name: node for node in _calls(exported.graph, renamed)}
        program = Program(
            nodes=tuple(self._node(node, renamed) for node in calls.values()),
            scores=renamed.get(scores.name, scores.name),
            hidden=renamed.get(hidden.name, hidden.name),
        )
        for node, problem in operators.problems(program, private=self._job_config.is_private):
            self.problems[f"{_place(calls[node.name])}: {problem}"] = None
        return program

    def _exported(self, *, training: bool) -> Any:
        try:
            with quietly():
                return torch.export.export(
                    self._tapped.train(training),
                    (self._windows,),
                    dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                )
        except Exception as error:  # the tracer's errors have no common base
            raise InputError(
                f"the module cannot be traced: {str(error).strip().splitlines()[0][:300]}",
                "It must take a batch of any size, and may not branch on values or call NumPy. "
                "Use torch.where for `if`, x.shape[0] for len(x), and give BatchNorm a momentum.",
            ) from None

    def _keep(self, name: str, tensor: Tensor) -> None:
        self._names[id(tensor)] = name
        self.tensors[name] = tensor.detach().contiguous()

    def _name_of(self, tensor: Tensor) -> str:
        """Return a weight's name. A constant in the module's code is named after its values."""
        if id(tensor) in self._names:
            return self._names[id(tensor)]
        values = digest(str(tensor.shape).encode(), tensor.detach().numpy().tobytes())
        name = weights.stored_name(Role.CONSTANT, values.hex()[:16])
        self.tensors[name] = tensor.detach().contiguous()
        return name

    def _node(self, node: fx.Node, renamed: dict[str, str]) -> Node:
        def stored(argument: object) -> Any:
            match argument:
                case fx.Node():
                    return {"value": renamed.get(argument.name, argument.name)}
                case list() | tuple():
                    return [*map(stored, argument)]
                case torch.dtype() if argument in _DTYPE_NAMES:
                    return {"dtype": _DTYPE_NAMES[argument]}
                case bool() | int() | float() | str() | None:
                    return argument
            self.problems[f"{_place(node)}: {argument} cannot travel. Use torch.float32"] = None
            return None

        kwargs: dict[str, Argument] = {
            name: stored(argument)
            for name, argument in node.kwargs.items()
            if name not in _IGNORED_KEYWORDS
        }
        if _operator(node) in _MOVES:  # there is one device, so only the type can change
            dtype = stored(node.meta["val"].dtype)
            return Node(node.name, "to.dtype", [stored(node.args[0]), dtype], {})
        return Node(node.name, _operator(node), stored(node.args), kwargs)


def _operator(node: fx.Node) -> str:
    """Return a name such as "conv1d.default", or "getitem" for one of Python's own."""
    return getattr(node.target, "__name__", str(node.target))


def _calls(graph: fx.Graph, renamed: dict[str, str]) -> Iterator[fx.Node]:
    """Yield the graph's calls, without the tracer's assertions or BatchNorm's count of batches."""
    for node in graph.nodes:
        counts = any(
            renamed.get(used.name, "").endswith("num_batches_tracked")
            for used in node.all_input_nodes
        )
        if node.op == "call_function" and not counts and not _operator(node).startswith("_assert"):
            yield node


def _place(node: fx.Node) -> str:
    """Name the layer of the user's module that makes a call."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path, kind = stack[-1] if stack else ("", "")
    layer = path.partition(".")[2]
    return f"{layer} ({kind.rpartition('.')[2]})" if layer else "forward"


@torch.no_grad()
def _check_same(copied: GraphModule, windows: Tensor, expected: Tensor, finish: str) -> None:
    """Raise unless the graph answers as the module did, for a batch and for a window alone."""
    for count in (len(windows), 1):
        scores, _ = copied.eval()(windows[:count])
        if finish:
            scores = scores.log_softmax(1) if "log" in finish else scores.softmax(1)
        wanted = expected[:count].reshape(count, -1)
        if not torch.allclose(scores, wanted, rtol=_TOLERANCE, atol=_TOLERANCE):
            raise InputError(
                "the module's graph does not give the module's answers",
                "In eval mode each window's outputs must be finite, and follow from it alone.",
            )
