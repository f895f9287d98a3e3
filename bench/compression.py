"""Compression beside four peers.

Models learn from the first half of each data set. Sizes are of the second half, in blocks of 256
steps, with each block's header and checksum. The peers get each channel on its own and, where there
are several, also the whole block in one call. They need `pip install pcodec zfpy pysz`.
"""

from collections import Counter

from harness import Row, at_least, at_most, cpu_ms, main

# isort: split
import numpy as np

from hushfleet.codecs import learning
from hushfleet.codecs.blocks import Codec, Settings
from hushfleet.data.tables import find_tables, read_table
from peers.compressors import PEERS


def numbers(paths, columns=slice(None)):
    tables = map(read_table, paths)
    return np.concatenate([t.numbers(t.frame.columns[columns]) for t in tables], dtype=np.float32)


def cases(data):
    lab = {"grid": numbers([data / "intel_lab/temperature_grid.txt"])}
    for path in sorted(data.glob("intel_lab/mote*.txt.gz")):
        lab[path.name[:6]] = numbers([path], slice(4, 5))
    for bound, target in ((0.1, 2), (0.01, 1.35)):
        for name, rows in lab.items():
            yield f"{name} at {bound}", rows, np.full(rows.shape[1], bound), target
    for name, columns in (("motionsense", slice(6)), ("skab", slice(1, 9))):
        rows = numbers(find_tables(data / name), columns)
        yield f"{name} at 1%", rows, 0.01 * rows.std(0, np.float64), 1.15


def compression(name, rows, bounds, target):
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    columns, blocks = list(map(str, range(len(bounds)))), learning.cut(second)
    drafts = learning.train_side_predictors(
        sample := learning.sample(learning.cut(first)), columns, learning.CODECS
    )
    model = learning.choose_codecs(sample, columns, bounds, drafts).model
    codec = Codec(Settings(tuple(bounds.tolist()), model))
    encoded = [codec.encode(block) for block in blocks]
    decoded = [codec.decode(block) for block in encoded]
    error = np.abs(np.concatenate([block.values for block in decoded]) - second) / bounds
    ratio = second.nbytes / sum(map(len, encoded))
    yield Row(f"{name}: ratio", ratio)
    yield at_most(f"{name}: largest error over the bound", error.max(), 1)
    yield Row(f"{name}: model, bytes", len(model.to_bytes()))
    for winner, count in Counter(block.codec for block in decoded).most_common():
        yield Row(f"{name}: share of blocks won by {winner}", count / len(blocks))
    every = learning.choose_codecs(sample, columns, bounds, drafts, keep_all=True)
    for only in every.bits:
        alone = Codec(Settings(codec.settings.bounds, every.model), only=only)
        size = sum(len(alone.encode(block)) for block in blocks)
        yield Row(f"{name}: ratio, {only} alone", second.nbytes / size)

    layouts = {"by channel": [slice(c, c + 1) for c in range(len(bounds))]}
    if len(bounds) > 1:
        layouts["by block"] = [slice(None)]
    for layout, parts in layouts.items():
        ratios = []
        for peer, size in PEERS.items():
            sizes = (size(block.T[part].copy(), bounds[part]) for block in blocks for part in parts)
            ratios.append(second.nbytes / sum(sizes))
            yield Row(f"{name}: ratio, {peer}, {layout}", ratios[-1])
        yield at_least(f"{name}: times the best peer, {layout}", ratio / max(ratios), target)

    milliseconds = cpu_ms(lambda: [codec.encode(block) for block in blocks], repeats=5)
    yield at_least(f"{name}: encoding, MB/s", second.nbytes / milliseconds / 1e3, 20)


def measure(data):
    if data is None:
        raise SystemExit("Pass --data, a folder that holds intel_lab, motionsense and skab.")
    for case in cases(data):
        yield from compression(*case)


if __name__ == "__main__":
    main(__doc__, measure)
