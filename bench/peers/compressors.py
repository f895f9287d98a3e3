"""Error-bounded compressors. Each takes float32 [channel, step] and a bound for each channel."""

import numpy as np
import zfpy
import zstandard
from pcodec import ChunkConfig, DeltaSpec, standalone
from pysz import sz, szConfig, szErrorBoundMode

_ZSTD = zstandard.ZstdCompressor(19)
_PCODEC = (ChunkConfig(), ChunkConfig(delta_spec=DeltaSpec.try_consecutive(1)))


def _one_bound(block, bounds):
    """SZ3 and zfp take one bound, so each channel is scaled to the first one's."""
    return np.squeeze(block * (bounds[0] / bounds)[:, None]).astype(np.float32), float(bounds[0])


def _quantised(block, bounds):
    return np.rint(block / (2 * bounds[:, None])).astype(np.int32).ravel()


def sz3(block, bounds):
    config = szConfig()
    config.errorBoundMode = szErrorBoundMode.ABS
    data, config.absErrorBound = _one_bound(block, bounds)
    return len(sz.compress(data, config)[0])


def zfp(block, bounds):
    data, bound = _one_bound(block, bounds)
    return len(zfpy.compress_numpy(data, tolerance=bound))


def pcodec(block, bounds):
    return pcodec_exact(_quantised(block, bounds))


def pcodec_exact(integers):
    return min(len(standalone.simple_compress(integers, config)) for config in _PCODEC)


def delta_zstd(block, bounds):
    levels = _quantised(block, bounds)
    steps = np.diff(levels)
    narrow = steps.astype(np.min_scalar_type(-int(np.abs(steps).max(initial=0)) - 1))
    return len(_ZSTD.compress(levels[:1].tobytes() + narrow.tobytes()))


PEERS = {"SZ3": sz3, "zfp": zfp, "quantise + pcodec": pcodec, "quantise + delta + zstd": delta_zstd}
