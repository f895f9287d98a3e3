"""Every error that Hushfleet raises on purpose."""


class Error(Exception):
    """A fault, and where there is one, a hint at the remedy."""

    def __init__(self, fault: str, hint: str = "") -> None:
        super().__init__(fault, hint)
        self.fault = fault
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.fault}. {self.hint}" if self.hint else self.fault


class InputError(Error):
    """A file, setting, policy or array cannot be used as given."""


class StorageError(InputError):
    """The disk or the database refused a read or a write: it may be full, read-only or gone."""


class AlreadyExists(InputError):
    """A file or folder is in the way of one that was to be made."""


class UpgradeNeeded(InputError):
    """Something was written by a newer Hushfleet, and needs a feature that this one lacks."""

    def __init__(self, fault: str, hint: str = "Upgrade Hushfleet.") -> None:
        super().__init__(fault, hint)


class IntegrityError(Error):
    """Bytes are damaged, forged, or belong with another key."""


class AccessDenied(Error):
    """A key's attributes do not satisfy the policy."""


class CompileError(Error):
    """A model cannot run on ciphertext as asked."""


class CloudError(Error):
    """The cloud refused or failed a call."""


class Rejected(CloudError):
    """The cloud finds fault with the message. Sending it again will not help."""


class Unreachable(CloudError):
    """The cloud did not answer. The same call may work later."""


class UnknownKey(CloudError):
    """The cloud does not have the key that a record was made under."""


class Overloaded(Unreachable):
    """The cloud asks for the call to come again later."""


class Interrupted(Unreachable):
    """What a call was reading changed under it, so its answer is not whole. Call again."""


class Refused(CloudError):
    """The caller's certificate is revoked, or its role may not make this call."""
