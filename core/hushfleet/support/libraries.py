"""An install for one role lacks the others' libraries. This says how to add one that is needed."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hushfleet.support.errors import Error

# The libraries that are installed under another name than the one that is imported.
_DISTRIBUTIONS = {
    "Crypto": "pycryptodome",
    "PIL": "pillow",
    "google": "protobuf",
    "grpc": "grpcio",
    "grpc_health": "grpcio-health-checking",
    "paho": "paho-mqtt",
    "serial": "pyserial",
    "sklearn": "scikit-learn",
}


class MissingLibrary(Error, ImportError):
    """Something was asked for that needs a library which is not installed."""


def distribution_of(module: str) -> str:
    package = module.partition(".")[0]
    return _DISTRIBUTIONS.get(package, package.replace("_", "-"))


@contextmanager
def naming_the_missing() -> Iterator[None]:
    """Turn a failure to import one of Hushfleet's dependencies into MissingLibrary."""
    try:
        yield
    except ModuleNotFoundError as error:
        from importlib import metadata

        name = distribution_of(error.name or "")
        declared = metadata.requires("hushfleet") or []
        wanted = [f'"{each}"' for each in declared if re.split(r"[^\w-]", each)[0] == name]
        if not wanted:
            raise
        raise MissingLibrary(
            f"this needs the library {name}, which is not installed",
            f"Add it with: {sys.executable} -m pip install {' '.join(wanted)}\n"
            "Or add all that Hushfleet can use with `pip install .`, in its source.",
        ) from None
