"""Checking the replies that no device could, and vouching for them. See `hushfleet.vouchers`."""

import functools
import secrets
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hushfleet import records, vouchers
from hushfleet.access.abe import attributes, kem
from hushfleet.access.pki import certificates
from hushfleet.ckks.runtime.runner import Runner
from hushfleet.release import Release, misfit
from hushfleet.support import files
from hushfleet.support.errors import Error, IntegrityError, Unreachable
from hushfleet.support.formats import Document
from hushfleet.transport import BULK_TIMEOUT_S, Link
from hushfleet.vouchers import Voucher
from hushfleet_owner import release_files
from hushfleet_owner.folder import VOUCHED_FOLDER, Owner
from hushfleet_owner.progress import OnProgress, Update
from hushfleet_protos import verification_pb2 as pb


@dataclass(frozen=True)
class Verified:
    """Replies that the owner has newly vouched for."""

    release: int
    replies: int
    recomputed: int


class _Listed(NamedTuple):
    key_id: bytes
    record: int
    digest: bytes


class _Commitment(Document, frozen=True):
    """What the cloud has listed, and the sample of it that is to be recomputed.

    It is kept until the check ends. Otherwise the cloud could break off whenever a sample met a
    forgery, and so be given another.
    """

    KIND = "commitment"

    until: float
    listed: tuple[_Listed, ...]
    sample: tuple[_Listed, ...]


def verify(owner: Owner, version: int, progress: OnProgress) -> Verified:
    """Have the cloud commit to a release's replies, recompute some, and sign if they match."""
    folder = owner.path / VOUCHED_FOLDER / str(version)
    pending = folder / "pending"
    with owner.link() as cloud:
        owner.sync(cloud)
        if pending.exists():
            commitment = _Commitment.load(pending)
        else:
            commitment = _committed(cloud, version, folder)
            files.write(pending, commitment.to_bytes())
        replies, recomputed = len(commitment.listed), len(commitment.sample)
        if replies:
            progress(Update(f"Checking {recomputed:,} of {replies:,} replies"))
            try:
                _Checker(owner, cloud, release_files.load(owner, version)).check(commitment.sample)
            except IntegrityError as error:
                owner.ledger.record("refuse", f"replies of release {version}", error.fault)
                pending.unlink()
                raise
            _vouch(owner, cloud, version, commitment, folder)
        pending.unlink()
    return Verified(version, replies, recomputed)


def _committed(cloud: Link, version: int, folder: Path) -> _Commitment:
    """Sample only new replies, so that the cloud cannot thin out its forgeries with true ones."""
    vouched = functools.lru_cache(64)(lambda key_id: _vouched_under(folder, key_id))
    until = 0.0
    listed = {}
    new = {}
    for each in cloud.verification.ListReplies(pb.RepliesQuery(release=version)):
        until = each.until
        for record, digest in zip(each.records, each.digests, strict=False):
            listed[digest] = _Listed(each.key_id, record, digest)
            if digest not in vouched(each.key_id):
                new[digest] = listed[digest]
    sample = secrets.SystemRandom().sample([*new.values()], min(len(new), vouchers.SAMPLE))
    return _Commitment(until, tuple(listed.values()), tuple(sorted(sample)))  # sorted by key


def _vouch(owner: Owner, cloud: Link, version: int, commitment: _Commitment, folder: Path) -> None:
    by_key = defaultdict[bytes, set[bytes]](set)
    for reply in commitment.listed:
        by_key[reply.key_id].add(reply.digest)
    signed = []
    for key_id, digests in by_key.items():
        so_far = Voucher(_vouched_under(folder, key_id) | digests)
        files.write(_path_of(folder, key_id), so_far.to_bytes(), replace=True)
        voucher = owner.sign(Voucher(frozenset(digests)))
        signed.append(
            pb.SignedVoucher(
                key_id=key_id, release=version, until=commitment.until, voucher=voucher
            )
        )
    cloud.verification.PutVouchers(iter(signed), timeout=BULK_TIMEOUT_S)
    detail = f"{len(commitment.listed)} replies, of which {len(commitment.sample)} were recomputed"
    owner.ledger.record("vouch", f"release {version}", detail)
    owner.sync(cloud)


def _vouched_under(folder: Path, key_id: bytes) -> frozenset[bytes]:
    path = _path_of(folder, key_id)
    return Voucher.load(path).digests if path.exists() else frozenset()


def _path_of(folder: Path, key_id: bytes) -> Path:
    return folder / records.sha256(key_id)[:16].hex()  # the cloud chose the id's length


class _Checker:
    """Does what a worker of the cloud does, with the same keys and no more."""

    def __init__(self, owner: Owner, cloud: Link, release: Release) -> None:
        self._owner = owner
        self._cloud = cloud
        self._release = release
        self._keys: list[kem.Key] = [
            generation.issue([attributes.COMPUTE]) for generation in owner.ledger.generations
        ]
        self._runner: Runner | None = None
        self._loaded = b""  # the digest of its keys
        self._opener = functools.lru_cache(1)(lambda wrapped: wrapped.open_requests(self._keys))
        self._made_under = functools.cache(functools.partial(release_files.load, owner))

    def check(self, sample: Iterable[_Listed]) -> None:
        """Raise unless evaluating each record gives the reply that the cloud has committed to."""
        for reply in sample:
            self._check_one(reply)

    def _check_one(self, reply: _Listed) -> None:
        try:
            with self._cloud.translating():
                recomputed = self._recomputed(reply)
            if recomputed != reply.digest:
                raise IntegrityError("evaluating it again gives another reply")
        except Unreachable:
            raise
        except Error as error:
            raise IntegrityError(
                f"no reply is vouched for, since record {reply.record} fails: {error.fault}",
                "The cloud may be breached. Rule out first that the record was just erased, or "
                "that the cloud has another version of Hushfleet, or another kind of processor. "
                "Once it is sound, release the model again, and re-score.",
            ) from None

    def _recomputed(self, listed: _Listed) -> bytes:
        stored = self._cloud.verification.GetRequest(
            pb.RecordNumber(number=listed.record), timeout=BULK_TIMEOUT_S
        )
        signer = certificates.identify(stored.certificate, self._owner.keys.authority)
        wrapped = records.checked_note(stored.note, signer)
        metadata = records.checked_header(stored.header, signer, stored.body).metadata
        if not listed.key_id == wrapped.key_id == metadata.key_id:
            raise IntegrityError("it is listed under another key")
        if reason := misfit(self._release, self._made_under(metadata.release)):
            raise IntegrityError(f"release {self._release.version} is not for it, since {reason}")
        request = records.unwrap(metadata, stored.body, self._opener(wrapped))
        reply = self._runner_for(wrapped).run(request)
        return vouchers.reply_digest(
            self._release.version, wrapped.evaluation_digest, stored.header, reply
        )

    def _runner_for(self, wrapped: records.WrappedKeys) -> Runner:
        if self._runner and self._loaded == wrapped.evaluation_digest:
            return self._runner
        chunks = self._cloud.verification.GetEvaluationKeys(
            pb.KeyId(id=wrapped.key_id), timeout=BULK_TIMEOUT_S
        )
        keys = b"".join(chunk.data for chunk in chunks)
        if records.sha256(keys) != wrapped.evaluation_digest:
            raise IntegrityError("its evaluation keys are not those that its device signed")
        if self._runner:
            self._runner.rekey(keys)
        else:
            self._runner = Runner(self._release.plan, keys)
        self._loaded = wrapped.evaluation_digest
        return self._runner
