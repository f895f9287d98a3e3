"""`models.record`, packed by hand on OpenFHE: python record_with_openfhe.py ARRAYS.npz

It gets the same circuit as ours: folded linear layers, a residual path at no extra depth, hoisted
baby steps through the channels that layers share, and no more primes than each step needs.
It is timed under several parameters, and the quickest that keeps the error counts.
"""

import json
import statistics
import sys
import time

import numpy as np
import openfhe as fhe

CHANNELS, STEPS, TOWERS = 16, 256, 6
MAX_ERROR = 0.01
# The bits of the first prime and of the scale, and the digits. The first fits a ring of 8192.
PARAMETERS = (31, 25, 6), (45, 34, 2)
ARRAYS = np.load(sys.argv[1])


def layer(name):
    """[output, input, tap] and the bias. A depthwise layer is written out in full."""
    weight = ARRAYS[f"{name}.weight"].astype(float)
    if weight.shape[1] == 1:
        weight = weight * np.eye(CHANNELS)[..., None]
    return weight, ARRAYS[f"{name}.bias"].astype(float)


def folded(weight, pointwise):
    return np.einsum("oik,ij->ojk", weight, pointwise[..., 0])


class Server:
    def __init__(self, first_bits, scale_bits, digits):
        params = fhe.CCParamsCKKSRNS()
        params.SetSecurityLevel(fhe.HEStd_128_classic)
        params.SetMultiplicativeDepth(TOWERS - 1)
        params.SetFirstModSize(first_bits)
        params.SetScalingModSize(scale_bits)
        params.SetScalingTechnique(fhe.FLEXIBLEAUTO)
        params.SetNumLargeDigits(digits)
        params.SetBatchSize(CHANNELS * STEPS)
        fhe.ClearEvalMultKeys()
        self.cc = cc = fhe.GenCryptoContext(params)
        for feature in (fhe.PKE, fhe.KEYSWITCH, fhe.LEVELEDSHE):
            cc.Enable(feature)
        self.key = cc.KeyGen().secretKey
        cc.EvalMultKeyGen(self.key)
        cc.EvalRotateKeyGen(self.key, [1, 2, 3, 4, *range(STEPS, CHANNELS * STEPS, STEPS)])

        names = "0.linear", "0.inner", "0.outer", "1.linear", "1.inner", "1.outer", "2"
        (l1, bl1), (i1, bi1), (o1, bo1), (l2, bl2), (i2, bi2), (o2, bo2), (f, bf) = map(
            layer, names
        )
        linear = np.einsum("oi,ijk->ojk", f[..., 0], l2)
        self.inner1 = self.diagonals([i1], 16, 0), self.by_channel(bi1, 0, degree=2)
        # A value that skips a level keeps its scale, so weights make up the difference.
        scale = cc.GetScalingFactorReal
        gain = scale(2) / scale(1)
        self.carry = [self.by_channel(gain * l1[..., k].diagonal(), 0) for k in range(4)]
        self.carry_bias = self.by_channel(gain * (bl1 + bo1), 0, degree=2)
        self.inner2 = self.diagonals([i2, folded(i2, o1)], 16, 2), self.by_channel(bi2, 2, degree=2)
        gain = scale(4) / scale(2)
        last = [gain * linear, gain * folded(linear, o1), folded(f, o2)]
        bias = np.pad(f[..., 0] @ (bl2 + bo2) + bf, (0, 9))
        self.last = self.diagonals(last, 8, 4), self.by_channel(bias, 4, degree=2)

    def by_channel(self, values, level, degree=1):
        return self.cc.MakeCKKSPackedPlaintext(np.repeat(values, STEPS).tolist(), degree, level)

    def diagonals(self, weights, count, level):
        """[tap][source and baby step]. Weights are the same at every step, so taps move nothing."""
        row = np.arange(CHANNELS)
        padded = [np.pad(w, ((0, count - len(w)), (0, 0), (0, 0))) for w in weights]
        return [
            [
                self.by_channel(w[row % count, (row + baby) % CHANNELS, tap], level)
                for w in padded
                if tap < w.shape[2]
                for baby in range(count)
            ]
            for tap in range(4)
        ]

    def rotations(self, x, steps):
        cc = self.cc
        hoisted, order = cc.EvalFastRotationPrecompute(x), 2 * cc.GetRingDimension()
        return [cc.EvalFastRotation(x, step, order, hoisted) if step else x for step in steps]

    def dot(self, ciphertexts, weights):
        total, *rest = map(self.cc.EvalMult, ciphertexts, weights)
        for term in rest:
            self.cc.EvalAddInPlace(total, term)
        return total

    def convolve(self, babies, taps, dilation):
        total = self.dot(babies, taps[-1])
        for weights in taps[-2::-1]:
            total = self.cc.EvalAdd(self.dot(babies, weights), self.cc.EvalRotate(total, dilation))
        return total

    def squared(self, babies, layer, dilation, towers):
        cc, (taps, bias) = self.cc, layer
        hidden = cc.Compress(cc.EvalAdd(self.convolve(babies, taps, dilation), bias), towers + 1)
        return cc.Compress(cc.EvalSquare(hidden), towers)

    def serve(self, request):
        cc, channels = self.cc, range(0, CHANNELS * STEPS, STEPS)
        x = self.rotations(
            fhe.DeserializeCiphertextString(request, fhe.BINARY), [*channels, 1, 2, 3]
        )
        first = self.squared(x[:16], self.inner1, 1, towers=4)
        carry = cc.Compress(cc.EvalAdd(self.dot([x[0], *x[16:]], self.carry), self.carry_bias), 4)
        carry.SetScalingFactor(first.GetScalingFactor())
        babies = [*self.rotations(carry, channels), *self.rotations(first, channels)]
        second = self.squared(babies, self.inner2, 4, towers=2)
        babies = [cc.Compress(baby, 2) for baby in babies[:8] + babies[16:24]]
        for baby in babies:
            baby.SetScalingFactor(second.GetScalingFactor())
        y = self.convolve(babies + self.rotations(second, channels[:8]), self.last[0], 4)
        y = cc.EvalAdd(cc.EvalAdd(y, cc.EvalRotate(y, 8 * STEPS)), self.last[1])
        return fhe.Serialize(cc.Compress(y, 1), fhe.BINARY)


def measure(parameters):
    server = Server(*parameters)
    cc, expected = server.cc, ARRAYS["y"]
    plain = cc.MakeCKKSPackedPlaintext(ARRAYS["x"].ravel().tolist())
    request, times = fhe.Serialize(cc.Encrypt(server.key, plain), fhe.BINARY), []
    for _ in range(3):
        start = time.process_time()
        reply = server.serve(request)
        times.append(time.process_time() - start)
    plain = cc.Decrypt(fhe.DeserializeCiphertextString(reply, fhe.BINARY), server.key)
    y = np.reshape(plain.GetRealPackedValue(), (CHANNELS, STEPS))
    return {
        "degree": cc.GetRingDimension(),
        "server_ms": statistics.median(times) * 1e3,
        "request_bytes": len(request),
        "reply_bytes": len(reply),
        "error": float(np.abs(y[: len(expected), : expected.shape[1]] - expected).max()),
    }


rows = [row for row in map(measure, PARAMETERS) if row["error"] <= MAX_ERROR]
print(json.dumps(min(rows, key=lambda row: row["server_ms"])))
