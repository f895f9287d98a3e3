"""`read` prints no answer from a reply that was damaged in the cloud's database."""

import math
import subprocess
import sys

import pytest
import sqlalchemy as sa

from circuits import as_version_1, flipped
from hushfleet.ckks.contract import REPLY_ROOM
from hushfleet_cloud.store import Store, tables
from support import Fleet, json_lines, untrained_plan, write_site


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A fleet whose one device has two answered records."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        made = fleet.release_untrained()
        rows = made.windows_per_request * made.job_config.data.hop // 2
        write_site(fleet.folder / "site", seed=0, rows=rows)
        fleet.enroll("pi", source={"files": ["site"]})
        fleet.physio = fleet.grant("physio", "role:physio", "site:test")
        fleet.replay("pi")
        fleet.sound, fleet.store = fleet.physio.answers(), Store(fleet.data)
        with fleet.store.database.engine.connect() as database:
            results = sa.select(tables.results.c.record, tables.results.c.reply)
            # Records may arrive in either order.
            in_order = results.join(tables.records).order_by(tables.records.c.sequence)
            fleet.replies = dict(database.execute(in_order).all())
        assert len(fleet.replies) == 2
        fleet.in_first = made.windows_per_request
        yield fleet


def store(history, first, second=lambda reply: reply):
    """Pass each of the two sound replies through a function, and store what comes out."""
    for (record, reply), change in zip(history.replies.items(), (first, second), strict=True):
        row = tables.results.update().where(tables.results.c.record == record)
        history.store.database.run(row.values(reply=change(reply)))


def slightly_damaged_version_1(reply):
    """Flip the bit of the first coefficient that moves every score by 0.05 to 0.1."""
    contract = untrained_plan().contract
    width = contract.reply.bits[0]
    unit = REPLY_ROOM * contract.capacity / 2**width
    return flipped(as_version_1(reply), 8 * 42 + math.ceil(math.log2(0.05 / unit)))


@pytest.mark.parametrize("damage", [lambda r: flipped(r, 8000), slightly_damaged_version_1])
def test_read_names_a_damaged_reply_and_prints_the_rest(history, damage):
    store(history, damage)
    command = [sys.executable, "-m", "hushfleet_cli", "read", history.folder / "physio.bundle"]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    assert "the reply is damaged" in done.stderr
    assert "Traceback" not in done.stderr
    printed = [row["window"] for row in json_lines(done.stdout)]
    assert printed == history.sound["window"][history.in_first :].to_list()


def test_a_summary_leaves_out_a_damaged_version_1_reply(history):
    store(history, slightly_damaged_version_1)
    windows = history.physio.daily()["windows"].sum()
    assert windows == len(history.sound) - history.in_first
    assert "the reply is damaged" in str(history.physio.unread[-1])


def test_sound_version_1_replies_read_as_before(history):
    store(history, as_version_1, as_version_1)
    assert history.physio.answers().equals(history.sound)
    assert not history.physio.unread
