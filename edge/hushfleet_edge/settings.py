"""A device's TOML file."""

import contextlib
import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from hushfleet.access.bundles import DeviceBundle
from hushfleet.access.pki.credentials import Address
from hushfleet.data.options import ReadOptions
from hushfleet.support.errors import IntegrityError
from hushfleet.support.files import TomlTable
from hushfleet_edge.storage import ABFile

Seconds = Annotated[float, Meta(ge=0.001, le=86_400)]
Megabytes = Annotated[float, Meta(ge=1, le=1e6)]
Bound = Annotated[float, Meta(ge=0, le=1e18)]
Channels = Annotated[tuple[str, ...], Meta(min_length=1, max_length=1024)]

_FILTER = re.compile(r"(([^/+#]*|\+)/)*([^/+#]*|\+|#)")
_HOST = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%]*")


class Broker(TomlTable, frozen=True):
    topic: Annotated[str, Meta(min_length=1, max_length=1024)]
    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Meta(ge=1, le=65_535)] | None = None
    tls: bool | None = None
    authority: Path | None = None  # the broker's CA, if the system does not know it
    username: str | None = None
    password: str | None = None

    def __post_init__(self) -> None:
        if not _FILTER.fullmatch(self.topic) or not self.topic.isprintable():
            raise ValueError("in a topic, + stands for one whole level, and # for all the last")
        if not _HOST.fullmatch(self.host):
            raise ValueError("host is a name or an IP address, with no scheme and no port")
        if self.password and not self.username:
            raise ValueError("a password needs a username")

    @property
    def secure(self) -> bool:
        """Readings and answers are private, so they leave this machine under TLS."""
        if self.tls is not None:
            return self.tls
        return bool(self.authority) or not Address(self.host, 1).is_loopback

    @property
    def address(self) -> Address:
        return Address(self.host, self.port or (8883 if self.secure else 1883))

    def hears(self, other: "Broker") -> bool:
        """Whether a subscriber here gets what is published there."""
        from paho.mqtt.client import topic_matches_sub

        ends = self.address, other.address
        same = ends[0].host == ends[1].host or all(end.is_loopback for end in ends)
        return same and ends[0].port == ends[1].port and topic_matches_sub(self.topic, other.topic)


class Serial(TomlTable, frozen=True):
    port: Path
    baud: Annotated[int, Meta(ge=50, le=12_000_000)] = 115_200


class SourceSettings(TomlTable, frozen=True):
    files: tuple[Path, ...] = ()  # recordings or folders of them, replayed in this order
    follow: Path | None = None  # a text file that grows
    stdin: bool = False
    mqtt: Broker | None = None
    serial: Serial | None = None
    read: ReadOptions | None = None  # by default, as the release's training data was read
    gap: Seconds | None = None  # a longer step between rows is a gap
    hold: Seconds | None = None  # take the sensor's latest row this often

    def __post_init__(self) -> None:
        if sum(map(bool, (self.files, self.follow, self.stdin, self.mqtt, self.serial))) != 1:
            raise ValueError("give exactly one of files, follow, stdin, mqtt and serial")
        if self.hold and self.on_disk:
            raise ValueError("hold is for stdin, mqtt and serial")

    @property
    def on_disk(self) -> bool:
        return bool(self.files or self.follow)

    @property
    def punctual(self) -> bool:
        """Whether rows come on the sensor's own beat, and cannot be made to wait."""
        return bool(self.serial or self.mqtt or self.hold)


class AnswerSettings(TomlTable, frozen=True):
    mqtt: Broker | None = None  # in place of standard output

    def __post_init__(self) -> None:
        if self.mqtt and {"+", "#"} & set(self.mqtt.topic):
            raise ValueError("answers go to one topic, which cannot hold + or #")


class UplinkSettings(TomlTable, frozen=True):
    max_delay: Annotated[float, Meta(ge=0.1, le=86_400)] = 300
    queue_mb: Megabytes = 1000
    monthly_mb: Megabytes | None = None


class RecordingSettings(TomlTable, frozen=True):
    folder: Path
    channels: Channels  # named here, since there may be no release yet to name them
    label: str | None = None
    max_mb: Megabytes = 200


class ArchiveSettings(TomlTable, frozen=True):
    max_error: Bound | dict[str, Bound]  # for the release's channels, or for each named one
    every: Annotated[float, Meta(ge=0.1, le=86_400)] = 300  # seconds from one cell to the next
    cell_bytes: Annotated[int, Meta(ge=1024, le=65_535)] = 32_768
    spool_mb: Megabytes = 200

    def __post_init__(self) -> None:
        bounds = self.bounds(("any",)).values()
        if not 0 < len(bounds) <= 1024 or any(0 < bound < 1e-18 for bound in bounds):
            raise ValueError("max_error is 0 or at least 1e-18, for 1 to 1,024 channels")

    def bounds(self, channels: tuple[str, ...]) -> dict[str, float]:
        given = self.max_error
        return given if isinstance(given, dict) else dict.fromkeys(channels, given)


class TrainingSettings(TomlTable, frozen=True):
    data: Path  # a labelled recording, or a folder of them


class DeviceSettings(TomlTable, frozen=True):
    bundle: Path
    state: Path | None = None
    source: SourceSettings | None = None
    answers: AnswerSettings = AnswerSettings()
    uplink: UplinkSettings = UplinkSettings()
    record: RecordingSettings | None = None
    archive: ArchiveSettings | None = None
    training: TrainingSettings | None = None

    def __post_init__(self) -> None:
        if self.archive and not self.source:
            raise ValueError("[archive] needs a [source]")
        heard, said = self.source and self.source.mqtt, self.answers.mqtt
        if heard and said and heard.hears(said):
            raise ValueError(f"answers would come back as readings. Move them out of {heard.topic}")
        if self.record and (not self.source or self.source.on_disk):
            raise ValueError(
                "[record] is for stdin, mqtt and serial. To train on files, name them in [training]"
            )

    @property
    def state_folder(self) -> Path:
        return self.state or self.bundle.with_suffix(".state")

    @property
    def adopted_device_policy(self) -> ABFile:
        return ABFile(self.state_folder / "charter")

    def current_bundle(self) -> DeviceBundle:
        """The bundle, under the newest charter that the device has adopted."""
        bundle = DeviceBundle.load(self.bundle)
        if self.adopted_device_policy.lost:  # the bundle's own may be of a revoked generation
            raise IntegrityError(
                f"both copies of {self.adopted_device_policy.path} are damaged",
                "Run the agent, and it will get the charter from the cloud again.",
            )
        with contextlib.suppress(IntegrityError):  # a replaced key's
            return bundle.updated(self.adopted_device_policy.read() or b"")
        return bundle
