"""A device's TOML file."""

from pathlib import Path

import msgspec

from hushfleet.access.bundles import DeviceBundle


class Source(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    files: tuple[Path, ...]  # recordings or folders of them, replayed in this order


class Training(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    data: Path  # a labelled recording, or a folder of them


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bundle: Path
    state: Path | None = None
    source: Source | None = None
    training: Training | None = None

    @property
    def state_folder(self) -> Path:
        return self.state or self.bundle.with_suffix(".state")

    def current_bundle(self) -> DeviceBundle:
        return DeviceBundle.load(self.bundle)
