"""Inside a worker process: open a record's envelope, and run the cloud stage on the ciphertext."""

import functools
import time
from collections import OrderedDict
from pathlib import Path

from hushfleet import records
from hushfleet.access.abe import envelope
from hushfleet.access.bundles import CloudBundle
from hushfleet.access.pki import certificates
from hushfleet.access.pki.certificates import Identity
from hushfleet.ckks import wire
from hushfleet.ckks.runtime.runner import Program, Runner
from hushfleet.release import Release
from hushfleet.support.errors import AccessDenied, Error, UnknownKey
from hushfleet_cloud.store import Store, tasks

ATTEMPTS = 4
# For each cached release, runners for this many keys. A miss costs a tenth of an evaluation.
CACHED_RELEASES, CACHED_RUNNERS, CACHED_ENVELOPES = 2, 4, 65_536


class Worker:
    def __init__(self, name: str, bundle: CloudBundle, store: Store) -> None:
        self._name, self._bundle, self._store = name, bundle, store
        self._release = functools.lru_cache(CACHED_RELEASES)(self._load_release)
        self._envelope = functools.lru_cache(CACHED_ENVELOPES)(self._open_envelope)

    def answer_next(self) -> bool:
        """Evaluate one stored record. Return False if none was waiting."""
        task = self._store.tasks.claim(self._name)
        if not task or not (record := self._store.history.record(task.record)):
            return False
        began = time.process_time()
        outcome: bytes | str = "it was set aside, having stopped its worker each time"
        if task.attempts <= ATTEMPTS:
            try:
                signer, envelope_key = self._envelope(record.key_id)
                metadata = records.checked_header(record.header, signer).metadata
                request = records.unwrap(metadata, record.body, envelope_key)
                outcome = self._runner(task.release, record.key_id).run(request)
            except AccessDenied:
                outcome = tasks.NO_KEY
            except Error as error:
                outcome = error.fault
        self._store.tasks.finish(task, time.process_time() - began, outcome)
        return True

    def infer(self, device: str, release: int, request: bytes) -> bytes:
        key_id = wire.key_id_of(request)
        if self._store.history.key(key_id, "device").device != device:
            raise UnknownKey(f"key {key_id.hex()} has not been put")
        return self._runner(release, key_id).run(request)

    def _runner(self, release: int, key_id: bytes) -> Runner:
        program, runners = self._release(release)
        runner = runners.pop(key_id, None)
        if runner is None:
            keys = self._store.history.key(key_id, "evaluation").evaluation
            if len(runners) < CACHED_RUNNERS:
                runner = Runner(program, keys)
            else:
                _, runner = runners.popitem(last=False)
                runner.rekey(keys)
        runners[key_id] = runner
        return runner

    def _load_release(self, version: int) -> tuple[Program, OrderedDict[bytes, Runner]]:
        signed = self._store.published.release(version)
        return Program(self._bundle.credentials.from_owner(Release, signed).plan), OrderedDict()

    def _open_envelope(self, key_id: bytes) -> tuple[Identity, bytes]:
        credentials = self._bundle.credentials
        terms = self._store.published.terms(credentials.identity.public_key)
        self._bundle = self._bundle.updated(terms)  # the key may be of a new generation
        row = self._store.history.key(key_id, "certificate", "note")
        signer = certificates.identify(row.certificate, credentials.authority)
        note = records.checked_note(row.note, signer)
        return signer, envelope.unseal_any(note.requests, self._bundle.keys)


_worker: Worker


def start(name: str, bundle: bytes, location: Path | str) -> None:
    global _worker
    _worker = Worker(name, CloudBundle.from_bytes(bundle), Store(location))


def answer_next() -> bool:
    return _worker.answer_next()


def infer(device: str, release: int, request: bytes) -> bytes:
    return _worker.infer(device, release, request)
