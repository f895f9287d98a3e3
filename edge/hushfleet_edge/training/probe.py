"""Finding out whether this machine can train, for the agent, `doctor` and install.sh.

A build of PyTorch may use instructions that the processor lacks, and then dies of a signal at its
import or its first step. So a child process takes those steps, and the parent says how it ended.
"""

import importlib.util
import sys

from hushfleet.data.recordings import find_recordings
from hushfleet.support import processes
from hushfleet.support.errors import InputError
from hushfleet_edge.settings import DeviceSettings
from hushfleet_edge.training.probe_step import train_briefly

_REINSTALL = "Run `install.sh --training` of this version, which pins a PyTorch that runs on a Pi."


def require_training(settings: DeviceSettings) -> str:
    """Say what the device trains on, or raise if it should train and lacks libraries or data."""
    if not settings.training:
        return "it does not train"
    if not all(map(importlib.util.find_spec, ("torch", "flwr"))):
        hint = "Install again with --training, or take [training] out of the settings."
        raise InputError("the settings ask for training, and this installation only infers", hint)
    data = settings.training.data
    if settings.record and settings.record.folder.resolve().is_relative_to(data.resolve()):
        return f"it trains on what it records in {settings.record.folder}"
    return f"it trains on {len(find_recordings(data))} files in {data}"


def try_training() -> str:
    """Train a small model in a child process. Return PyTorch's version, or raise."""
    try:
        return processes.call(train_briefly).result()
    except processes.ChildDied as error:
        raise InputError(f"a training step failed, as {error.fault}", _REINSTALL) from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"a training step failed with {cause}", _REINSTALL) from None


if __name__ == "__main__":
    try:
        try_training()
    except InputError as error:
        sys.exit(f"Error: {error.fault}.")
