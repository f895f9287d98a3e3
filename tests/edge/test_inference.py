import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hushfleet.data.schema import CLIP, Schema
from hushfleet.ml import export, least_squares
from hushfleet.ml.acc_dtcn.network import Network
from hushfleet.ml.cloud_arrays import PlainCloudStage
from hushfleet.ml.device_stage import DeviceStage
from hushfleet.ml.job_file import ModelTable, job_config_for


@pytest.mark.parametrize("features", [False, True])
@settings(max_examples=15)
@given(st.integers(1, 20), st.integers(1, 300), st.integers(4, 40), st.integers(1, 8))
@example(13, 1, 48, 4)
@example(6, 128, 48, 4)
@example(1, 4096, 16, 8)
@example(17, 33, 32, 8)
@example(70, 2, 4, 1)
def test_the_graph_computes_what_the_network_does(features, channels, window, filters, blocks):
    names = tuple(f"{'xyz'[n % 3]}{n // 3}" for n in range(channels))
    schema = Schema(names, "label", ("a", "b"), window)
    torch.manual_seed(0)
    shape = ModelTable(filters, blocks, latent=5, features=features).signed()
    network = export.build(job_config_for(schema, shape)).requires_grad_(False)
    if features:
        solved = network.get_buffer(least_squares.WEIGHT)
        solved += 0.3 * torch.randn_like(solved) / solved.shape[1] ** 0.5
    for weight in network.parameters():  # so that no scale is 1 and no shift is 0
        weight += 0.05 * torch.randn_like(weight)
    graph = network.to_onnx()
    stage = DeviceStage(graph)
    windows = torch.randn(4, channels, window)
    windows[1], windows[2] = 0, CLIP
    for some in (windows, windows[:1]):
        for ours, theirs in zip(stage(some.numpy()), network(some)[:2], strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("window", "latent", "blocks", "kernel"), [(16, 16, 2, 4), (16, 2, 3, 2), (1, 5, 1, 4)]
)
def test_the_cloud_stage_in_numpy_computes_what_the_network_does(window, latent, blocks, kernel):
    shape = ModelTable(4, 1, latent, cloud_blocks=blocks, cloud_kernel=kernel).signed()
    job_config = job_config_for(Schema(("x",), "label", ("a", "b", "c"), window), shape)
    torch.manual_seed(0)
    network = Network(job_config).requires_grad_(False)
    for weight in network.parameters():
        weight += 0.05 * torch.randn_like(weight)
    latents = torch.rand(latent, 40) * 2 - 1
    stage = PlainCloudStage(job_config, safetensors.torch.save(network.state_dict()))
    np.testing.assert_allclose(stage(latents.numpy()), network.cloud(latents[None])[0].T, atol=1e-5)
