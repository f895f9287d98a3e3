"""Making a fleet, and admitting its members."""

from pathlib import Path

import click

from hushfleet_cli import options, output


@click.command()
@click.option(
    "--cloud", metavar="HOST:PORT", default="127.0.0.1:7450", help="Where devices find the cloud."
)
@click.option("-o", "--out", type=options.PATH, default="cloud.bundle", help="The cloud's bundle.")
@options.owner
def init(cloud: str, out: Path, folder: Path) -> None:
    """Create a fleet: the owner's keys, and the cloud's bundle.

    \b
    Example:
      hushfleet init --cloud cloud.example.org:7450
    """
    from hushfleet.access.bundles import Address
    from hushfleet.owner.folder import Owner

    Owner.create(folder, Address.parse(cloud), out)
    output.say(f"Created {folder}, which opens everything: keep it safe. {out} is for the cloud.")


@click.command()
@click.argument("name")
@click.option("--read", metavar="POLICY", required=True, help="Who may read its answers.")
@click.option("--signal", metavar="POLICY", default="role:owner", help="And its latents too.")
@options.bundle_out
@options.owner
def enroll(name: str, read: str, signal: str, out: Path | None, folder: Path) -> None:
    """Admit a device, and write its bundle.

    \b
    Example:
      hushfleet enroll home-1 --read "role:physio and site:leeds"
    """
    from hushfleet.owner import members
    from hushfleet.owner.folder import Owner

    out = out or Path(f"{name}.bundle")
    members.enroll(Owner.open(folder), name, read, signal, out)
    output.say(f"Enrolled {name}. {out} is for that device alone.")


@click.command()
@click.argument("name")
@click.argument("attributes", nargs=-1, required=True)
@options.bundle_out
@options.owner
def grant(name: str, attributes: tuple[str, ...], out: Path | None, folder: Path) -> None:
    """Admit a reader with some attributes, and write their bundle.

    \b
    Example:
      hushfleet grant physio role:physio site:leeds clearance=2
    """
    from hushfleet.owner import members
    from hushfleet.owner.folder import Owner

    out = out or Path(f"{name}.bundle")
    members.grant(Owner.open(folder), name, attributes, out)
    output.say(f"Granted {name}. {out} is for that reader alone.")


@click.command()
@options.owner
@options.as_json
def status(folder: Path, as_json: bool) -> None:
    """Show each device, and what the cloud holds from it.

    \b
    Example:
      hushfleet status
    """
    from hushfleet.owner.folder import Owner
    from hushfleet.owner.status import status

    fleet = status(Owner.open(folder))
    if as_json:
        output.json_lines([fleet])
        return
    output.say(f"Release: {fleet.release or 'none'}. Training job: {fleet.job or 'none'}.")
    header = ["device", "connected", "last contact", "records", "waiting", "failed"]
    output.table(header, ([*vars(device).values()] for device in fleet.devices))


COMMANDS = (init, enroll, grant, status)
