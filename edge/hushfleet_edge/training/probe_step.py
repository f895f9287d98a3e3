"""What the probe's child process runs. Its imports are inside, so the parent loads none of them."""

_ROWS = 512


def train_briefly() -> str:
    """Import all that a job does, and take one step on each stage of a small network."""
    import numpy as np
    import torch

    import hushfleet_edge.training.trainer  # noqa: F401
    from hushfleet.data.recordings import Recording
    from hushfleet.data.schema import Scaling, Schema
    from hushfleet.ml.augmentation import Setting
    from hushfleet.ml.export import build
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
    setting = Setting(job_config.data, Scaling((0, 0), (1, 1)), examples=_ROWS, rng=rng)
    train_round(build(job_config), [recording], number=1, setting=setting)
    return str(torch.__version__)
