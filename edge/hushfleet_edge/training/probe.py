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

_REINSTALL = "Run `install.sh --training` of this version, which pins a PyTorch that runs on a Pi."
_ROWS = 512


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
        return processes.call(_train_briefly).result()
    except processes.ChildDied as error:
        raise InputError(f"a training step failed, as {error.fault}", _REINSTALL) from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"a training step failed with {cause}", _REINSTALL) from None


def _train_briefly() -> str:
    """Import all that a job does, and take one step on each stage of a small network."""
    import numpy as np
    import torch

    import hushfleet_edge.training.trainer  # noqa: F401
    from hushfleet.data.recordings import Recording
    from hushfleet.data.schema import Schema
    from hushfleet.ml.acc_dtcn.network import Network
    from hushfleet.ml.job_file import ModelTable, TrainingTable, job_config_for
    from hushfleet.ml.training import train_round

    job_config = job_config_for(
        data=Schema(channels=("x", "y"), label="label", classes=("a", "b"), window=16),
        model=ModelTable(filters=8, blocks=1).signed(),
        training=TrainingTable(rounds=1, steps=1).signed(),
    )
    rng = np.random.default_rng(0)
    recording = Recording(
        rows=rng.standard_normal((_ROWS, 2), dtype=np.float32),
        labels=np.repeat([0, 1], _ROWS // 2),
    )
    train_round(Network(job_config), [recording], number=1, rng=rng)
    return str(torch.__version__)


if __name__ == "__main__":
    from hushfleet_edge.training import probe  # a child cannot call into `__main__`

    try:
        probe.try_training()
    except InputError as error:
        sys.exit(f"Error: {error.fault}.")
