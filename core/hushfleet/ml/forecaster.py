"""The default module of a forecast: the last reading, and a learned change to it.

A sensor's next change is tiny beside its range, so a network that outputs the reading itself spends
all of its precision on copying. This one starts as "nothing changes", and sees each window in units
of that window's own movement. It is not shown the level, or it would learn a pull toward the
training sites' levels that is wrong everywhere else.
"""

import numpy as np
import torch
from torch import Tensor, nn

from hushfleet.ml.config import JobConfig

_MOST_SPANS = 12
_LEAST_MOVEMENT = 1e-3  # in the fleet's deviations


class Forecaster(nn.Module):
    """[window, channel, step] -> the forecast, and the hidden activations."""

    def __init__(self, job_config: JobConfig) -> None:
        super().__init__()
        data = job_config.data
        assert data.forecast
        self._channel = data.channels.index(data.forecast.channel)
        # The past is read as means over spans of steps, which are longer the older they are.
        edges = np.unique(np.geomspace(1, data.window, _MOST_SPANS + 1).round())
        age = np.arange(data.window)[::-1, None]
        inside = (edges[:-1] <= age) & (age < edges[1:])
        self.spans: Tensor
        self.register_buffer(
            "spans", torch.tensor(inside / inside.sum(0)).float(), persistent=False
        )
        width = len(data.channels) * (inside.shape[1] + 1)
        self.hidden_width = job_config.model.filters
        self.hidden = nn.Sequential(nn.Linear(width, self.hidden_width), nn.ReLU())
        self.from_hidden = nn.Linear(self.hidden_width, 1)
        self.from_own_past = nn.Linear(inside.shape[1], 1, bias=False)
        for parameter in (*self.from_hidden.parameters(), self.from_own_past.weight):
            nn.init.zeros_(parameter)

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        present = windows != 0  # a missing reading has been scaled to exactly zero
        steps = torch.arange(windows.shape[2], dtype=windows.dtype)
        newest = (present * steps).amax(2, keepdim=True)
        last = (windows * (steps == newest)).sum(2, keepdim=True)
        past = (windows - last) * present
        movement = past.abs().mean(2, keepdim=True) + _LEAST_MOVEMENT
        shapes = past @ self.spans / movement
        hidden = self.hidden(torch.cat([shapes, movement.log() / 4], 2).flatten(1))
        change = self.from_own_past(shapes[:, self._channel]) + self.from_hidden(hidden) / 4
        return last[:, self._channel] + movement[:, self._channel] * change, hidden
