"""The owner's folder as one file."""

from pathlib import Path

from hushfleet.support import files
from hushfleet.support.errors import IntegrityError
from hushfleet.support.formats import Document
from hushfleet_owner import issued, keys
from hushfleet_owner.folder import SOURCE_FOLDER, VOUCHED_FOLDER, Owner, refuse_occupied


class _Backup(Document, frozen=True):
    KIND = "backup of an owner"

    contents: dict[str, bytes]  # by path within the folder


def back_up(owner: Owner, out: Path) -> None:
    """Write the folder to a file. The keys stay as they are: locked if they have a passphrase."""
    contents = {}
    for path in owner.path.rglob("*"):
        name = path.relative_to(owner.path)
        if path.is_file() and name.parts[0] not in (issued.FOLDER, VOUCHED_FOLDER, SOURCE_FOLDER):
            contents[name.as_posix()] = path.read_bytes()
    files.write(out, _Backup(contents).to_bytes())


def restore(backup: Path, folder: Path, passphrase: str | None = None) -> Owner:
    """Make a new folder from a backup, and open it."""
    contents = _Backup.load(backup).contents
    refuse_occupied(folder)
    if not all((folder / name).resolve().is_relative_to(folder.resolve()) for name in contents):
        raise IntegrityError(f"{backup} names a file outside the owner's folder")
    keys.unlock(contents.get(keys.FILE, b""), passphrase, str(backup))  # fail before any writing
    for name, data in contents.items():
        files.write(folder / name, data)
    return Owner.open(folder, passphrase)
