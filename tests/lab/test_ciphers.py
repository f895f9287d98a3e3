"""Each of the papers' ciphers works as described, and fails, on keys that we make here."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hushfleet as hf
from hushfleet_lab.unsafe import ame, blowfish, euler, unimodular

LATENTS = np.random.default_rng(0).normal(size=(100, 30))


def test_the_unimodular_key_is_whole_and_opens_what_it_sealed():
    key = unimodular.MatrixKey.generate(30, k=2)
    assert (key.g == key.g.round()).all()
    assert (key.g @ key.h == np.eye(34)).all()
    sent = key.encrypt(LATENTS)
    assert sent.shape == (100, 34)
    assert (sent != key.encrypt(LATENTS)).any()
    np.testing.assert_allclose(key.decrypt(sent), LATENTS, atol=1e-7)


def test_p_equals_q_catches_noise_but_not_a_forgery():
    key = unimodular.MatrixKey.generate(30)
    sent = key.encrypt(LATENTS)
    with pytest.raises(hf.IntegrityError, match="P differs from Q"):
        key.decrypt(sent + np.random.default_rng(1).normal(0, 0.01, sent.shape))
    np.testing.assert_allclose(key.decrypt(3 * sent), 3 * LATENTS, atol=1e-7)


def test_known_pairs_open_the_matrix_cipher():
    sent = unimodular.MatrixKey.generate(30).encrypt(LATENTS)
    decrypter = unimodular.decrypter_from(LATENTS[:34], sent[:34])
    np.testing.assert_allclose(sent[34:] @ decrypter, LATENTS[34:], atol=1e-4)


def test_ame_gives_the_papers_example_and_needs_no_key():
    assert ame.encrypt("HELLO WORLD") == [[7, 7, -7, 3, 0], [-10, 7, -1, -15, -7]]
    assert ame.decrypt([[-10, 7, -1, -15, -7]]) == "WORLD"
    with pytest.raises(hf.InputError, match="no number for '!'"):
        ame.encrypt("HELLO!")


@given(st.lists(st.text("ABCDEFGHIJKLMNOPQRSTUVWXYZ", min_size=1), max_size=5).map(" ".join))
def test_ame_round_trip(text):
    assert ame.decrypt(ame.encrypt(text)) == text


def test_the_fhe_adds_and_multiplies():
    public, secret = euler.generate()
    [[a, b]] = euler.encrypt([[-15, 7]], public)
    assert min(a, b) > 2**64
    assert euler.decrypt([[a, b, a + b, a * b]], secret) == [[-15, 7, -8, -105]]


def test_the_fhes_public_key_gives_its_secret_away():
    public, secret = euler.generate(prime_bits=512)
    sent = euler.encrypt(ame.encrypt("HELLO WORLD"), public)
    assert euler.secret_from(public) == secret
    assert ame.decrypt(euler.decrypt(sent, euler.secret_from(public))) == "HELLO WORLD"


def test_blowfish_does_not_notice_a_change():
    key = blowfish.generate()
    sent = blowfish.encrypt(b"1 tablet a day", key)
    assert blowfish.decrypt(sent, key) == b"1 tablet a day"
    assert blowfish.decrypt(bytes([sent[0] ^ 8]) + sent[1:], key) == b"9 tablet a day"
