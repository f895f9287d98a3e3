"""`hf.Agent`: a device that runs inside the user's own program."""

import json
import logging
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from hushfleet.data.names import refuse_duplicates
from hushfleet.release import Release
from hushfleet.support import files
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import CloudError, InputError, Unreachable
from hushfleet.transport import Transport, mutual_tls
from hushfleet_edge.inference.calibration import ask_for_new_baseline
from hushfleet_edge.inference.predictor import LocalAnswer
from hushfleet_edge.runtime import DeviceRuntime
from hushfleet_edge.settings import DeviceSettings, PushSettings, UplinkSettings
from hushfleet_edge.sources.pushed import PushSource

_UPLINK = UplinkSettings()

log = logging.getLogger(__name__)


class Agent:
    """Answers the rows that it is given, and sends their encrypted latents to the cloud.

        with hf.Agent("home-1.bundle") as agent:
            answers = agent.push(rows)

    Its threads queue and send requests, and take up new releases, until it is closed.

    `state` is its folder, by default beside the bundle. `channels` names the columns of the arrays
    that will be pushed, which by default are the release's channels. `release_timeout` is the
    seconds that `push` waits for a first release. `training` is a labelled recording, or a folder
    of them, with which to take part in jobs, and `personalise` one on which to refit the last
    layer. `gap`, the keywords of the uplink, and the keys of `anomaly`, `events` and `archive` mean
    what they do in a device's TOML file.
    """

    def __init__(
        self,
        bundle: str | Path,
        state: str | Path | None = None,
        *,
        channels: Sequence[str] | None = None,
        gap: float | None = None,
        max_delay: float = _UPLINK.max_delay,
        queue_mb: float = _UPLINK.queue_mb,
        monthly_mb: float | None = None,
        report_every: float = _UPLINK.report_every,
        latents: bool = _UPLINK.latents,
        anomaly: Mapping[str, object] | None = None,
        events: Mapping[str, object] | None = None,
        archive: Mapping[str, object] | None = None,
        training: str | Path | None = None,
        personalise: str | Path | None = None,
        release_timeout: float = 60,
        clock: Clock = SYSTEM_CLOCK,
        transport: Transport = mutual_tls,
    ) -> None:
        tables = {
            "bundle": _absolute("bundle", bundle),
            "state": None if state is None else _absolute("state", state),
            "source": {"stdin": True},  # replaced below, since no TOML file can ask for pushes
            "uplink": {
                "max_delay": max_delay,
                "queue_mb": queue_mb,
                "monthly_mb": monthly_mb,
                "report_every": report_every,
                "latents": latents,
            },
            "anomaly": {} if anomaly is None else anomaly,
            "events": {} if events is None else events,
            "archive": archive,
            "training": None if training is None else {"data": _absolute("training", training)},
            "personalise": personalise and {"data": _absolute("personalise", personalise)},
        }
        settings = files.convert_settings(tables, DeviceSettings, source="Agent")
        keywords = {"channels": channels, "gap": gap, "release_timeout": release_timeout}
        self._push_settings = files.convert_settings(keywords, PushSettings, source="Agent")
        settings = replace(settings, source=self._push_settings)
        self._array_columns = self._push_settings.channels
        refuse_duplicates(self._array_columns or ())

        self._state_folder = settings.state_folder
        self._clock = clock
        self._closing = False
        self._failure: Exception | None = None  # what ended the thread, if not `close`
        self._failure_raised = False
        self._source = PushSource[LocalAnswer](clock)
        self._runtime = DeviceRuntime(settings, clock=clock, transport=transport)
        self._thread = threading.Thread(target=self._run, name="hushfleet-agent", daemon=True)
        try:
            self._runtime.start(
                emit=self._source.reply,
                settings_path=_write_trainer_settings(settings),
                source=self._source,
            )
            self._thread.start()
        except BaseException:
            self._runtime.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def channels(self) -> tuple[str, ...]:
        """The columns that an array must have, in order. This waits for a release as `push` does.

        From the first push on they stay the same, as a file's header would. A later release takes
        the ones that it needs by name, and one that needs others is refused.
        """
        release = self._await_release()
        return self._array_columns or release.job_config.data.channels

    @property
    def release(self) -> int | None:
        """The version of the release in use, or None before the first."""
        return self._runtime.release.version if self._runtime.release else None

    @property
    def backlog(self) -> int:
        """How many records wait on disk for the cloud. After `close`, the next run sends them."""
        return self._runtime.outbox.backlog

    def push(self, rows: Any, times: Any = None) -> list[LocalAnswer]:
        """Take the next rows, and return an answer for each window that they complete.

        `rows` is an array or list of [row, channel], a single row, or a Polars frame, whose columns
        are matched by name. NaN or None is a missing reading.

        `times` has one time for each row: seconds since 1970, datetimes or datetime64. Without it,
        rows take the frame's column of datetimes, or else the time that they are pushed.

        If this raises InputError for the rows or the times, or raises because there is no release
        yet, none of the rows was taken, and the agent can be used again.
        """
        try:
            columns = self.channels
            answers = self._source.push(rows, times, array_columns=columns)
        except Exception as error:
            self._failure_raised |= error is self._failure
            raise
        self._array_columns = columns
        return answers

    def take_baseline(self) -> None:
        """Take the rows that are pushed next as this device's normal running."""
        ask_for_new_baseline(self._state_folder)

    def close(self, timeout: float = 10) -> None:
        """Queue the windows that wait, and give the cloud up to `timeout` seconds to take them.

        What it does not take stays on disk for the next run. Closing again does nothing.
        """
        if self._closing:
            return
        self._closing = True
        self._thread.join()
        self._runtime.close(delivery_timeout_s=timeout)
        if self._failure and not self._failure_raised:
            raise self._failure

    def _run(self) -> None:
        """Do all the work on readings, as the main thread of `edge run` does."""
        try:
            while not self._closing:
                self._runtime.take_up_release()
                self._runtime.step()
        except Exception as error:
            log.exception("the agent has stopped")
            self._failure = error
        finally:
            self._source.refuse(self._failure or _closed())

    def _await_release(self) -> Release:
        """Return the release in use, or raise with the reason why none has come in time."""
        control = self._runtime.control
        timeout = self._push_settings.release_timeout
        deadline = self._clock.monotonic() + timeout
        while True:
            if self._closing or self._failure:
                raise self._failure or _closed()
            if self._runtime.release:
                return self._runtime.release
            if refusal := control.fatal_refusal:
                raise InputError(f"the release cannot be used: {refusal.fault}", refusal.hint)
            if self._clock.monotonic() >= deadline:
                break
            self._clock.sleep(0.02)
        fault = f"no rows were taken, since no release has come within {timeout:g} s"
        if control.protocol_accepted:
            raise CloudError(fault, "Have the owner release a model, and push the rows again.")
        cloud = control.bundle.credentials.cloud
        raise Unreachable(
            f"{fault}, and the cloud at {cloud} has not answered the device",
            "The log says why. A device needs the cloud until it has its first release.",
        )


def _closed() -> InputError:
    return InputError("the agent is closed", "Make a new one, which carries on from its state.")


def _absolute(name: str, path: object) -> str:
    """Return a path that stays right if the program changes its working folder."""
    if not isinstance(path, str | Path):
        raise InputError(f"`{name}` must be a path, and not a {type(path).__name__}")
    return str(Path(path).expanduser().absolute())


def _write_trainer_settings(settings: DeviceSettings) -> Path:
    """Return the TOML file for the trainer's process, after writing it if the device trains."""
    path = settings.state_folder / "trainer.toml"
    if settings.training:
        paths = {
            "bundle": settings.bundle,
            "state": settings.state_folder,
            "training.data": settings.training.data,
        }
        # A JSON string is also a TOML string.
        lines = [f"{key} = {json.dumps(str(p), ensure_ascii=False)}\n" for key, p in paths.items()]
        files.write(path, "".join(lines).encode(), replace=True)
    return path
