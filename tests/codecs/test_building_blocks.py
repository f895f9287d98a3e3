import numpy as np
import pytest

from hushfleet.codecs import autoencoders, vq
from hushfleet.support.errors import InputError


def test_a_codebook_finds_every_cluster():
    rng = np.random.default_rng(0)
    centres = 10 * rng.normal(size=(6, 3))
    vectors = centres[rng.integers(6, size=900)] + 0.1 * rng.normal(size=(900, 3))
    codebook = vq.fit_codebook(vectors, 6)
    np.testing.assert_allclose(codebook[vq.nearest(centres, codebook)], centres, atol=0.05)
    assert vq.distortion(vectors[:3], vq.fit_codebook(vectors[:3], 8)) == 0


def test_an_optimizer_can_only_improve_a_codebook():
    from hushfleet_optim import Box, minimize

    def hummingbird(cost, start, low, high):
        box = Box(low, high, start.shape)
        return minimize(cost, box, budget=200, algorithm="hummingbird", start=[start]).best

    vectors = np.random.default_rng(1).exponential(size=(300, 2))
    alone = vq.distortion(vectors, vq.fit_codebook(vectors, 8))
    for optimizer in (hummingbird, lambda cost, start, low, high: start * 0 + high):
        assert vq.distortion(vectors, vq.fit_codebook(vectors, 8, optimizer)) <= alone


def test_tiles_cover_an_image_of_any_size():
    image = np.arange(35.0).reshape(5, 7)
    assert vq.tiles(image, 2, 4)[0].tolist() == [0, 1, 2, 3, 7, 8, 9, 10]
    np.testing.assert_equal(vq.untile(vq.tiles(image, 2, 4), 2, 4, image.shape), image)


def test_only_the_variational_autoencoder_follows_a_curve():
    angle = np.random.default_rng(2).uniform(0, 3, (500, 1))
    rows = 50 + 5 * np.hstack([np.sin(angle), np.cos(angle), np.sin(angle) + np.cos(angle)])

    def error(model):
        return np.sqrt(np.mean((model.decode(model.encode(rows)) - rows) ** 2))

    assert error(autoencoders.fit_linear(rows, 2)) < 1e-9
    line = error(autoencoders.fit_linear(rows, 1))
    assert error(autoencoders.fit_variational(rows, 1, steps=300)) < line / 4
    with pytest.raises(InputError, match="1 to 3 values"):
        autoencoders.fit_linear(rows, 4)
