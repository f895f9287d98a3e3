"""Any device stage as ONNX, by PyTorch's own exporter."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hushfleet.data.schema import CLIP, Schema
from hushfleet.support.errors import CompileError


def probe_windows(schema: Schema) -> Tensor:
    """Return made-up scaled windows, from quiet to wild. The owner has no real ones."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(5, len(schema.channels), schema.window, generator=generator)
    sizes = torch.tensor([1, 0.1, 1, 2, CLIP])[:, None, None]
    return (sizes * noise + noise[..., :1]).clamp(-CLIP, CLIP)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep the tracer's remarks on its own workings out of the user's terminal."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def traced(stage: nn.Module, schema: Schema) -> bytes:
    """Export a module that maps a batch of windows, of any size, to latents and scores."""
    try:
        with quietly():
            program = torch.onnx.export(
                stage.eval(),
                (probe_windows(schema),),
                input_names=["windows"],
                output_names=["latents", "scores"],
                dynamic_shapes=({0: "window"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise CompileError(f"the module cannot be exported to ONNX: {cause[:300]}") from None
    assert program
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")  # they hold the owner's paths and lines of source
    return model.SerializeToString()
