"""Running a graph. It is untrusted input, so it is checked first, and it is never compiled."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hushfleet.ml import weights
from hushfleet.ml.config import JobConfig
from hushfleet.ml.graph import operators
from hushfleet.ml.graph.document import INPUT, MAX_BYTES, MAX_NODES, Argument, Graph, Program
from hushfleet.ml.weights import Role
from hushfleet.support.errors import InputError

# In all of one pass's results together, which a device holds at once: 512 MB.
MAX_VALUES = 2**27


class GraphModule(nn.Module):
    """[window, channel, step] -> scores and hidden activations, as the user's module gave them.

    `tensors` are the module's weights and its graph, under the names that `weights` gives them.
    """

    def __init__(self, job_config: JobConfig, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        stored = tensors[weights.GRAPH]
        if stored.nbytes > MAX_BYTES:
            raise InputError(f"the module's graph is over {MAX_BYTES:,} bytes")
        self._graph = Graph.from_bytes(stored.numpy().tobytes(), "the module's graph")
        for name, tensor in tensors.items():
            if weights.role_of(name) is Role.TRAINED:
                self.register_parameter(name, nn.Parameter(tensor.clone()))
            else:
                self.register_buffer(name, tensor.clone())
        self._names = [name for name in tensors if name != weights.GRAPH]
        self._functions: dict[str, Any] = {}
        self._takes_device = set[str]()
        for program in (self._graph.training, self._graph.inference):
            self._check_operators(program, private=job_config.is_private)
            self.hidden_width = self._check_shapes(program, job_config)

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        program = self._graph.training if self.training else self._graph.inference
        values = {name: getattr(self, name) for name in self._names}
        return self._run(program, windows.clone(), values)  # it may work in place

    def _run(
        self, program: Program, windows: Tensor, values: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """Return the scores and the hidden activations. `values` gains every node's result."""
        values[INPUT] = windows

        def resolved(argument: Argument) -> Any:
            match argument:
                case list():
                    return [*map(resolved, argument)]
                case {"value": str(name)}:
                    return values[name]
                case {"dtype": str(name)}:
                    return operators.DTYPES[name]
            return argument

        for node in program.nodes:
            kwargs = {name: resolved(argument) for name, argument in node.kwargs.items()}
            if node.operator in self._takes_device:
                kwargs["device"] = windows.device
            values[node.name] = self._functions[node.operator](*map(resolved, node.args), **kwargs)
        count = windows.shape[0]
        return values[program.scores].reshape(count, -1), values[program.hidden].reshape(count, -1)

    def _check_operators(self, program: Program, *, private: bool) -> None:
        if len(program.nodes) > MAX_NODES:
            raise InputError(
                f"the module makes {len(program.nodes):,} calls, and the limit is {MAX_NODES:,}",
                "Use nn.GRU or nn.LSTM in place of a loop over the steps.",
            )
        for node, problem in operators.problems(program, private=private):
            raise InputError(f"the module's graph is refused at {node.name[:80]!r}: {problem}")
        self._functions |= {node.operator: operators.function_of(node) for node in program.nodes}
        self._takes_device |= {
            name for name, f in self._functions.items() if operators.takes_device(f)
        }

    def _check_shapes(self, program: Program, job_config: JobConfig) -> int:
        """Run a batch with shapes and no values, which takes no memory. Return the hidden width."""
        data = job_config.data
        batch = max(2, job_config.training.batch)
        windows = torch.empty(batch, len(data.channels), data.window, device="meta")
        values = {name: getattr(self, name).detach().to("meta") for name in self._names}
        try:
            scores, hidden = self._run(program, windows, values)
        except Exception as error:  # PyTorch's errors have no common base
            raise InputError(f"the module's graph does not run: {error!r:.300}") from None
        if (held := sum(_size(values[node.name]) for node in program.nodes)) > MAX_VALUES:
            raise InputError(
                f"a batch makes {held:,} values in the module, and the limit is {MAX_VALUES:,}",
                "Lower the job's `batch`, or use a smaller module.",
            )
        if data.label and scores.shape[1] != data.outputs:
            raise InputError(
                f"the module gives {scores.shape[1]} outputs a window, and the job needs "
                f"{data.outputs}",
                "It needs one for each class, or one for a number.",
            )
        return hidden.shape[1]


def _size(result: object) -> int:
    """Count the values in a node's result. A view that repeats none of its base's is free."""
    if isinstance(result, tuple | list):
        return sum(map(_size, result))
    if not isinstance(result, Tensor):
        return 0
    shares = result._base is not None and result.numel() <= result._base.numel()
    return 0 if shares else result.numel()
