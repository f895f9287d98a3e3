"""Which release each device should run."""

from collections.abc import Iterable, Mapping
from typing import Self

from msgspec import field

from hushfleet.support.formats import Document


class Rollout(Document, frozen=True):
    """Signed by the owner. Its version rises, so only the owner can go back to a release."""

    KIND = "rollout"

    version: int
    release: int  # 0 for none
    # A trial is a release that some devices run first. The newest has fields of its own, which are
    # all that Hushfleet 0.1.0 reads.
    trial: int = 0
    trial_devices: tuple[str, ...] = ()
    other_trials: dict[int, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, version: int, release: int, trials: Mapping[int, tuple[str, ...]]) -> Self:
        """Build it from each trial's release and devices."""
        others = dict(trials)
        newest = max(others, default=0)
        devices = others.pop(newest, ())
        return cls(version, release, trial=newest, trial_devices=devices, other_trials=others)

    @property
    def trials(self) -> dict[int, tuple[str, ...]]:
        """The devices that try each release, oldest release first."""
        return self.other_trials | ({self.trial: self.trial_devices} if self.trial else {})

    @property
    def releases(self) -> list[int]:
        """Every release that some device is to run."""
        return [version for version in (self.release, *self.trials) if version]

    def release_for(self, device: str) -> int:
        tried = (release for release, devices in self.trials.items() if device in devices)
        return next(tried, self.release)

    def trials_after_moving(
        self, devices: Iterable[str], release: int
    ) -> dict[int, tuple[str, ...]]:
        """Return the trials once these devices run this release. One with no device left ends."""
        tried = {name: trial for trial, names in self.trials.items() for name in names}
        tried |= dict.fromkeys(devices, release)
        return {
            trial: tuple(name for name in tried if tried[name] == trial)
            for trial in sorted(set(tried.values()) - {self.release})
        }
