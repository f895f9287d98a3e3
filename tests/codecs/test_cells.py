import numpy as np
import pytest

from hushfleet.codecs.cells import Packer, Unpacker, suggest_interval


def sent(sizes, cell_bytes=100):
    """The blocks, and their cells, with a dummy now and then."""
    rng, packer, cells = np.random.default_rng(0), Packer(cell_bytes), []
    blocks = [rng.bytes(size) for size in sizes]
    for index, block in enumerate(blocks):
        packer.add(block)
        while index % 9 == 0 and not packer.idle:
            cells += [packer.cell(), packer.cell()]
    while not packer.idle:
        cells.append(packer.cell())
    assert (packer.block_bytes, packer.padded_bytes) == (sum(sizes), sum(map(len, cells)))
    return blocks, cells


def test_blocks_of_every_length_come_back_from_cells_of_one():
    blocks, cells = sent(range(1, 300))
    assert set(map(len, cells)) == {100}
    assert list(Unpacker().blocks(cells)) == blocks
    assert list(Unpacker().blocks(cell for cell in cells for _ in range(2))) == blocks


def test_a_lost_cell_costs_only_the_blocks_that_touched_it():
    blocks, cells = sent([60, 250, 70, 55] * 6)
    for lost in range(1, len(cells) - 1):
        unpacker = Unpacker()
        found = list(unpacker.blocks(cells[:lost] + cells[lost + 1 :]))
        assert found == [block for block in blocks if block in found]
        assert len(found) >= len(blocks) - 3
        assert unpacker.breaks == 1


def test_a_restart_does_not_finish_another_block():
    before, after = Packer(64), Packer(64)
    before.add(b"a" * 80)
    after.add(b"b")
    assert list(Unpacker().blocks([before.cell(), after.cell()])) == [b"b"]


def test_a_full_backlog_drops_the_oldest():
    packer = Packer(backlog_bytes=25)
    for letter in b"abcd":
        packer.add(bytes([letter]) * 10)
    assert list(Unpacker().blocks([packer.cell()])) == [b"c" * 10, b"d" * 10]
    assert packer.dropped_blocks == 2


@pytest.mark.parametrize(("slower", "in_time"), [(1, True), (1.3, False)])
def test_the_suggested_rate_is_just_enough_for_a_burst(slower, in_time):
    sizes = [50] * 300 + [900] * 100 + [50] * 300
    interval = slower * suggest_interval(sizes, block_seconds=5, max_delay=120, cell_bytes=512)
    packer, unpacker, added, delays = Packer(512), Unpacker(), 0, []
    for now in np.arange(0, 5000, interval):
        while added < len(sizes) and 5 * added <= now:
            packer.add(bytes(sizes[added]))
            added += 1
        for _ in unpacker.blocks([packer.cell()]):
            delays.append(now - 5 * len(delays))
    assert len(delays) == len(sizes)
    assert (max(delays) <= 120) == in_time
