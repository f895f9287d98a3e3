"""The keys under which a cloud has forged a reply. They are kept beside the reader's bundle."""

import logging
from pathlib import Path

from hushfleet.support import files
from hushfleet.support.errors import StorageError

log = logging.getLogger(__name__)


class DistrustedKeys:
    def __init__(self, bundle: Path) -> None:
        self.path = bundle.with_suffix(".distrusted")
        self._ids = set(self.path.read_bytes().split()) if self.path.exists() else set()

    def __contains__(self, key_id: bytes) -> bool:
        return key_id.hex().encode() in self._ids

    def add(self, key_id: bytes) -> None:
        self._ids.add(key_id.hex().encode())
        try:
            files.write(self.path, b"\n".join(sorted(self._ids)), replace=True)
        except StorageError as error:
            log.warning("a later read will not know of the forged reply: %s", error)
