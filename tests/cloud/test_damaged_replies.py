"""`read` prints no answer from a reply that was damaged or forged in the cloud's database."""

import math
import subprocess
import sys

import numpy as np
import pytest
import sqlalchemy as sa

from circuits import as_version_1, flipped
from hushfleet.ckks.contract import REPLY_ROOM
from hushfleet.expectation import Expectation
from hushfleet.support.errors import IntegrityError
from hushfleet_cloud.store import Store, tables
from hushfleet_reader.reader import Reader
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


def test_read_names_a_damaged_reply_and_gives_the_devices_answers_in_its_place(history):
    store(history, lambda reply: flipped(reply, 8000))
    command = [sys.executable, "-m", "hushfleet_cli", "read", history.folder / "physio.bundle"]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    assert "the reply is damaged" in done.stderr
    assert "Traceback" not in done.stderr
    rest = len(history.sound) - history.in_first
    printed = [row["by"] for row in json_lines(done.stdout)]
    assert printed == ["device"] * history.in_first + ["cloud"] * rest
    assert history.physio.daily()["windows"].sum() == rest


@pytest.mark.parametrize("forgery", ["swapped", "nudged"])
def test_a_forged_reply_is_refused_and_nothing_more_is_decrypted_under_its_key(history, forgery):
    _, second = history.replies.values()
    store(history, (lambda _: second) if forgery == "swapped" else slightly_damaged_version_1)
    reader = Reader(history.folder / "physio.bundle")
    assert set(reader.answers()["by"]) == {"device"}
    refused, skipped = map(str, reader.unread)
    assert "record 0 is not what its device expected" in refused
    assert "no more are decrypted" in skipped

    store(history, lambda reply: reply)
    assert set(Reader(history.folder / "physio.bundle").answers()["by"]) == {"device"}
    (history.folder / "physio.distrusted").unlink()
    assert set(history.sound["by", "checked"].rows()) == {("cloud", True)}


def test_a_reply_cannot_escape_the_check_under_another_releases_name(history):
    store(history, lambda reply: reply)
    first = history.sound["release"][0]
    history.store.database.run(
        tables.results.update().values(release=history.release_untrained().version)
    )
    try:
        assert set(history.physio.answers()["by"]) == {"device"}
        assert "the owner has not said so" in str(history.physio.unread[0])
    finally:
        history.store.database.run(tables.results.update().values(release=first))


def test_a_sketch_undoes_noise_and_shows_any_larger_change():
    plan, rng = untrained_plan(), np.random.default_rng(0)
    scores = rng.normal(0, 10, (241, 7))
    expectation = Expectation.of(scores, plan)
    assert len(expectation.data) < 900
    first, second = (
        expectation.checked(scores + rng.uniform(-3.7, 3.7, scores.shape) * plan.max_error, plan)
        for _ in range(2)
    )
    assert (first == second).all()
    np.testing.assert_allclose(first, scores, atol=plan.max_error / 4)
    for change in (4.3 * plan.max_error, 8 * plan.max_error, -20):
        moved = scores.copy()
        moved[100, 3] += change
        with pytest.raises(IntegrityError):
            expectation.checked(moved, plan)


def test_sound_version_1_replies_read_as_before(history):
    store(history, as_version_1, as_version_1)
    assert history.physio.answers().equals(history.sound)
    assert not history.physio.unread
