"""Which release each device should run."""

from hushfleet.support.formats import Document


class Rollout(Document, frozen=True):
    """Signed by the owner. Its version rises, so only the owner can go back to a release."""

    KIND = "rollout"

    version: int
    release: int  # 0 for none
    trial: int = 0  # a release for some devices first
    trial_devices: tuple[str, ...] = ()

    def release_for(self, device: str) -> int:
        return self.trial if device in self.trial_devices else self.release
