"""Inside a worker process: open a record's envelope, and run the cloud stage on the ciphertext."""

import functools
import time
from pathlib import Path

from hushfleet import processes, records
from hushfleet.access import abe, certificates
from hushfleet.access.bundles import CloudBundle
from hushfleet.access.certificates import Identity
from hushfleet.ckks.runner import Program, Runner
from hushfleet.errors import Error
from hushfleet.release import Release
from hushfleet_cloud import tables
from hushfleet_cloud.store import Store

CACHED_RELEASES, CACHED_KEYS = 2, 16


class Worker:
    def __init__(self, bundle: CloudBundle, folder: Path) -> None:
        self._bundle, self._store = bundle, Store(folder)
        self._program = functools.lru_cache(CACHED_RELEASES)(self._load_program)
        self._keys = functools.lru_cache(CACHED_KEYS)(self._load_keys)

    def answer(self, number: int) -> None:
        record, began = self._store.record(number), time.process_time()
        outcome: bytes | str
        try:
            signer, envelope_key, runner = self._keys(record.key_id, record.release)
            began = time.process_time()
            label = records.checked_header(record.header, signer).label
            outcome = runner.run(records.unwrap(label, record.body, envelope_key))
        except Error as error:
            outcome = error.fault
        self._store.add_result(number, time.process_time() - began, outcome)

    def _load_program(self, version: int) -> Program:
        signed = self._store.release(version)
        return Program(self._bundle.credentials.from_owner(Release, signed).plan)

    def _load_keys(self, key_id: bytes, version: int) -> tuple[Identity, bytes, Runner]:
        row = self._store.key(key_id, tables.keys.c.evaluation)
        signer = certificates.identify(row.certificate, self._bundle.credentials.authority)
        capsule = records.checked_note(row.note, signer).capsule
        runner = Runner(self._program(version), row.evaluation)
        return signer, abe.decapsulate(capsule, self._bundle.key), runner


_worker: Worker


def start(bundle: bytes, folder: Path) -> None:
    global _worker
    processes.follow_parent()
    _worker = Worker(CloudBundle.from_bytes(bundle), folder)


def answer(number: int) -> None:
    _worker.answer(number)
