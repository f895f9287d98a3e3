"""The main thread: source -> timeline -> local answers and requests, the recorder, the archive."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from hushfleet.data.options import DEFAULTS
from hushfleet.data.recordings import find_recordings
from hushfleet.ml.device_stage import DeviceStage
from hushfleet.release import Release
from hushfleet_edge.health import warn
from hushfleet_edge.inference.sensing import LocalAnswer, Progress, Requests, WindowPredictor
from hushfleet_edge.settings import DeviceSettings, SourceSettings
from hushfleet_edge.sources import PATIENCE_S, ColumnSelection, Cursor, Piece, Source, files, live
from hushfleet_edge.sources.timeline import Timeline
from hushfleet_edge.training.recorder import Recorder
from hushfleet_edge.uplink import batcher
from hushfleet_edge.uplink.control_plane import ControlPlane
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.sealing import Sealer

SUMMARY_S = 3600

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(
        self,
        settings: DeviceSettings,
        orders: ControlPlane,
        outbox: Outbox,
        sealer: Sealer,
        emit: Callable[[list[LocalAnswer]], None],
        *,
        once: bool,
    ) -> None:
        assert settings.source
        self._settings, self._chosen, self._orders = settings, settings.source, orders
        self._outbox, self._sealer, self._emit = outbox, sealer, emit
        self._once = once
        # A source that can wait does so, where a sensor would push records out of the queue.
        self._waits = bool(self._chosen.files) or (once and not self._chosen.punctual)
        self._saved = saved = outbox.load(Progress) or Progress()
        self._counts, self._inference_s = Counter[str](), saved.inference_s
        self._timeline = Timeline(self._counts, settings.source.gap)
        self._recorder = Recorder(settings.record) if settings.record else None
        self._archive, self._archived = None, dict[str, Cursor]()
        if settings.archive:
            from hushfleet_edge.archive.archiver import Archive

            folder = settings.state_folder
            self._archive = Archive(settings.archive, folder, outbox, sealer, self._counts)
            self._archived = self._archive.saved.cursors
            log.info("%s", self._archive.cost())
        cursors = [saved.cursors, self._archived] if self._archive else [saved.cursors]
        device = orders.bundle.credentials.name
        self._source = _source(settings.source, device, cursors, self._counts, once)
        self._predictor: WindowPredictor | None = None
        self._requests: Requests | None = None
        self._summary_due = time.monotonic() + SUMMARY_S
        if self._recorder:
            self._source.select(self._selection(None))

    @property
    def ended(self) -> bool:
        """Whether the source has ended, and all of it is queued."""
        return self._source.ended and not (self._requests and self._requests.waiting)

    def fits(self, release: Release) -> None:
        self._source.check(self._selection(release))

    def use(self, release: Release, stage: DeviceStage) -> None:
        """What the last release has answered is queued under that release."""
        if self._requests and self._predictor:
            self._requests.flush()
            self._inference_s += self._predictor.seconds
        self._source.select(self._selection(release))
        delay, before = self._settings.uplink.max_delay, self._predictor or self._saved.windows
        self._predictor = WindowPredictor(release, stage, self._emit, self._counts, before)
        self._requests = Requests(release, self._outbox, self._sealer, delay, self._completed)
        if self._archive:
            self._archive.use(release)
        if not self._chosen.files:
            log.info("%s", batcher.cost(release, delay))

    def step(self) -> None:
        """Take what the source has, or wait a moment for it. Then do what has fallen due."""
        if self._source.ended or self._held_up or not self._wanted:
            time.sleep(PATIENCE_S if self._source.ended else PATIENCE_S / 5)
        else:
            if piece := self._source.read():
                self._take(piece)
            if self._source.ended:
                log.info("the source has ended. %s", self._summary())
        self._attend(time.monotonic())

    def stop(self) -> None:
        """Answer what a sensor has sent already."""
        for piece in self._source.rest() if self._wanted else ():
            self._take(piece)

    def close(self) -> None:
        """Put away all that is only in memory."""
        if self._requests and self._orders.may_seal:
            # Files are read again after a restart, so they need push nothing out of the queue.
            self._requests.flush(if_room=self._waits and self._chosen.on_disk)
        if self._recorder:
            self._recorder.flush()
        if self._archive:
            log.info("compressing the last of the archive")
            self._archive.flush()
            log.info("%s", self._archive.summary())
            if self._archive.spooled:
                log.info("the spool will leave at its fixed rate, while the agent runs")

    @property
    def _wanted(self) -> bool:
        return bool(self._predictor or self._recorder)

    @property
    def _held_up(self) -> bool:
        if self._waits and self._requests and self._requests.blocked:
            warn("the queue is full, so the source waits for the cloud")
            return True
        patient = self._waits or self._chosen.on_disk
        return bool(patient and self._archive and self._archive.behind)

    def _take(self, piece: Piece) -> None:
        for run in self._timeline.runs(piece):
            if self._recorder:
                self._recorder.add(run)
            if self._predictor and self._requests:
                if fresh := run.after(self._saved.cursors):
                    self._requests.add(self._predictor.answer(fresh))
                if self._archive and (fresh := run.after(self._archived)):
                    self._archive.add(fresh)

    def _attend(self, now: float) -> None:
        ended, archive = self._source.ended, self._archive
        if self._requests and self._orders.may_seal:
            if ended:
                self._requests.flush(if_room=self._waits)
            else:
                self._requests.queue_due(now, if_room=self._waits)
            if archive and not (ended and self._once):
                archive.queue_due(now)
        elif self._requests:
            self._requests.shed()
        if self._recorder:
            self._recorder.write_due(now)
        if archive:
            if ended:
                archive.cut()
            archive.compress_due(now)
        if now >= self._summary_due:
            self._summary_due = now + SUMMARY_S
            log.info("%s%s", self._summary(), f"; {archive.summary()}" if archive else "")

    def _summary(self) -> str:
        counts = {"rows": 0, "windows": 0, **self._counts}
        found = (f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)
        text = f"This run: {', '.join(found) or 'no rows'}"
        return f"{text}. Earlier runs: {n:,} windows" if (n := self._saved.windows) else text

    def _selection(self, release: Release | None) -> ColumnSelection:
        record, trained = (
            self._settings.record,
            release.job_config.data.read if release else DEFAULTS,
        )
        channels, options = (
            release.job_config.data.channels if release else (),
            self._chosen.read or trained,
        )
        options = replace(options, missing=tuple({*options.missing, *trained.missing}))
        if release and self._settings.archive:
            channels += tuple(self._settings.archive.bounds(channels))
        channels = tuple(dict.fromkeys(channels + (record.channels if record else ())))
        return ColumnSelection(channels, options, record.label if record else None)

    def _completed(self, progress: Progress) -> Progress:
        assert self._predictor
        seconds = self._inference_s + self._predictor.seconds
        return replace(progress, inference_s=seconds)


def _source(
    source: SourceSettings, device: str, cursors: files.Cursors, counts: Counter[str], once: bool
) -> Source:
    if source.files:
        return files.Replay(_recordings(source.files), cursors)
    if source.follow:
        return files.Follow(source.follow, cursors, counts, once=once)
    if source.serial:
        sensor = live.from_serial(source.serial, counts)
    elif source.mqtt:
        sensor = live.from_broker(source.mqtt, device, counts)
    else:
        sensor = live.from_stdin(counts)
    return live.SampleAndHold(sensor, source.hold) if source.hold else sensor


def _recordings(sources: tuple[Path, ...]) -> list[Path]:
    return list(dict.fromkeys(path for source in sources for path in find_recordings(source)))
