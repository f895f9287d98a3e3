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
# gRPC's own resolver asks only DNS. The system's also knows `.local` names.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

if TYPE_CHECKING:
    from hushfleet.access.abe.envelope import seal, seal_tagged, unseal
    from hushfleet.access.abe.kem import Authority
    from hushfleet.ckks.client.secret_key import SecretKey
    from hushfleet.ckks.compiler.compilation import compile, recompile
    from hushfleet.ckks.plan import Plan
    from hushfleet.ckks.runtime.runner import Runner
    from hushfleet.support.errors import (
        AccessDenied,
        CloudError,
        CompileError,
        Error,
        InputError,
        IntegrityError,
        StorageError,
        Unreachable,
        UpgradeNeeded,
    )
    from hushfleet_edge.agent import Agent
    from hushfleet_edge.inference.predictor import LocalAnswer
    from hushfleet_owner.fleet import Fleet
    from hushfleet_reader.client import Client
    from hushfleet_reader.reader import Reader

__all__ = [
    "AccessDenied",
    "Agent",
    "Authority",
    "Client",
    "CloudError",
    "CompileError",
    "Error",
    "Fleet",
    "InputError",
    "IntegrityError",
    "LocalAnswer",
    "Plan",
    "Reader",
    "Runner",
    "SecretKey",
    "StorageError",
    "Unreachable",
    "UpgradeNeeded",
    "compile",
    "recompile",
    "seal",
    "seal_tagged",
    "unseal",
]

_HOMES = dict.fromkeys(__all__, "hushfleet.support.errors") | {
    "Agent": "hushfleet_edge.agent",
    "Authority": "hushfleet.access.abe.kem",
    "Client": "hushfleet_reader.client",
    "Fleet": "hushfleet_owner.fleet",
    "LocalAnswer": "hushfleet_edge.inference.predictor",
    "Plan": "hushfleet.ckks.plan",
    "Reader": "hushfleet_reader.reader",
    "Runner": "hushfleet.ckks.runtime.runner",
    "SecretKey": "hushfleet.ckks.client.secret_key",
    "compile": "hushfleet.ckks.compiler.compilation",
    "recompile": "hushfleet.ckks.compiler.compilation",
    "seal": "hushfleet.access.abe.envelope",
    "seal_tagged": "hushfleet.access.abe.envelope",
    "unseal": "hushfleet.access.abe.envelope",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'hushfleet' has no attribute {name!r}")
    from hushfleet.support import libraries

    with libraries.naming_the_missing():
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
