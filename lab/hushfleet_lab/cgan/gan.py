"""A conditional GAN with one pair of generator and discriminator, or with the paper's two."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hushfleet.support.arrays import Floats, Ints
from hushfleet_lab.cgan import diversity
from hushfleet_lab.cgan.samples import Samples

BATCH = 64
NOISE = 16
WIDTH = 64


@dataclass(frozen=True)
class GanSettings:
    pairs: int
    generator_rate: float
    discriminator_rate: float
    matching: float = 0  # the weight of feature matching
    feedback: float = 0  # the weight of the Jaro-Winkler feedback


class Gan(nn.Module):
    """The generators share all but their first layer, and the discriminators all but their last."""

    def __init__(self, values: int, conditions: int, pairs: int) -> None:
        super().__init__()
        self.pairs = pairs
        self.conditions = conditions
        self.entries = nn.ModuleList(nn.Linear(NOISE + conditions, WIDTH) for _ in range(pairs))
        self.body = nn.Sequential(
            nn.LeakyReLU(0.2), *_layer(WIDTH), *_layer(WIDTH), nn.Linear(WIDTH, values)
        )
        self.trunk = nn.Sequential(*_layer(values + conditions), *_layer(WIDTH), *_layer(WIDTH))
        self.verdicts = nn.Linear(WIDTH, pairs)  # logits of "real"

    def fakes(self, conditions: Ints) -> Tensor:
        """Return each generator's fake for each condition, as [generator, sample, value]."""
        seeds = self._with(torch.randn(self.pairs, len(conditions), NOISE), conditions)
        entered = [entry(seed) for entry, seed in zip(self.entries, seeds, strict=True)]
        made: Tensor = self.body(torch.stack(entered))
        return made

    def features(self, values: Tensor, conditions: Ints) -> Tensor:
        """[source, sample, value] -> [source, sample, feature]"""
        found: Tensor = self.trunk(self._with(values, conditions))
        return found

    @torch.no_grad()
    def sample(self, conditions: Ints) -> Floats:
        """A fake for each condition, from one generator or the other."""
        count = len(conditions)
        return self.fakes(conditions)[torch.randint(self.pairs, [count]), range(count)].numpy()

    @torch.no_grad()
    def fake_probability(self, values: Floats, conditions: Ints) -> Floats:
        """Return each sample's probability of being a fake, by the surer discriminator.

        The surer one counts, since each has met only its own generator's fakes.
        """
        logits = self.verdicts(self.features(torch.from_numpy(values)[None], conditions))
        return np.asarray(torch.sigmoid(-logits)[0].amax(1))

    def _with(self, values: Tensor, conditions: Ints) -> Tensor:
        marks = torch.eye(self.conditions)[conditions].expand(len(values), -1, -1)
        return torch.cat([values, marks], 2)


def train(data: Samples, settings: GanSettings, steps: int, seed: int) -> tuple[Gan, Floats]:
    """Train a GAN as in section 3.7.

    Returns it, and each step's losses: the generators', and then the discriminators'.
    """
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    gan = Gan(data.values.shape[1], int(data.conditions.max()) + 1, settings.pairs)
    generator_weights = [*gan.entries.parameters(), *gan.body.parameters()]
    discriminator_weights = [*gan.trunk.parameters(), *gan.verdicts.parameters()]
    generator_optimizer = torch.optim.Adam(
        generator_weights, settings.generator_rate, (0.5, 0.99), fused=True
    )
    discriminator_optimizer = torch.optim.Adam(
        discriminator_weights, settings.discriminator_rate, (0.5, 0.99), fused=True
    )
    schedules = [
        torch.optim.lr_scheduler.LinearLR(each, 1, 0.05, steps)
        for each in (generator_optimizer, discriminator_optimizer)
    ]
    # Samples i and i + BATCH / 2 share a condition, so that diversity is judged within one.
    conditions = np.tile(rng.choice(data.conditions, (steps, BATCH // 2)), 2)
    reals = torch.from_numpy(data.matching(conditions, rng))

    losses = []
    for real, given in zip(reals, conditions, strict=True):
        fakes = gan.fakes(given)
        logits = gan.verdicts(gan.features(torch.cat([real[None], fakes.detach()]), given))
        own = logits[1:].diagonal(dim1=0, dim2=2)  # D1 meets G1, and D2 meets G2 (equation 4)
        judged = functional.softplus(-logits[0]).mean() + functional.softplus(own).mean()
        _descend(discriminator_optimizer, discriminator_weights, judged)

        features = gan.features(fakes, given)
        fooled = loss = functional.softplus(-gan.verdicts(features)).mean()  # equation 5
        if settings.matching:  # of the two generators' mixture, so that they may share the modes
            wanted = gan.features(real[None], given).detach().mean((0, 1))
            loss = loss + settings.matching * (features.mean((0, 1)) - wanted).square().sum()
        if settings.feedback:
            loss = loss + settings.feedback * feedback(fakes, real)
        _descend(generator_optimizer, generator_weights, loss)
        for schedule in schedules:
            schedule.step()
        losses.append((fooled.item(), judged.item()))
    return gan, np.array(losses)


def feedback(fakes: Tensor, real: Tensor) -> Tensor:
    """A loss for as long as fakes are more alike than real samples are.

    Jaro-Winkler has no gradient. So its excess sets the size of the loss, and the distance between
    the same pairs, as a share of that between real ones, gives the direction.
    """
    some, others = (half.flatten(0, 1) for half in fakes.chunk(2, 1))
    first, second = real.chunk(2)
    alike = diversity.similarity(some.detach().numpy(), others.detach().numpy())
    excess = max(0, alike - diversity.similarity(first.numpy(), second.numpy()))
    apart = (some - others).abs().mean() / (first - second).abs().mean().clamp(min=1e-6)
    return excess * functional.relu(1 - apart)


def _descend(optimizer: torch.optim.Optimizer, weights: list[nn.Parameter], loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=weights)
    optimizer.step()


def _layer(inputs: int) -> tuple[nn.Module, nn.Module]:
    return nn.Linear(inputs, WIDTH), nn.LeakyReLU(0.2)
