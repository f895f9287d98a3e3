"""The demo's last step: a question that nobody had asked when the history was stored."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from hushfleet.data.recordings import stretches
from hushfleet_cli.demo.study import Site, Study
from hushfleet_owner.fleet import Fleet
from hushfleet_reader.reader import Reader

NAME = "arm"
ARMS = ("left", "right")
_HIDDEN = 32
_STEPS = 300


@dataclass(frozen=True)
class LaterAnswer:
    windows: int
    accuracy: float
    chance: float  # of always giving the commoner arm
    checked: bool  # whether the owner has vouched for every reply


class ArmModel(nn.Module):
    """One window's latent -> a score for each arm."""

    def __init__(self, latent: int) -> None:
        super().__init__()
        self.inner = nn.Linear(latent, _HIDDEN)
        self.outer = nn.Linear(_HIDDEN, len(ARMS))

    def forward(self, latents: Tensor) -> Tensor:
        scores: Tensor = self.outer(self.inner(latents) ** 2)
        return scores


def ask(fleet: Fleet, study: Study, testers: dict[str, Site], reader: Path) -> LaterAnswer:
    """Train on the owner's copy of the training recordings, and run that on the stored latents."""
    encoded = [each for site in study.training for each in fleet.latents(site.path)]
    latents = torch.tensor(np.concatenate([each.latents for each in encoded]))
    arms = torch.tensor([_arm_of(each.path) for each in encoded for _ in each.latents])
    fleet.release(cloud_model=NAME, module=_fitted(latents, arms), classes=ARMS)
    fleet.rescore(cloud_model=NAME)

    rows = Reader(reader, cloud_model=NAME).answers()
    schema = study.job_config.data
    truth = np.array(
        [
            ARMS[_arm_of(path)]
            for _, site in sorted(testers.items())
            for path in site.recordings
            for stretch in stretches(path, schema)
            for _ in schema.windows(stretch.rows)
        ]
    )
    answered = rows["answer"].is_not_null().to_numpy()
    truth = truth[answered]
    return LaterAnswer(
        windows=len(truth),
        accuracy=float(np.mean(rows["answer"].to_numpy()[answered] == truth)),
        chance=max(float(np.mean(truth == arm)) for arm in ARMS),
        checked=bool(rows["checked"].all()),
    )


def _arm_of(recording: Path) -> int:
    """Return the arm's place in ARMS, from a name such as pen_left.csv.gz."""
    return ARMS.index(recording.name.partition(".")[0].rpartition("_")[2])


def _fitted(latents: Tensor, arms: Tensor) -> ArmModel:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = ArmModel(latents.shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(latents), arms, label_smoothing=0.1)
        torch.autograd.backward(loss)
        optimizer.step()
    return model
