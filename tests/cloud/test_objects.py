"""Ciphertext in a real S3 store."""

import contextlib
import os
import threading
import time
from unittest import mock

import pytest
import sqlalchemy as sa

import hushfleet as hf
from hushfleet.records import RecordKind
from hushfleet.support.errors import Unreachable
from hushfleet_cloud.store import Store, backup, objects, tables
from hushfleet_cloud.store.bucket import Bucket, BucketOutage
from hushfleet_cloud.store.coordination import Lease
from hushfleet_cloud.store.tasks import queue_statement
from hushfleet_owner import changes
from servers import objects_in
from simulated import Device, SkippingClock
from stocked import KEY_ID, Stocked, selected
from support import Fleet

FIRST_RECORD = sa.select(*tables.records.c["id", "release"]).filter_by(id=1)
KEYS, BODY, REPLY, REPORT = (bytes([n]) * (20_000 + n) for n in range(4))


@pytest.fixture
def stocked(location, minio):
    """Two answered requests and a report. Its `url` is the object store's."""
    url, clock = minio.new_prefix(), SkippingClock()
    stocked = Stocked(location, clock, url, KEYS)
    stocked.url, stocked.clock = url, clock
    stocked.add(2, BODY)
    stocked.add(1, REPORT, RecordKind.REPORT)
    stocked.answer(REPLY)
    return stocked


def sizes(url):
    return sorted(size for name, size in objects_in(url).items() if name != objects.MARKER)


def assert_whole(store):
    assert store.keys.evaluation_keys(KEY_ID) == KEYS
    assert store.history.record(1).body == BODY
    assert [record.contents for record in selected(store)] == [REPLY] * 2
    assert [record.contents for record in selected(store, RecordKind.REPORT)] == [REPORT]


EVERYTHING = sorted(map(len, [KEYS, BODY, BODY, REPLY, REPLY]))


def test_all_but_reports_is_in_objects_until_it_expires_or_is_erased(stocked):
    store = stocked.store
    assert_whole(store)
    assert sizes(stocked.url) == EVERYTHING
    assert store.database.value(
        sa.select(sa.func.sum(sa.func.length(tables.records.c.body)))
    ) == len(REPORT)

    stocked.clock.skip(100)
    stocked.add(1, BODY)
    assert store.history.expire(before=stocked.clock.now() - 50) == 3
    store.objects.sweep()
    assert sizes(stocked.url) == [len(KEYS), len(BODY)]
    assert store.history.erase("pi", store.history.now(), action=1) == 1
    assert sizes(stocked.url) == []


def test_an_object_whose_row_never_came_is_swept_and_can_then_get_none(stocked):
    store = stocked.store
    orphan = store.objects.place(tables.records, BODY)
    store.objects.sweep()
    assert orphan.object in objects_in(stocked.url)
    stocked.clock.skip(objects.ORPHAN_AFTER_S + 1)
    store.objects.sweep()
    assert sizes(stocked.url) == EVERYTHING
    with (
        mock.patch.object(store.objects, "place", return_value=orphan),
        pytest.raises(BucketOutage),
    ):
        stocked.add(1, BODY)
    assert_whole(store)


def test_a_backup_moves_a_store_out_of_objects_and_into_others(stocked, minio, tmp_path):
    backup.back_up(stocked.store, tmp_path / "first")
    backup.restore(tmp_path / "first", embedded := Store(tmp_path / "embedded"))
    embedded.prepare(b"authority")
    assert_whole(embedded)

    backup.back_up(embedded, tmp_path / "second")
    with pytest.raises(hf.InputError, match="already holds data"):
        backup.restore(tmp_path / "second", Store(tmp_path / "moved", objects=stocked.url))
    url = minio.new_prefix()
    backup.restore(tmp_path / "second", moved := Store(tmp_path / "moved", objects=url))
    moved.prepare(b"authority")
    assert_whole(moved)
    assert sizes(url) == EVERYTHING


def test_an_erasure_during_a_backup_leaves_it_whole_and_is_finished_after(stocked, tmp_path):
    store, read_all = stocked.store, stocked.store.objects.read_all

    def erasing_first(values):
        assert store.coordination.is_held(Lease.BACKUP)
        store.history.erase("pi", store.history.now(), action=1)
        return read_all(values)

    with mock.patch.object(store.objects, "read_all", erasing_first):
        backup.back_up(store, tmp_path / "copy" / "cloud.sqlite")
    assert_whole(Store(tmp_path / "copy"))
    store.objects.sweep()
    assert (sizes(stocked.url), selected(store)) == ([], [])


def test_a_database_and_its_objects_are_not_parted(stocked, location, minio, tmp_path):
    for store, fault in (
        (Store(location), "Pass that store as --objects"),
        (Store(location, objects=minio.new_prefix()), "does not hold the objects"),
        (Store(tmp_path / "new", objects=stocked.url), "does not hold the objects"),
    ):
        with pytest.raises(hf.InputError, match=fault):
            store.prepare(b"authority")
    with pytest.raises(hf.InputError, match="Pass that store as --objects"):
        backup.back_up(Store(location), tmp_path / "backup")
    assert not (tmp_path / "backup").exists()


def test_a_lost_object_is_named_but_a_store_that_is_empty_has_lost_nothing(stocked):
    bucket = Bucket(stocked.url)
    bucket.delete([next(name for name in objects_in(stocked.url) if "results" in name)])
    failures = {record.failure and record.failure.explanation for record in selected(stocked.store)}
    assert failures == {None, objects.MISSING}
    bucket.delete([objects.MARKER])
    with pytest.raises(BucketOutage):
        selected(stocked.store)


def test_no_client_is_made_without_an_endpoint_and_keys():
    with mock.patch("obstore.store.S3Store") as client, mock.patch.dict(os.environ, clear=True):
        for url in ("s3://bucket", "http://127.0.0.1:1", "http://me:secret@127.0.0.1:1/bucket"):
            with pytest.raises(hf.InputError, match="URL is https://HOST") as caught:
                Bucket(url)
            assert "secret" not in str(caught.value)
        with pytest.raises(hf.InputError, match="Set AWS_ACCESS_KEY_ID"):
            Bucket("http://127.0.0.1:1/bucket")
    client.assert_not_called()


def test_a_store_that_is_killed_under_load_loses_nothing_and_fails_no_record(minio, tmp_path):
    url, acknowledged = minio.new_prefix(), []
    with Fleet(tmp_path, objects=url) as fleet:
        release = fleet.release_untrained()
        devices = [Device(fleet.enroll(f"pi{n}"), release) for n in range(2)]
        store = Store(fleet.data, objects=url)

        def deliver(device):
            for record in [device.seal() for _ in range(5)]:
                for _ in range(1000):
                    with contextlib.suppress(Unreachable):
                        acknowledged.append(device.send(record))
                        break
                    time.sleep(0.1)

        threads = [threading.Thread(target=deliver, args=[device]) for device in devices]
        [thread.start() for thread in threads]
        fleet.wait(lambda: len(acknowledged) >= 2, "some load", 120)
        minio.kill()
        try:
            store.database.run(queue_statement(store.database, FIRST_RECORD))  # if it is done
            fleet.wait(lambda: "must wait for the store" in fleet.log("cloud"), "a worker", 120)
            attempts = sa.select(sa.func.max(tables.tasks.c.attempts))
            fleet.wait(lambda: store.database.value(attempts) == 0, "a try not to count", 120)
        finally:
            minio.start()
        [thread.join() for thread in threads]
        fleet.settle()
        physio = fleet.grant("physio", "role:physio", "site:test")
        answers = physio.answers().filter(by="cloud")
        assert (answers["window"].to_list(), physio.unread) == (list(range(15)) * 2, [])

        assert changes.erase(fleet.owner, "pi0") + changes.erase(fleet.owner, "pi1") == 10
        (later := SkippingClock()).skip(objects.ORPHAN_AFTER_S + 1)
        Store(fleet.data, later, url).objects.sweep()
        assert sizes(url) == []
