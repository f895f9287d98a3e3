"""Autoencoders over rows of numbers. Only training the variational one needs torch."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hushfleet.support.arrays import Floats
from hushfleet.support.errors import InputError

if TYPE_CHECKING:
    from torch import nn

Layers = tuple[tuple[Floats, Floats], ...]  # x @ weights + bias, with a ReLU between layers


@dataclass(frozen=True)
class Autoencoder:
    encoder: Layers
    decoder: Layers

    def encode(self, rows: Floats) -> Floats:
        return forward(self.encoder, rows)

    def decode(self, latents: Floats) -> Floats:
        return forward(self.decoder, latents)


def forward(layers: Layers, x: Floats) -> Floats:
    for index, (weights, bias) in enumerate(layers):
        x = (np.maximum(x, 0) if index else x) @ weights + bias
    return x


def fit_linear(rows: Floats, latent: int) -> Autoencoder:
    """The linear autoencoder with the least squared error.

    Gradient descent ends in the span of the leading principal components (Baldi and Hornik,
    1989), so they are computed directly. Latents come in order of variance.
    """
    _check(rows, latent)
    mean = rows.mean(0)
    basis = np.linalg.eigh((rows - mean).T @ (rows - mean))[1][:, ::-1][:, :latent]
    return Autoencoder(((basis, -mean @ basis),), ((basis.T, mean),))


def fit_variational(
    rows: Floats,
    latent: int,
    *,
    hidden: tuple[int, ...] = (64,),
    noise: float = 0.1,
    steps: int = 600,
    seed: int = 0,
) -> Autoencoder:
    """Maximise the evidence lower bound. The result encodes a row as its posterior's mean.

    `noise` is the deviation of the decoder's Gaussian, as a share of the data's. The larger it is,
    the more the KL term weighs, and the fewer bits the latents carry. With 0 it is an
    ordinary autoencoder. The decoder mirrors the `hidden` widths, of which there is at least one.
    """
    import torch
    from torch import nn

    def stack(widths: list[int]) -> nn.Sequential:
        pairs = [(nn.ReLU(), nn.Linear(*pair)) for pair in itertools.pairwise(widths)]
        return nn.Sequential(*list(itertools.chain(*pairs))[1:])

    _check(rows, latent)
    mean = rows.mean(0)
    deviation = float((rows - rows.mean(0)).std()) or 1.0
    width = rows.shape[1]
    data = torch.tensor((rows - mean) / deviation, dtype=torch.float32)
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(seed)
        encoder = stack([width, *hidden, 2 * latent])
        decoder = stack([latent, *reversed(hidden), width])
        adam = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], fused=True)
        for step in range(steps):
            adam.param_groups[0]["lr"] = 0.01 * min((step + 1) / 20, 1 - step / steps)
            batch = data[torch.randint(len(data), (128,))]
            centre, raw = encoder(batch).chunk(2, 1)
            log_variance = (raw - 4).clamp(-16, 4)  # a narrow posterior at first
            jitter = torch.randn_like(centre) * (log_variance / 2).exp() if noise else 0
            misfit = ((decoder(centre + jitter) - batch) ** 2).sum(1)
            divergence = (centre**2 + log_variance.exp() - log_variance - 1).sum(1)
            adam.zero_grad()
            (misfit + noise**2 * divergence).mean().backward()  # the negative bound, rescaled
            adam.step()
    # Fold the scaling into the outer layers, and drop the half that gives the variance.
    (w_in, b_in), *inner, (w_latent, b_latent) = layers_of(encoder, width)
    *outer, (w_out, b_out) = layers_of(decoder, latent)
    first = (w_in / deviation, b_in - mean @ w_in / deviation)
    return Autoencoder(
        (first, *inner, (w_latent[:, :latent], b_latent[:latent])),
        (*outer, (w_out * deviation, b_out * deviation + mean)),
    )


def layers_of(network: "nn.Sequential", inputs: int) -> Layers:
    """Read off the affine map between each ReLU and the next, whatever modules make it up."""
    import torch
    from torch import nn

    runs: list[list[nn.Module]] = [[]]
    for module in network:
        if isinstance(module, nn.ReLU):
            runs.append([])
        else:
            runs[-1].append(module)
    layers = []
    shape = torch.Size([inputs])
    with torch.no_grad():
        for run in runs:
            probes = torch.cat([torch.zeros(1, shape.numel()), torch.eye(shape.numel())])
            answers = nn.Sequential(*run)(probes.reshape(-1, *shape))
            shape = answers.shape[1:]
            flat = answers.flatten(1).double().numpy()
            layers.append((flat[1:] - flat[0], flat[0]))
        trial = torch.linspace(-1, 1, 4 * inputs).reshape(4, inputs)
        expected = network(trial).flatten(1).numpy()
    if not np.allclose(forward(tuple(layers), trial.numpy()), expected, rtol=1e-2, atol=1e-2):
        raise InputError("the decoder is not made of linear layers and ReLUs")
    return tuple(layers)


def _check(rows: Floats, latent: int) -> None:
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise InputError("an autoencoder learns from rows of finite numbers")
    if not 1 <= latent <= rows.shape[1]:
        raise InputError(f"the latent must have 1 to {rows.shape[1]} values, not {latent}")
