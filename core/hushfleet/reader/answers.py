"""Decrypting replies. Until the stream has ended, no step's time depends on a decrypted value."""

from dataclasses import dataclass

from hushfleet import records
from hushfleet.arrays import Floats
from hushfleet.errors import Error
from hushfleet.reader.session import Sequences, Session
from hushfleet.release import Release
from hushfleet_protos.reading_pb2 import ReadQuery


@dataclass(frozen=True)
class Batch:
    """The windows of one record."""

    label: records.Label
    release: Release  # whose cloud stage answered
    finished: float
    scores: Floats  # [window, class]
    sidecar: records.Sidecar


@dataclass(frozen=True)
class DayTotal:
    device: str
    day: int
    release: Release
    windows: int
    scores: Floats  # [class], summed over the windows


def fetch(session: Session, query: ReadQuery) -> list[Batch]:
    batches, sequences = [], Sequences()
    for period, item in session.opened(session.cloud.reading.Read(query)):
        result = item.result
        try:
            header = period.header(result, records.Kind.LATENTS)
            sequences.add(label := header.label)
            if not result.contents:
                cause = result.failure or "it is waiting, or this release has not scored it"
                raise Error(f"record {label.sequence} has no answer: {cause}")
            made = session.release(result.release)
            scores = period.key.decrypt(result.contents)[0].T[: label.windows]
            sidecar = records.Sidecar.opened(header, period.secret)
            batches.append(Batch(label, made, result.finished, scores, sidecar))
        except Error as error:
            session.note(period.signer.name, error)
    if not query.HasField("finished_after"):
        session.unread += sequences.gaps(from_the_start=not query.HasField("start"))
    return batches


def fetch_totals(session: Session, query: ReadQuery) -> list[DayTotal]:
    totals = []
    for period, item in session.opened(session.cloud.reading.Summarise(query)):
        device, part = period.signer.name, item.sum
        try:
            made = session.release(part.release)
            scores = period.key.decrypt(part.reply)[0].T[: part.windows]
            totals.append(
                DayTotal(device, part.day, made, len(scores) * part.records, scores.sum(0))
            )
        except Error as error:
            session.note(device, error)
    return totals
