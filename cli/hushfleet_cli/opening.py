"""Opening the owner's folder for a command. Only here is anyone asked for a passphrase."""

import getpass
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from hushfleet_cli import output

if TYPE_CHECKING:
    from hushfleet_owner.fleet import Fleet


def fleet(folder: Path) -> "Fleet":
    """Open the fleet, with its progress on standard error."""
    from hushfleet_owner.fleet import Fleet

    return unlocked(lambda secret: Fleet(folder, passphrase=secret, progress=output.progress))


def unlocked(open_with: Callable[[str | None], "Fleet"]) -> "Fleet":
    """Open with no passphrase, and if one is needed and there is a terminal, ask for it."""
    from hushfleet_owner.keys import PassphraseNeeded

    try:
        return open_with(None)
    except PassphraseNeeded:
        if not sys.stdin.isatty():
            raise
    return open_with(getpass.getpass("Passphrase: "))
