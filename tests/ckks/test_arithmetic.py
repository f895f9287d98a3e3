"""The runtime's own arithmetic, against SEAL's bit for bit."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from tenseal import sealapi as seal

import hushfleet as hf
from circuits import head, uniform
from hushfleet.ckks import wire
from hushfleet.ckks.ring import automorphisms
from hushfleet.ckks.ring.parameters import Parameters, next_prime
from hushfleet.ckks.ring.seal import Ring
from hushfleet.ckks.rotations import Hop, KeySet
from hushfleet.ckks.runtime import kernels
from hushfleet.ckks.runtime.key_switching import EvaluationKeys
from hushfleet.ckks.runtime.rns import Ciphertext, Rns

DEGREE = 8192
STEPS = (1, 2, 3, 64)


@functools.cache
def some_contract():
    return hf.compile(head(), uniform(8, 32)).contract


class Both:
    """One set of parameters and keys, in SEAL and in the runtime."""

    def __init__(self, sizes):
        primes = []
        for bits in sizes:
            primes.append(next_prime(DEGREE, bits, primes))
        *self.primes, special = primes
        parameters = Parameters(DEGREE, tuple(self.primes), special, 128)
        self.rns, self.level = Rns(parameters), len(self.primes)
        self.ring = Ring(DEGREE, self.primes, special)
        settings = self.ring.context.key_context_data().parms()
        context = seal.SEALContext(settings, True, seal.SEC_LEVEL_TYPE.NONE)  # with every level
        self.evaluator = seal.Evaluator(context)
        self.rng = np.random.default_rng(0)

        contract = replace(
            some_contract(), parameters=parameters, lanes=1, rotations=STEPS, relinearizes=True
        )
        generator = seal.KeyGenerator(context)
        self.relinearization, self.rotation = seal.RelinKeys(), seal.GaloisKeys()
        generator.create_relin_keys(self.relinearization)
        generator.create_galois_keys(contract.automorphisms, self.rotation)
        keys = [self.relinearization.data(0)]
        keys += [self.rotation.data(self.rotation.get_index(e)) for e in contract.automorphisms]
        seed, body = bytes(wire.SEED_BYTES), []
        for index, digit in enumerate(digit.data() for key in keys for digit in key):
            first, second = self.ring.view(digit)
            wire.expand(seed, index, primes, second)  # no longer a key, but the same in both
            body.append(wire.pack_fresh(first, primes))
        message = wire.frame(wire.MessageKind.KEYS, contract, bytes(16), 0, seed, *body)
        self.keys = EvaluationKeys(self.rns, contract)
        self.keys.load(wire.parse(wire.MessageKind.KEYS, contract, message))

    def random(self, count):
        """Residues of every size, among them the extremes."""
        moduli = np.array(self.primes, np.uint64)[:, None]
        residues = self.rng.integers(0, moduli, (count, self.level, DEGREE), dtype=np.uint64)
        residues[:, :, :4] = np.hstack([0 * moduli, moduli // 2, moduli // 2 + 1, moduli - 1])
        return residues

    def below_half(self):
        """A polynomial whose digits are the same whether or not they are centred."""
        return self.ring.to_ntt(self.random(1) // 2)[0]

    def in_seal(self, residues):
        ciphertext = self.ring.blank(len(residues))
        self.ring.view(ciphertext)[:] = residues
        return ciphertext

    def assert_same(self, ours, theirs):
        np.testing.assert_array_equal(ours.residues, self.ring.view(theirs))


# The widest primes that doubles serve, and a mix with those that only integers do.
@pytest.fixture(scope="module", params=[(50, 50, 20, 41, 50), (60, 21, 51, 60)])
def both(request):
    return Both(request.param)


def test_a_product(both):
    left, right = both.random(2), both.random(2)
    expected = both.in_seal(left)
    both.evaluator.multiply_inplace(expected, both.in_seal(right))
    both.assert_same(both.rns.product(Ciphertext(left), Ciphertext(right), both.level), expected)


@pytest.mark.parametrize("parts", [2, 3])
def test_a_long_sum_of_products_with_plaintexts(both, parts):
    """Each term is the same, so the sum grows as fast as it can."""
    x, [weight], count = both.random(parts), both.random(1), 70
    plaintext = both.ring.encode(np.zeros(1), 1)
    both.ring.view(plaintext)[0] = weight
    term, expected = both.in_seal(x), both.in_seal(x)
    both.evaluator.multiply_plain_inplace(term, plaintext)
    for _ in range(count):
        both.evaluator.add_inplace(expected, term)

    sums, factors, runs = x[None].copy(), np.zeros(count, int), np.array([[0, 0, count]])
    for row, prime in enumerate(both.rns.primes(both.level)):
        weights = weight[row].reshape(-1, 1, kernels.BLOCK).repeat(count, axis=1)
        kernels.add_weighted(prime.number, sums, row, x[None], row, weights, factors, runs)
    both.assert_same(Ciphertext(sums[0]), expected)


@pytest.mark.parametrize("drops", [1, 2])
def test_rescaling(both, drops):
    x = Ciphertext(both.random(2))
    expected = both.in_seal(x.residues)
    for _ in range(drops):
        both.evaluator.rescale_to_next_inplace(expected)
    both.assert_same(both.rns.rescaled(x, drops), expected)
    both.assert_same(both.rns.rescaled(both.rns.extended(x, both.level), drops), expected)


def test_relinearization(both):
    x = both.random(3)
    x[2] = both.below_half()
    expected = both.in_seal(x)
    both.evaluator.relinearize_inplace(expected, both.relinearization)
    extended = both.keys.relinearized(Ciphertext(x))
    both.assert_same(both.rns.rescaled(extended), expected)
    coefficients = both.ring.from_ntt(both.ring.view(expected))
    np.testing.assert_array_equal(both.rns.coefficients(extended), coefficients)


@pytest.mark.parametrize("step", [1, 64])
def test_a_rotation(both, step):
    """SEAL cuts digits after the automorphism, so that is where they must be below half."""
    element = automorphisms.rotation(DEGREE, step)
    x = both.random(2)
    x[1][:, automorphisms.permutation(DEGREE, element)] = both.below_half()
    expected = both.in_seal(x)
    both.evaluator.apply_galois_inplace(expected, element, both.rotation)
    for form in (Ciphertext(x), both.rns.extended(Ciphertext(x), both.level)):
        both.assert_same(both.rns.rescaled(both.keys.rotated(form, step)), expected)


def test_hoisted_rotations_are_exactly_those_made_one_by_one(both):
    x, level = both.random(2), both.level - 1
    hops = [Hop(0, 1), Hop(0, 3), Hop(3, 67)]
    table = both.keys.baby_steps(Ciphertext(x), hops, level)
    made = {0: Ciphertext(x[:, :level].copy())}
    for hop, found in zip(hops, table[1:], strict=True):
        made[hop.step] = both.keys.rotated(made[hop.origin], hop.step - hop.origin)
        np.testing.assert_array_equal(found, made[hop.step].residues)


@given(st.sets(st.integers(1, 255), max_size=6), st.sets(st.integers(0, 255), max_size=20))
def test_hops_reach_every_step_with_only_the_keys_that_there_are(others, steps):
    keys, reached = KeySet(frozenset({1, *others}), positions=256), {0}
    for hop in keys.hops(steps):
        assert hop.origin in reached
        assert (hop.step - hop.origin) % 256 in keys.steps
        reached.add(hop.step)
    assert steps <= reached
