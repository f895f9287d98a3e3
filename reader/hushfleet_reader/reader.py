"""`hf.Reader`: what a reader's key opens, as Polars data frames."""

import contextlib
import logging
import queue
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from hushfleet import release
from hushfleet.access.bundles import ReaderBundle
from hushfleet.access.pki.credentials import Address
from hushfleet.release import Release
from hushfleet.support import files
from hushfleet.support.errors import AccessDenied, Error, InputError, Unreachable
from hushfleet.transport import CALL_TIMEOUT_S, Link, fetch_release, wide_mutual_tls
from hushfleet_protos.members_pb2 import TermsQuery
from hushfleet_protos.reading_pb2 import ReadQuery, StatusQuery
from hushfleet_reader import answers
from hushfleet_reader.download import Download, Unread
from hushfleet_reader.sequences import Sequences

FOLLOW_S = 2.0
# Workers finish out of order, so a gap is reported once it has lasted this many looks.
_GAP_LOOKS = 15

log = logging.getLogger(__name__)


class Reader:
    """Reads with a bundle from `hushfleet grant`, and keeps that file's keys up to date.

    Times without a zone are UTC. After each call, `unread` lists what was denied, missing or
    unsound. If the key opens nothing that was asked for, the call raises AccessDenied.
    """

    def __init__(self, bundle: Path | str, *, cloud: str | None = None) -> None:
        self._path, self._bundle = Path(bundle), ReaderBundle.load(bundle)
        self._address = Address.parse(cloud) if cloud else None
        self._releases: dict[int, Release] = {}  # a version never changes
        self.unread: list[Unread] = []

    def answers(
        self,
        devices: Sequence[str] = (),
        start: datetime | None = None,
        end: datetime | None = None,
        release: int | None = None,
    ) -> pl.DataFrame:
        """A row for each window from `start` up to `end`, by the newest release that scored it."""
        download = self.download(query(devices, start, end, release))
        return self.checked(answers.by_window(download), download)

    def daily(
        self,
        devices: Sequence[str] = (),
        start: datetime | None = None,
        end: datetime | None = None,
        release: int | None = None,
    ) -> pl.DataFrame:
        """Mean scores for each device, UTC day and release. The cloud does most of the adding."""
        download = self.download(query(devices, start, end, release), summed=True)
        return self.checked(answers.by_day(download), download)

    def signal(
        self,
        devices: Sequence[str] = (),
        start: datetime | None = None,
        end: datetime | None = None,
    ) -> pl.DataFrame:
        """The archived readings, each within the error that its device was set to."""
        from hushfleet_reader import signal  # the codec takes a moment to load

        download = self.download(query(devices, start, end, signal=True))
        return self.checked(signal.by_row(download), download)

    def follow(
        self, devices: Sequence[str] = (), start: datetime | None = None
    ) -> Iterator[pl.DataFrame]:
        """The answers so far, and then new ones as they come. It waits out a cloud that is away."""
        asked, sequences, ages = query(devices, start), Sequences(), Counter[str]()
        first, stop = self.download(asked), threading.Event()
        downloads = queue.SimpleQueue[Download | Error]()

        def poll(cursor: float) -> None:
            """In a thread of its own, so that its pace owes nothing to the decrypted values."""
            while not stop.wait(FOLLOW_S):
                news = query(devices)  # of any time, or an earlier record would look like a gap
                news.finished_after = cursor
                try:
                    downloads.put(download := self.download(news))
                    cursor = download.began
                except Unreachable:
                    continue
                except Error as error:
                    downloads.put(error)
                    return

        threading.Thread(target=poll, args=[first.began], daemon=True).start()
        try:
            frame = answers.by_window(first, sequences)
            first.unread += sequences.gaps(from_the_start=not start)
            ages.update(dict.fromkeys(map(str, first.unread), _GAP_LOOKS))
            yield self.checked(frame, first)
            while not isinstance(download := downloads.get(), Error):
                frame = answers.within(answers.by_window(download, sequences), asked)
                gaps = list(sequences.gaps(from_the_start=False))
                ages.update(map(str, gaps))
                self.unread = download.unread + [g for g in gaps if ages[str(g)] == _GAP_LOOKS]
                yield frame
            raise download
        finally:
            stop.set()

    def fleet(self) -> pl.DataFrame:
        """The cloud's word on each device."""
        with self._link() as cloud:
            status = cloud.reading.GetStatus(StatusQuery(), timeout=CALL_TIMEOUT_S)
        moments = dict.fromkeys(["last_contact", "newest"], pl.Float64)
        counts = ["release", "backlog", "dropped", "records", "waiting", "failed"]
        schema = {"name": pl.String, "connected": pl.Boolean, **moments}
        schema |= dict.fromkeys(counts, pl.Int64)
        rows = [[getattr(device, name) for name in schema] for device in status.devices]
        frame = pl.DataFrame(rows, schema, orient="row").rename({"name": "device"})
        seconds = pl.col(*moments).fill_nan(0).clip(0, 2**36)
        return frame.with_columns((seconds * 1e6).cast(pl.Int64).cast(answers.TIME))

    def newest_release(self) -> Release | None:
        with self._link() as cloud:
            version = cloud.reading.GetStatus(StatusQuery(), timeout=CALL_TIMEOUT_S).release
            return self._release(cloud, version) if version else None

    def download(self, asked: ReadQuery, *, summed: bool = False) -> Download:
        with self._link() as cloud:
            call = cloud.reading.Summarise if summed else cloud.reading.Read
            return Download(self._bundle, asked, call(asked), lambda v: self._release(cloud, v))

    def checked(self, frame: pl.DataFrame, download: Download) -> pl.DataFrame:
        unread = self.unread = download.unread
        if download.denied:
            names = ", ".join(list(dict.fromkeys(item.device for item in unread))[:10])
            raise AccessDenied(f"access to {names} is denied: {unread[0].cause}")
        return frame

    def _release(self, cloud: Link, version: int) -> Release:
        if version not in self._releases:
            signed = fetch_release(cloud, version)
            self._releases[version] = release.verified(signed, self._bundle.credentials, version)
        return self._releases[version]

    @contextlib.contextmanager
    def _link(self) -> Iterator[Link]:
        credentials = self._bundle.credentials
        moved = replace(credentials, cloud=self._address or credentials.cloud)
        with Link(moved, wide_mutual_tls) as cloud:
            newest = cloud.members.GetTerms(TermsQuery(), timeout=CALL_TIMEOUT_S).terms
            if (bundle := self._bundle.updated(newest)) is not self._bundle:
                self._bundle = bundle
                try:
                    files.write(self._path.resolve(), bundle.to_bytes(), replace=True)
                except InputError as error:
                    log.warning("the renewed bundle is used, but not saved: %s", error)
            yield cloud


def query(
    devices: Sequence[str],
    start: datetime | None = None,
    end: datetime | None = None,
    release: int | None = None,
    *,
    signal: bool = False,
) -> ReadQuery:
    if not all(isinstance(moment, datetime | None) for moment in (start, end)):
        raise InputError("start and end are datetimes", "An example is datetime(2027, 3, 1).")
    start_s, end_s = (
        moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if moment else None
        for moment in (start, end)
    )
    if start_s is not None and end_s is not None and start_s > end_s:
        raise InputError(f"the start, {start}, is after the end, {end}")
    names = [devices] if isinstance(devices, str) else devices
    try:
        return ReadQuery(
            devices=names, start=start_s, end=end_s, release=release or 0, signal=signal
        )
    except (TypeError, ValueError):
        raise InputError("devices are a list of names, and a release is a number") from None
