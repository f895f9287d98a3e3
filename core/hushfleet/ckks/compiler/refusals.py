"""Refusals that both tracing and planning give."""

from hushfleet.support.errors import CompileError


def too_deep(security: int, layer: str, fitting: str) -> CompileError:
    return CompileError(
        f"the model is too deep for {security}-bit security: the modulus runs out at "
        f"layer {layer!r}",
        f"{fitting}. A square takes one, and another activation up to nine. Move layers to the "
        "device, use fewer activations, raise max_error or narrow input_range.",
    )
