"""Taking in a device's key, in one call or a piece at a time on any replicas."""

from dataclasses import dataclass

from hushfleet import records
from hushfleet.access.pki.certificates import Identity
from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError, IntegrityError, Overloaded, UnknownKey
from hushfleet.transport import SMALLEST_PIECE_BYTES
from hushfleet_cloud import limits
from hushfleet_cloud.store import Store


@dataclass(frozen=True)
class KeyUpload:
    store: Store
    key_id: bytes
    signer: Identity
    wrapped_keys: bytes  # as the device signed them; empty for the key of direct calls
    clock: Clock

    def put_whole(self, evaluation_keys: bytes, digest: bytes | None = None) -> None:
        if digest is not None and records.sha256(evaluation_keys) != digest:
            raise IntegrityError("the evaluation keys are not those that the wrapped keys name")
        if not self._begin():
            self.store.keys.complete(self.key_id, evaluation_keys)

    def put_piece(self, piece: bytes, offset: int, size: int, digest: bytes) -> int | None:
        """Return where the next piece must start, or None once the key is whole."""
        limits.check_key_size(size)
        end = offset + len(piece)
        if end > size or (end < size and 0 < len(piece) < SMALLEST_PIECE_BYTES):
            raise InputError(
                f"a piece must lie within its key, and all but the last take at least "
                f"{SMALLEST_PIECE_BYTES} bytes"
            )
        if self._begin():
            return None
        keys = self.store.keys
        if (received := keys.add_piece(self.key_id, offset, piece)) < size:
            return received
        try:
            self.put_whole(keys.joined_pieces(self.key_id), digest)
        except IntegrityError:
            if not keys.state(self.key_id).whole:  # or another replica has just taken the pieces
                keys.drop_pieces(self.key_id)
                raise
        return None

    def _begin(self) -> bool:
        """Store the wrapped keys if they are new, and return whether the key is already whole."""
        keys, device = self.store.keys, self.signer.name
        try:
            state = keys.state(self.key_id)
        except UnknownKey:
            if keys.count_since(device, self.clock.now() - 86_400) >= limits.MAX_KEYS_A_DAY:
                raise Overloaded(f"a device may put {limits.MAX_KEYS_A_DAY} keys a day") from None
            keys.add(self.key_id, self.signer, self.wrapped_keys)
            state = keys.state(self.key_id)
        if state.device != device:
            raise IntegrityError(f"key {self.key_id.hex()} belongs to another device")
        return state.whole
