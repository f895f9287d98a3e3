"""The agent. Sensing has the main thread, and waits for neither the network nor training."""

import fcntl
import functools
import logging
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

from hushfleet import files, processes, release
from hushfleet.data.tables import find_tables
from hushfleet.errors import InputError
from hushfleet.link import CALL_TIMEOUT_S, PROTOCOL, Link
from hushfleet.release import Release
from hushfleet.rollout import Rollout
from hushfleet_edge import uplink
from hushfleet_edge.outbox import Outbox
from hushfleet_edge.sealing import Period, Sealer
from hushfleet_edge.sensing import LocalAnswer, Sensing
from hushfleet_edge.settings import Settings
from hushfleet_protos.devices_pb2 import Hello, Report

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, settings_path: Path) -> None:
        self._settings_path = settings_path
        self._settings = settings = files.read_settings(settings_path, Settings)
        self._bundle = settings.current_bundle()
        sources = settings.source.files if settings.source else ()
        self._recordings = [path for source in sources for path in find_tables(source)]
        if settings.training:
            find_tables(settings.training.data)  # a wrong path fails now, not during a job

        self._claim(settings.state_folder)
        self._outbox = Outbox(settings.state_folder)
        self._sealer = Sealer(self._bundle, self._outbox.load(Period), self._outbox.add_key)
        self._trainer: tuple[int, BaseProcess] | None = None
        self._release: Release | None = None
        self._released = threading.Event()
        rollout = settings.state_folder / "rollout"
        self._rollout = Rollout.load(rollout) if rollout.exists() else Rollout(0, 0)
        self._release_path = settings.state_folder / "release"
        if self._release_path.exists():
            signed = self._release_path.read_bytes()
            self._adopt(self._bundle.credentials.from_owner(Release, signed))

    def run(self, emit: Callable[[list[LocalAnswer]], None], *, once: bool = False) -> None:
        """Run until interrupted or, with `once`, until the cloud has all of the recordings."""
        for work in (self._listen, functools.partial(uplink.deliver, self._outbox)):
            arguments = (lambda: self._bundle.credentials, work)
            threading.Thread(target=uplink.keep_connected, args=arguments, daemon=True).start()
        try:
            if self._recordings:
                self._sense(emit)
            while not once or self._outbox.oldest():
                time.sleep(0.1)
        finally:
            self._stop_training()

    def _sense(self, emit: Callable[[list[LocalAnswer]], None]) -> None:
        if not self._released.is_set():
            log.info("waiting for the first release")
        self._released.wait()
        assert self._release is not None
        sensing = Sensing(self._release, self._outbox, self._sealer, emit)
        for path in self._recordings:
            if sensing.release is not self._release:
                sensing.flush()
                sensing = Sensing(self._release, self._outbox, self._sealer, emit)
            sensing.replay(path)
        sensing.flush()
        log.info("every recording is answered")

    def _listen(self, cloud: Link) -> None:
        folder = self._settings.state_folder
        hello = Hello(protocol=PROTOCOL, trains=self._settings.training is not None)
        for notice in cloud.devices.Attach(hello):
            if (bundle := self._bundle.updated(notice.charter)) is not self._bundle:
                files.write(folder / "charter", notice.charter, replace=True)
                self._bundle = bundle
            acknowledgement = self._sealer.adopt(bundle.charter)
            if notice.rollout:
                rollout = bundle.credentials.from_owner(Rollout, notice.rollout)
                if rollout.version > self._rollout.version:
                    files.write(folder / "rollout", rollout.to_bytes(), replace=True)
                    self._rollout = rollout
            wanted = self._rollout.release_for(bundle.credentials.name)
            if wanted and wanted != (self._release and self._release.version):
                chosen, signed = release.fetch(cloud, bundle.credentials, wanted)
                files.write(self._release_path, signed, replace=True)
                self._adopt(chosen)
            report = Report(acknowledgement=acknowledgement, release=wanted)
            cloud.devices.CheckIn(report, timeout=CALL_TIMEOUT_S)
            if notice.job and self._settings.training:
                self._train(notice.job)

    def _adopt(self, newer: Release) -> None:
        log.info("using release %d", newer.version)
        self._release = newer
        self._released.set()

    def _train(self, job: int) -> None:
        if not (self._trainer and self._trainer[0] == job and self._trainer[1].is_alive()):
            self._stop_training()
            log.info("joining job %d", job)
            self._trainer = job, processes.spawn(_take_part, self._settings_path)

    def _stop_training(self) -> None:
        if self._trainer:
            processes.stop(self._trainer[1])

    def _claim(self, folder: Path) -> None:
        """Two agents on one state folder would number their records alike."""
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another agent is using {folder}", "Stop it first.") from None
        except OSError as error:
            raise InputError(f"cannot use {folder}: {error.strerror}") from None


def _take_part(settings_path: Path) -> None:
    from hushfleet_edge import trainer  # torch and Flower load in the child alone

    trainer.take_part(settings_path)
