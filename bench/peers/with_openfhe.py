"""The reference head, packed by hand on OpenFHE: hoisted diagonals, or a ciphertext a feature."""

import tempfile
from pathlib import Path

import numpy as np
import openfhe as fhe
from reference import B1, B2, W1, W2, measure


class Session:
    def __init__(self, slots):
        params = fhe.CCParamsCKKSRNS()
        params.SetSecurityLevel(fhe.HEStd_128_classic)
        params.SetMultiplicativeDepth(3)
        params.SetFirstModSize(45)
        params.SetScalingModSize(37)
        params.SetScalingTechnique(fhe.FLEXIBLEAUTO)
        params.SetNumLargeDigits(4)
        params.SetBatchSize(slots)
        fhe.ClearEvalMultKeys()
        self.cc = fhe.GenCryptoContext(params)
        for feature in (fhe.PKE, fhe.KEYSWITCH, fhe.LEVELEDSHE, fhe.ADVANCEDSHE):
            self.cc.Enable(feature)
        self.key = self.cc.KeyGen().secretKey
        self.cc.EvalMultKeyGen(self.key)

    def plain(self, values, level=0, degree=1):
        return self.cc.MakeCKKSPackedPlaintext(np.asarray(values).tolist(), degree, level)

    def encrypt(self, values):
        return fhe.Serialize(self.cc.Encrypt(self.key, self.plain(values)), fhe.BINARY)

    def reply(self, ciphertext):
        return fhe.Serialize(self.cc.Compress(ciphertext, 1), fhe.BINARY)

    def decrypt(self, data, count):
        plain = self.cc.Decrypt(load(data), self.key)
        plain.SetLength(count)
        return plain.GetRealPackedValue()

    def dot(self, ciphertexts, weights):
        total, *rest = map(self.cc.EvalMult, ciphertexts, weights)
        for term in rest:
            self.cc.EvalAddInPlace(total, term)
        return total


def load(data):
    return fhe.DeserializeCiphertextString(data, fhe.BINARY)


def saved_size(save):
    with tempfile.NamedTemporaryFile() as file:
        save(file.name, fhe.BINARY)
        return Path(file.name).stat().st_size


def one_sample():
    s = Session(64)
    cc, i = s.cc, np.arange(64)
    cc.EvalRotateKeyGen(s.key, [1, 2, 3, 4, 5, 6, 7, 8, 16, 32])

    def diagonals(w, giant, baby, level):
        rows, columns = w.shape
        return [
            [s.plain(np.roll(w[i % rows, (i + g + b) % columns], g), level) for b in range(baby)]
            for g in range(0, giant * baby, baby)
        ]

    first, second = diagonals(W1, 4, 8, 0), diagonals(np.pad(W2, ((0, 2), (0, 0))), 2, 4, 2)
    bias1, bias2 = s.plain(B1, 0, 2), s.plain(np.tile(np.pad(B2, (0, 2)), 8), 2, 2)

    def multiply(x, matrix):
        baby, hoisted = len(matrix[0]), cc.EvalFastRotationPrecompute(x)
        order = 2 * cc.GetRingDimension()
        rotated = [x] + [cc.EvalFastRotation(x, b, order, hoisted) for b in range(1, baby)]
        total = s.dot(rotated, matrix[-1])
        for row in matrix[-2::-1]:
            total = cc.EvalAdd(s.dot(rotated, row), cc.EvalRotate(total, baby))
        return total

    def serve(request):
        hidden = cc.EvalSquare(cc.EvalAdd(multiply(load(request[0]), first), bias1))
        y = multiply(cc.Compress(hidden, 2), second)
        for step in (8, 16, 32):
            y = cc.EvalAdd(y, cc.EvalRotate(y, step))
        return [s.reply(cc.EvalAdd(y, bias2))]

    measure(
        "openfhe",
        1,
        lambda x: [s.encrypt(np.tile(x[0], 2))],
        serve,
        lambda reply: [s.decrypt(reply[0], 6)],
        saved_size(cc.SerializeEvalMultKey) + saved_size(cc.SerializeEvalAutomorphismKey),
    )


def full_batch():
    s = Session(4096)
    cc = s.cc

    def serve(request):
        x, hidden = [load(data) for data in request], []
        for row, bias in zip(W1.tolist(), B1.tolist(), strict=True):
            h = cc.Compress(cc.EvalAdd(s.dot(x, row), bias), 3)
            hidden.append(cc.Compress(cc.EvalMultNoRelin(h, h), 2))
        return [
            s.reply(cc.EvalAdd(cc.Relinearize(s.dot(hidden, row)), bias))
            for row, bias in zip(W2.tolist(), B2.tolist(), strict=True)
        ]

    measure(
        "openfhe",
        4096,
        lambda x: [s.encrypt(column) for column in x.T],
        serve,
        lambda reply: np.transpose([s.decrypt(data, 4096) for data in reply]),
        saved_size(cc.SerializeEvalMultKey),
    )


one_sample()
full_batch()
