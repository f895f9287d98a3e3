"""The optimizer of one round on one device."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw  # the class would load torch's compiler, which takes a second

from hushfleet.ml.config import TrainingConfig


class Optimizer:
    """AdamW, on parameters that it lays end to end so that a step is one operation."""

    def __init__(
        self, parameters: list[nn.Parameter], rate: float, decay: float, settings: TrainingConfig
    ) -> None:
        self._weights = nn.utils.parameters_to_vector(parameters).detach()
        nn.utils.vector_to_parameters(self._weights, parameters)  # they are now views of it
        self._start = self._weights.clone()
        self._rate = rate
        self._decay = decay
        self._mu = settings.proximal_mu if settings.strategy == "fedprox" else 0
        self._mean, self._mean_square = torch.zeros(2, len(self._weights))
        self._steps = torch.zeros(())

    def step(self, gradient: Tensor) -> None:
        """Update the parameters. Overflowed values count as zero, so the weights stay finite."""
        if self._mu:  # FedProx's term is mu/2 |w - w0|^2
            gradient = gradient + self._mu * (self._weights - self._start)
        adamw(
            params=[self._weights],
            grads=[gradient.nan_to_num(nan=0, posinf=0, neginf=0)],
            exp_avgs=[self._mean],
            exp_avg_sqs=[self._mean_square],
            max_exp_avg_sqs=[],
            state_steps=[self._steps],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._rate,
            weight_decay=self._decay,
            eps=1e-8,
            maximize=False,
        )
