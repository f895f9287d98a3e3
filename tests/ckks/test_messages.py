import math
import zlib

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import hushfleet as hf
from circuits import as_version_1, encrypted, head, in_torch, uniform
from hushfleet.ckks import wire
from hushfleet.ckks.ring import bits, modulus_switching
from hushfleet.ckks.ring.parameters import Parameters, next_prime

X = uniform(1, 32, seed=5)


@pytest.fixture(scope="module")
def plan():
    return hf.compile(head(), uniform(64, 32))


@pytest.fixture(scope="module")
def key(plan):
    return hf.SecretKey.generate(plan)


@pytest.fixture(scope="module")
def runner(plan, key):
    return hf.Runner(plan, key.evaluation_keys())


@pytest.fixture(scope="module")
def messages(key, runner):
    request = key.encrypt(X)
    return {"request": request, "reply": runner.run(request), "keys": key.evaluation_keys()}


def test_sizes_are_known_in_advance(plan, messages):
    assert len(messages["request"]) == wire.request_size(plan.contract, 1)
    assert len(messages["reply"]) == wire.reply_size(plan.contract, 1)
    assert len(messages["keys"]) == wire.keys_size(plan.contract)


def test_keys_and_encryptions_are_fresh(plan, key):
    secrets = [hf.SecretKey.generate(plan).to_bytes()[-4100:-4] for _ in range(2)]
    a, b = (np.frombuffer(secret, np.int8) for secret in secrets)
    assert set(a) == {-1, 0, 1}
    assert 0.28 < (a == b).mean() < 0.39
    assert key.encrypt(X)[-1000:] != key.encrypt(X)[-1000:]


def test_a_request_carries_the_noise_that_makes_it_secure(plan, key):
    """Swapping in the seeded part must leave SEAL's error as it was."""
    keyed = key._ring_key(plan.contract.parameters.primes)
    ring = keyed.ring
    message = wire.parse(wire.MessageKind.REQUEST, plan.contract, key.encrypt(np.zeros((1, 32))))
    ciphertext, q = ring.blank(2), ring.primes[0]
    wire.unpack_fresh(message.body, 0, ring.primes, ring.view(ciphertext))
    error = ring.from_ntt(keyed.decrypted(ciphertext)[None])[0, 0].astype(np.int64)
    assert np.where(error > q // 2, error - q, error).std() == pytest.approx(3.2, abs=0.2)
    assert np.mean(ring.view(ciphertext)[:, 0] / q, axis=1) == pytest.approx([0.5, 0.5], abs=0.03)


def test_a_saved_key_decrypts(key, messages):
    found = hf.SecretKey.from_bytes(key.to_bytes()).decrypt(messages["reply"])
    np.testing.assert_allclose(found, in_torch(head(), X), atol=1e-3)
    np.testing.assert_equal(found % key.contract.reply.step, 0)


def test_another_key_is_named_beside_the_right_one(plan, key, runner, messages):
    other = hf.SecretKey.generate(plan)
    with pytest.raises(hf.IntegrityError, match=f"{key.id.hex()}, not {other.id.hex()}"):
        other.decrypt(messages["reply"])
    with pytest.raises(hf.IntegrityError, match=f"{other.id.hex()}, not {key.id.hex()}"):
        runner.run(other.encrypt(X))


def test_a_runner_takes_no_secret_key(plan, key):
    for secret in (key, key.to_bytes()):
        with pytest.raises(hf.Error, match="evaluation keys"):
            hf.Runner(plan, secret)


@pytest.mark.parametrize(
    "x", [X * 9, X * np.nan, X * np.inf, X[0], np.vstack([X, X]), X[:0], X * 1j, "text"]
)
def test_an_input_outside_the_plan_is_refused(key, x):
    with pytest.raises(hf.InputError):
        key.encrypt(x)


def test_a_tensor_that_carries_a_gradient_is_encrypted(key, runner):
    found = key.decrypt(runner.run(key.encrypt(torch.tensor(X, requires_grad=True))))
    np.testing.assert_allclose(found, in_torch(head(), X), atol=1e-3)


def test_weak_parameters_cannot_be_made_or_loaded(plan):
    strong = plan.contract.parameters
    with pytest.raises(hf.InputError, match="weaker than 128-bit"):
        replace(strong, degree=4096)
    with pytest.raises(hf.InputError, match="weaker than 128-bit"):
        msgspec.msgpack.decode(
            msgspec.msgpack.encode(msgspec.to_builtins(strong) | {"degree": 4096}), type=Parameters
        )
    with pytest.raises(hf.InputError, match="cannot be a CKKS prime"):
        Parameters(4096, (8193 * 8193,), None, 128)


@given(st.sampled_from(["request", "reply", "keys"]), st.data())
def test_damaged_bytes_raise_nothing_but_our_errors(plan, key, runner, messages, kind, data):
    sound = messages[kind]
    at = data.draw(st.integers(0, 80) | st.integers(0, len(sound)))
    patch, removed = data.draw(st.binary(max_size=9)), data.draw(st.integers(0, 9))
    damaged = sound[:at] + patch + sound[at + removed :]
    use = {"request": runner.run, "reply": key.decrypt, "keys": lambda k: hf.Runner(plan, k)}[kind]
    try:
        use(damaged)
    except hf.Error:
        assert damaged != sound
    else:
        assert damaged == sound


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("contract lanes", 3),
        ("contract parameters special", None),
        ("contract request scale", math.nan),
        ("contract request spread run", 0),
        ("contract request spread layout steps", 2),
        ("contract request period", 3),
        ("contract request period", 2),
        ("contract request halvings", 1),
        ("contract reply level", 9),
        ("contract reply shape", [5]),
        ("contract reply bits", [0, 0]),
        ("stages", []),
        ("stages 1 route", None),
        ("stages 1 route sheets block", 2**31),
        ("stages 2 level", 9),
        ("contract rotations", [7]),
        ("circuit", b""),
    ],
)
def test_a_plan_that_is_at_odds_with_itself_is_called_damaged(plan, path, value):
    fields = place = msgspec.msgpack.decode(msgspec.msgpack.encode(plan))
    *way, last = (int(name) if name.isdigit() else name for name in path.split())
    for name in way:
        place = place[name]
    place[last] = value
    body = msgspec.msgpack.encode(fields)
    data = b"hushfleet plan v1\n" + body + zlib.crc32(body).to_bytes(4)
    with pytest.raises(hf.IntegrityError, match=r"damaged|not sound"):
        encrypted(hf.Plan.from_bytes(data), X)


def test_a_residue_past_its_prime_is_refused(runner, messages):
    with pytest.raises(hf.IntegrityError, match="exceeds its prime"):
        runner.run(as_version_1(messages["request"])[:-16] + b"\xff" * 16)


def test_a_failed_rekey_leaves_the_old_keys_or_none(plan, key, messages):
    runner = hf.Runner(plan, messages["keys"])
    with pytest.raises(hf.IntegrityError, match="should have"):
        runner.rekey(messages["keys"][:-1])
    found = key.decrypt(runner.run(messages["request"]))
    np.testing.assert_allclose(found, in_torch(head(), X), atol=1e-3)
    with pytest.raises(hf.IntegrityError, match="exceeds its prime"):
        runner.rekey(as_version_1(messages["keys"])[:-16] + b"\xff" * 16)
    with pytest.raises(hf.IntegrityError, match="keys were damaged"):
        runner.run(messages["request"])


@given(st.integers(1, 60), st.integers(1, 40), st.randoms())
def test_bit_packing(width, count, random):
    values = np.array([random.getrandbits(width) for _ in range(count)], np.uint64)
    packed = bits.pack(values, width)
    assert len(packed) == bits.packed_size(count, width)
    np.testing.assert_equal(bits.unpack(packed, count, width), values)


@given(st.integers(8, 100), st.randoms())
def test_fractions_agree_with_exact_arithmetic(width, random):
    primes = [next_prime(4096, size, ()) for size in (60, 41, 23)]
    modulus = math.prod(primes)
    c = random.randrange(modulus)
    fractions = modulus_switching.from_residues(
        np.array([[c % q] for q in primes], np.uint64), primes, width
    )
    assert (int(fractions[0]) - (c << width) // modulus + 2) % 2**width <= 5
    assert modulus_switching.from_limbs(modulus_switching.to_limbs(fractions, width)) == fractions
