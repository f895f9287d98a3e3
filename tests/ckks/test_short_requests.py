"""Requests that send only a subring: half of each ciphertext, and less for fewer windows.

And replies that do, under a secret of their own.
"""

import zlib

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import hushfleet as hf
from circuits import in_torch, uniform
from hushfleet.ckks import circuit, wire
from hushfleet.ckks.layout import Layout
from hushfleet.ckks.ring import automorphisms
from hushfleet.ckks.ring.parameters import next_prime
from hushfleet.ckks.ring.seal import Ring
from hushfleet.ml import cloud_plan
from hushfleet.ml.acc_dtcn.network import Network
from support import JOB_CONFIG


class Stream:
    def __init__(self):
        torch.manual_seed(0)
        network = Network(JOB_CONFIG)
        self.module, self.plan = network.cloud, cloud_plan.compile_stage(network)
        self.contract, self.key = self.plan.contract, hf.SecretKey.generate(self.plan)
        self.runner = hf.Runner(self.plan, self.key.evaluation_keys())

    def latents(self, form, seed=0):
        return uniform(1, *self.contract.forms[form].request.shape, seed=seed)

    def reply(self, x):
        return self.runner.run(self.key.encrypt(x))


@pytest.fixture(scope="module")
def stream():
    return Stream()


@pytest.mark.parametrize("form", range(4))
def test_each_length_is_answered_and_sends_a_residue_for_each_value(stream, form):
    x = stream.latents(form)
    request = stream.key.encrypt(x)
    modulus_bits = sum(q.bit_length() for q in stream.contract.parameters.primes)
    assert 0 < len(request) - x.size * modulus_bits / 8 < 100
    found = stream.key.decrypt(stream.runner.run(request))
    np.testing.assert_allclose(found, in_torch(stream.module, x), atol=stream.plan.max_error)


def test_a_release_is_within_its_bytes(stream):
    contract = stream.contract
    assert wire.request_size(contract, 1) < 90_000
    assert wire.request_size(contract.form_holding(8), 1) < 11_000
    assert wire.reply_size(contract, 1) < 45_000
    assert wire.keys_size(contract) < 16_000_000


@pytest.mark.parametrize(("windows", "held"), [(1, 17), (17, 17), (18, 49), (241, 241), (999, 241)])
def test_the_shortest_form_that_holds_some_windows(stream, windows, held):
    assert stream.contract.form_holding(windows).reply.shape[-1] == held


@pytest.mark.parametrize("period", [2048, 64])
def test_what_travels_is_the_mean_of_a_whole_ciphertexts_images(period):
    """That is the argument for its security. The images here are made from the coefficients."""
    degree, q = 4096, next_prime(4096, 30, ())
    ring = Ring(degree, [q])
    b = np.random.default_rng(0).integers(0, q, degree)
    rotations = [pow(3, step, 2 * degree) for step in range(0, degree // 2, period)]
    total = np.zeros(2 * degree, int)
    for element in (*rotations, *(2 * degree - element for element in rotations)):
        total[np.arange(degree) * element % (2 * degree)] += b
    mean = (total[:degree] - total[degree:]) % q * pow(2 * len(rotations), -1, q) % q

    whole, expected = ring.to_ntt(np.array([[b], [mean]], np.uint64))
    sent = automorphisms.to_subring(whole, [q], period)
    assert sent.shape == (1, period)
    np.testing.assert_array_equal(automorphisms.from_subring(sent, degree), expected)


def test_a_short_request_keeps_its_error_and_the_whole_rings_secret(stream):
    """Zero decrypts to the mean of SEAL's errors, and only once the whole of a s is averaged."""
    contract, primes = stream.contract, stream.contract.parameters.primes
    period, q = contract.forms[3].request.period, primes[0]
    keyed = stream.key._ring_key(primes)
    ring, images = keyed.ring, keyed.ring.degree // period
    message = wire.parse(
        wire.MessageKind.REQUEST, contract, stream.key.encrypt(0 * stream.latents(3))
    )
    ciphertext = ring.blank(2)
    wire.unpack_fresh(message.body, 0, primes, ring.view(ciphertext), period)

    def coefficients(residues):
        found = ring.from_ntt(residues[None])[0, 0].astype(np.int64) * images % q
        return np.where(found > q // 2, found - q, found)

    decrypted = keyed.decrypted(ciphertext)
    assert coefficients(decrypted).std() > q / 4
    mean = automorphisms.from_subring(automorphisms.to_subring(decrypted, primes, period), 8192)
    errors = coefficients(mean)[:: images // 2] / (images // 2)
    assert errors.std() == pytest.approx(3.2 * 2**0.5, rel=0.25)


def test_a_short_reply_holds_no_answer_that_wraps_around(stream):
    """Those would be further equations in the same latents. A reader who decodes all sees zero."""
    form = stream.contract.forms[3]
    packing, places = form.reply.packing, form.reply.packing.count * form.reply.packing.block
    every_place = replace(packing, layout=Layout(places, 1, 1, 1))
    greedy = replace(form, reply=replace(form.reply, shape=(places,), packing=every_place))
    body = wire.parse(wire.MessageKind.REPLY, stream.contract, stream.reply(stream.latents(3))).body
    snoop = hf.SecretKey(replace(stream.key._saved, contract=greedy))
    [seen] = snoop.decrypt(wire.frame(wire.MessageKind.REPLY, greedy, snoop.id, 1, body))
    assert np.abs(seen[packing.layout.places]).max() > 10 * stream.plan.max_error
    assert np.abs(np.delete(seen, packing.layout.places)).max() < stream.plan.max_error


def test_the_secret_for_replies_is_drawn_apart_and_its_key_has_noise(stream):
    saved, parameters = stream.key._saved, stream.contract.parameters
    s, t = (np.frombuffer(c, np.int8) for c in (saved.coefficients, saved.half_ring_coefficients))
    assert (len(t), set(t)) == (len(s) // 2, {-1, 0, 1})
    for part in (s[::2], s[1::2], s[: len(t)]):
        assert 0.28 < (part == t).mean() < 0.39

    q, special = primes = parameters.reply_key_primes
    keyed = stream.key._half_ring_key(primes)
    keys = wire.parse(wire.MessageKind.KEYS, stream.contract, stream.key.evaluation_keys())
    ciphertext, body = keyed.ring.blank(2), keys.body[wire.reply_key_start(stream.contract) :]
    wire.unpack_fresh(body, 0, primes, keyed.ring.view(ciphertext))
    found = keyed.ring.from_ntt(keyed.decrypted(ciphertext)[None])[0, 0].astype(np.int64)
    error = (found - s * np.int64(special) + q // 2) % q - q // 2
    assert (error[::2].std(), error[1::2].std()) == pytest.approx((3.2, 3.2), abs=0.3)


def test_a_half_ring_that_is_weaker_than_the_whole_is_refused(stream):
    degree = stream.contract.parameters.degree
    primes = [next_prime(degree, bits, ()) for bits in (57, 40, 41, 22, 50)]
    weak = replace(stream.contract.parameters, primes=tuple(primes[:-1]), special=primes[-1])
    with pytest.raises(ValueError, match="do not fit"):  # 107 bits, where 106 are secure
        replace(stream.contract, parameters=weak).check()
    whole_ring = replace(stream.contract.reply, half_ring=False)
    replace(stream.contract, parameters=weak, reply=whole_ring).check()


def test_another_length_is_refused(stream):
    with pytest.raises(hf.InputError, match=r"shape \(16, 256\) or \(16, 128\)"):
        stream.key.encrypt(uniform(1, 16, 16))
    request = bytearray(stream.key.encrypt(stream.latents(3))[:-4])
    for flags, fault in ((2 * 4 + 1, "claims a length"), (2 * 2 + 1, "should have")):
        request[42] = flags
        with pytest.raises(hf.IntegrityError, match=fault):
            stream.runner.run(bytes(request) + zlib.crc32(request).to_bytes(4))


def test_a_circuit_whose_first_outputs_read_its_last_steps_cannot_be_shortened():
    module = torch.nn.Conv1d(2, 2, 3, padding=1)
    with pytest.raises(ValueError, match="read its last steps"):
        circuit.shortened(circuit.from_bytes(hf.compile(module, uniform(4, 2, 16)).circuit), 1)
