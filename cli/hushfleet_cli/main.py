"""The entry point, where errors become messages."""

import atexit
import gc
import os
import signal
import sys

import click

from hushfleet.support import libraries
from hushfleet.support.errors import Error
from hushfleet_cli import output
from hushfleet_cli.commands import (
    cloud,
    compression,
    edge,
    lab,
    members,
    newcomer,
    owner,
    reader,
    releases,
    training,
    tuning,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="hushfleet")
def hushfleet() -> None:
    """Machine learning across a fleet of devices, with a cloud that never sees the data.

    \b
    Example:
      hushfleet demo
    """


for module in (
    newcomer,
    owner,
    members,
    training,
    tuning,
    releases,
    cloud,
    edge,
    reader,
    compression,
    lab,
):
    for command in module.COMMANDS:
        hushfleet.add_command(command)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so clean-ups run
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its faults reach the user as our errors
    atexit.register(gc.freeze)  # a last collection would walk every library that was loaded
    try:
        with libraries.naming_the_missing():
            hushfleet(prog_name="hushfleet")
    except Error as error:
        output.progress(f"Error: {error.fault}\n{error.hint}".rstrip())
        sys.exit(1)
    except OSError as error:  # such as a full disk under standard output
        output.discard_unwritten()
        place = f"cannot use {error.filename}: " if error.filename else ""
        output.progress(f"Error: {place}{error.strerror or error}")
        sys.exit(1)
