"""Which release each device should run, and which can take over another's history."""

from typing import TYPE_CHECKING

from hushfleet.support.formats import Document

if TYPE_CHECKING:
    from hushfleet.release import Release


class Rollout(Document, frozen=True):
    """Signed by the owner. Its version rises, so only the owner can go back to a release."""

    KIND = "rollout"

    version: int
    release: int  # 0 for none
    trial: int = 0  # a release for some devices first
    trial_devices: tuple[str, ...] = ()

    def release_for(self, device: str) -> int:
        return self.trial if device in self.trial_devices else self.release


def misfit(newer: "Release", older: "Release") -> str | None:
    """Why a release cannot run on the latents that an older one made, or None if it can."""
    if (newer.device_stage, newer.scaling) != (older.device_stage, older.scaling):
        return "its device stage differs, so its latents mean something else"
    if newer.plan.contract != older.plan.contract:
        return "its CKKS parameters differ"
    return None
