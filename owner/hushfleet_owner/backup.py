"""The owner's folder as one file."""

from pathlib import Path

from hushfleet.support import files
from hushfleet.support.errors import IntegrityError
from hushfleet.support.formats import Document
from hushfleet_owner import issued
from hushfleet_owner.folder import Owner, refuse_occupied


class _Backup(Document, frozen=True):
    KIND = "backup of an owner"

    contents: dict[str, bytes]


def back_up(owner: Owner, out: Path) -> None:
    """The keys stay as they are: locked if they have a passphrase."""
    paths = (p for p in owner.path.rglob("*") if p.is_file() and p.parent.name != issued.FOLDER)
    contents = {path.relative_to(owner.path).as_posix(): path.read_bytes() for path in paths}
    files.write(out, _Backup(contents).to_bytes())


def restore(backup: Path, folder: Path) -> Owner:
    contents = _Backup.load(backup).contents
    refuse_occupied(folder)
    if not all((folder / name).resolve().is_relative_to(folder.resolve()) for name in contents):
        raise IntegrityError(f"{backup} names a file outside the owner's folder")
    for name, data in contents.items():
        files.write(folder / name, data)
    return Owner.open(folder)
