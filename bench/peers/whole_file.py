"""What one would write instead of `hushfleet compress`: python whole_file.py PEER CSV BOUND OUT."""

import sys
from pathlib import Path


def zstd(path, bound):
    """Lossless, on the text."""
    import zstandard

    return zstandard.compress(path.read_bytes())


def parquet(path, bound):
    """Polars alone, with values rounded to the bound."""
    import io

    import polars as pl

    frame, file = pl.read_csv(path, try_parse_dates=True), io.BytesIO()
    levels = (pl.col(pl.Float64) / (2 * bound)).round().cast(pl.Int32)
    frame.with_columns(levels).write_parquet(file)
    return file.getvalue()


def pcodec(path, bound):
    """Each column in one call, with a bitmap of its missing values."""
    import numpy as np
    import polars as pl
    import zstandard
    from pcodec import ChunkConfig, standalone

    parts = []
    for column in pl.read_csv(path, try_parse_dates=True):
        if column.dtype == pl.String:
            parts.append(zstandard.compress(column.str.join("\n")[0].encode()))
            continue
        parts.append(zstandard.compress(np.packbits(column.is_null().to_numpy()).tobytes()))
        levels = (column / (2 * bound)).round() if column.dtype.is_float() else column
        levels = levels.cast(pl.Int64).fill_null(strategy="forward").fill_null(0)
        parts.append(standalone.simple_compress(levels.to_numpy(), ChunkConfig()))
    return b"".join(parts)


PEERS = {"zstd": zstd, "Polars, Parquet": parquet, "Polars, pcodec": pcodec}

if __name__ == "__main__":
    peer, source, bound, out = sys.argv[1:]
    Path(out).write_bytes(PEERS[peer](Path(source), float(bound)))
