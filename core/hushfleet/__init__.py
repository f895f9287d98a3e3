"""Machine learning across a fleet of sensor devices, with a cloud that never sees the data.

Names load on first use, so a process pays only for the parts that it calls.
"""

import importlib
import os
from typing import TYPE_CHECKING

# Flower and ONNX Runtime call their makers unless told otherwise before they are imported.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    ORT_DISABLE_TELEMETRY="1",
)

if TYPE_CHECKING:
    from hushfleet.access.abe import Authority
    from hushfleet.access.envelope import seal, seal_tagged, unseal
    from hushfleet.ckks.compiler import compile, recompile
    from hushfleet.ckks.plan import Plan
    from hushfleet.ckks.runner import Runner
    from hushfleet.ckks.secret import SecretKey
    from hushfleet.errors import (
        AccessDenied,
        CloudError,
        CompileError,
        Error,
        InputError,
        IntegrityError,
    )
    from hushfleet.reader.frames import Reader

__all__ = [
    "AccessDenied",
    "Authority",
    "CloudError",
    "CompileError",
    "Error",
    "InputError",
    "IntegrityError",
    "Plan",
    "Reader",
    "Runner",
    "SecretKey",
    "compile",
    "recompile",
    "seal",
    "seal_tagged",
    "unseal",
]

_HOMES = dict.fromkeys(__all__, "errors") | {
    "Authority": "access.abe",
    "Plan": "ckks.plan",
    "Reader": "reader.frames",
    "Runner": "ckks.runner",
    "SecretKey": "ckks.secret",
    "compile": "ckks.compiler",
    "recompile": "ckks.compiler",
    "seal": "access.envelope",
    "seal_tagged": "access.envelope",
    "unseal": "access.envelope",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'hushfleet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hushfleet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
