"""A device's TOML file."""

import contextlib
from pathlib import Path

import msgspec

from hushfleet.access.bundles import DeviceBundle
from hushfleet.errors import IntegrityError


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
        """The bundle, under the newest charter that the device has adopted."""
        bundle, adopted = DeviceBundle.load(self.bundle), self.state_folder / "charter"
        with contextlib.suppress(FileNotFoundError, IntegrityError):  # none, or a replaced key's
            return bundle.updated(adopted.read_bytes())
        return bundle
