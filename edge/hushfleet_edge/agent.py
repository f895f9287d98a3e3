"""The agent. Sensing has the main thread, and waits for neither the network nor training."""

import contextlib
import ctypes
import functools
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from hushfleet.access.bundles import DeviceBundle
from hushfleet.support import files
from hushfleet.support.errors import CloudError, InputError
from hushfleet_edge import checks, storage
from hushfleet_edge.health import Watchdog, warn
from hushfleet_edge.inference.sensing import LocalAnswer
from hushfleet_edge.pipeline import Pipeline
from hushfleet_edge.settings import DeviceSettings
from hushfleet_edge.sources import PATIENCE_S
from hushfleet_edge.supervisor import Supervisor
from hushfleet_edge.uplink import uploader
from hushfleet_edge.uplink.control_plane import ControlPlane
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.renewal import make_key_apart
from hushfleet_edge.uplink.sealing import Period, Sealer

Emit = Callable[[list[LocalAnswer]], None]

_LAST_REPORT_S, _IN_TOUCH_S = 3, 30  # the second is for a cloud that is known to answer
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, settings_path: Path) -> None:
        _return_large_blocks()
        self._settings_path = settings_path
        self._settings = settings = files.read_settings(settings_path, DeviceSettings)
        bundle = DeviceBundle.load(settings.bundle)
        checks.require_training(settings)  # a mistake fails now, not during a job

        self._lock = storage.claim(settings.state_folder)
        holder = checks.require_own_state(settings, bundle.credentials)
        self._outbox = outbox = Outbox(settings.state_folder, settings.uplink.queue_mb * 1e6)
        outbox.open()
        outbox.save(holder)
        self._sealer = Sealer(bundle, outbox.load(Period), outbox.add_key, make=make_key_apart)
        self._orders = ControlPlane(settings, bundle, outbox, self._sealer)
        self._stopped = threading.Event()
        self._stopping = False
        monthly = settings.uplink.monthly_mb
        allowance = uploader.TokenBucket(monthly and monthly * 1e6, outbox)
        self._uploader = uploader.Uploader(outbox, allowance, self._orders.standing, self._stopped)

    def stop(self) -> None:
        """Have `run` queue what is waiting, and return. A signal handler may call this."""
        self._stopping = True

    def run(self, emit: Emit, *, once: bool = False) -> bool:
        """Run until stopped or, with `once` or a pipe, until the cloud has all of the source.

        Return whether it came to that end.
        """
        settings, name = self._settings, self._orders.bundle.credentials.name
        with contextlib.ExitStack() as closing:
            closing.enter_context(self._lock)
            closing.callback(self._stopped.set)
            if settings.answers.mqtt:
                from hushfleet_edge.mqtt import Publisher

                emit = closing.enter_context(
                    contextlib.closing(Publisher(settings.answers.mqtt, name))
                )
            pipeline = None
            if settings.source:
                emit = functools.partial(_tolerant, emit)
                pipeline = Pipeline(
                    settings, self._orders, self._outbox, self._sealer, emit, once=once
                )
                closing.callback(pipeline.close)
            supervisor = closing.enter_context(contextlib.closing(Supervisor(self._settings_path)))
            self._connect(supervisor.want)
            return self._loop(pipeline, once)

    def _loop(self, pipeline: Pipeline | None, once: bool) -> bool:
        watchdog, outbox, source = Watchdog(), self._outbox, self._settings.source
        if not self._take_up_release(pipeline):
            log.info("waiting for the first release")
        told = False
        while not self._stopping:
            watchdog.beat()
            self._take_up_release(pipeline)
            if once and pipeline and self._orders.stranded:
                raise InputError("the release cannot be used", "The line above says why.")
            if not pipeline or pipeline.ended:
                if once and outbox.backlog == outbox.rejected:
                    return self._finish()
                if once and not told:
                    told = True
                    log.info("sending what is queued. If you stop now, the next run sends it.")
                if not once and source and source.stdin:
                    # Waiting for the cloud would keep a supervisor from starting the sensor again.
                    self._wait(lambda: not outbox.backlog and self._uploader.has_reported)
                    return True
            pipeline.step() if pipeline else time.sleep(PATIENCE_S)
        if pipeline:
            pipeline.stop()
        return False

    def _take_up_release(self, pipeline: Pipeline | None) -> bool:
        switched = self._orders.switch(pipeline.fits if pipeline else lambda release: None)
        if switched and pipeline:
            pipeline.use(*switched)
        return bool(switched)

    def _finish(self) -> bool:
        uploader = self._uploader
        self._wait(
            lambda: uploader.has_reported, _IN_TOUCH_S if uploader.in_touch else _LAST_REPORT_S
        )
        if rejected := self._outbox.rejected:
            hint = "The lines above say why. They stay queued, and the next run tries them again."
            raise CloudError(f"the cloud rejected {rejected} records", hint)
        return True

    def _wait(self, done: Callable[[], bool], patience_s: float = _LAST_REPORT_S) -> None:
        deadline = time.monotonic() + patience_s
        while not done() and not self._stopping and time.monotonic() < deadline:
            time.sleep(0.02)

    def _connect(self, on_job: Callable[[int], None]) -> None:
        for work in (functools.partial(self._orders.listen, on_job), self._uploader.deliver):
            arguments = lambda: self._orders.bundle.credentials, work, self._stopped
            threading.Thread(target=uploader.keep_connected, args=arguments, daemon=True).start()


def _return_large_blocks() -> None:
    """Unless told, glibc keeps freed blocks the size of a key, and a heap for each thread."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _tolerant(emit: Emit, answers: list[LocalAnswer]) -> None:
    """The cloud's answers should not stop because the local ones have nowhere to go."""
    try:
        emit(answers)
    except BrokenPipeError:
        raise
    except OSError as error:
        warn(f"cannot write local answers: {error.strerror}")
