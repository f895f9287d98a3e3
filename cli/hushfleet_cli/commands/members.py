"""Admitting members, and changing or ending their terms."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from hushfleet_cli import options, output

if TYPE_CHECKING:
    from hushfleet_owner.folder import Owner


@click.command()
@click.argument("name", required=False)
@click.option("--read", metavar="POLICY", help="Who may read its answers.")
@click.option("--signal", metavar="POLICY", help="And its signal too.  [default: role:owner]")
@click.option("--tag", "tags", multiple=True, help="Opt in to auditors' keys that match this tag.")
@click.option("--from", "table", type=options.PATH, help="Columns: name, read, signal, tags.")
@click.option("--replace", is_flag=True, help="Give NAME a new key, and keep its history.")
@click.option("-o", "--out", type=options.PATH, help="The bundle or, with --from, their folder.")
@options.owner
def enroll(
    name: str | None,
    read: str | None,
    signal: str | None,
    tags: tuple[str, ...],
    table: Path | None,
    replace: bool,
    out: Path | None,
    folder: Path,
) -> None:
    """Admit a device, and write NAME.bundle for it.

    \b
    Example:
      hushfleet enroll home-1 --read "role:physio and site:leeds"
      hushfleet enroll --from devices.csv --out bundles
    """
    from hushfleet.access.pki.certificates import Role
    from hushfleet_owner import changes, members

    if (name is None) == (table is None) or (table and replace):
        raise click.UsageError("Give one NAME, or --from a table of new devices.")
    owner = _admitting(folder)
    if table:
        devices = members.read_devices(table, read, signal, tags, out or Path())
        members.enroll_all(owner, devices)
        output.say(
            f"Enrolled {len(devices)} devices. Give each its own bundle, such as {devices[0].out}."
        )
        return
    assert name is not None
    out = out or Path(f"{name}.bundle")
    if replace and (old := changes.find(owner, name, Role.DEVICE).access):
        access = members.access(read or old.read, signal or old.signal, tags or old.tags)
        changes.replace_device(owner, name, access, out)
    elif read is None:
        raise click.UsageError("Say who may read its answers, with --read POLICY.")
    else:
        members.enroll(owner, name, read, signal, out, tags)
    output.say(f"Enrolled {name}. {out} is for that device alone.")


@click.command()
@click.argument("name")
@click.argument("attributes", nargs=-1)
@click.option("--auditor", metavar="POLICY", help="In place of attributes: a policy over tags.")
@click.option(
    "--kind",
    type=click.Choice(["answer", "signal"]),
    default="answer",
    help="What an auditor reads.",
)
@click.option("-o", "--out", type=options.PATH, help="The bundle.  [default: NAME.bundle]")
@options.owner
def grant(
    name: str,
    attributes: tuple[str, ...],
    auditor: str | None,
    kind: Literal["answer", "signal"],
    out: Path | None,
    folder: Path,
) -> None:
    """Admit a reader or an auditor, and write their bundle.

    \b
    Example:
      hushfleet grant physio role:physio site:leeds clearance=2
      hushfleet grant inspector --auditor "site:leeds and year:2027"
    """
    from hushfleet_owner import members

    if bool(attributes) == (auditor is not None):
        raise click.UsageError("Give either ATTRIBUTES or --auditor POLICY.")
    owner, out = _admitting(folder), out or Path(f"{name}.bundle")
    if auditor is None:
        members.grant(owner, name, attributes, out)
    else:
        members.grant_auditor(owner, name, auditor, kind, out)
    output.say(f"Granted {name}. {out} is for that reader alone.")


@click.command()
@click.argument("names", nargs=-1, required=True)
@options.owner
def revoke(names: tuple[str, ...], folder: Path) -> None:
    """Shut readers or devices out, and move the fleet to new keys.

    \b
    Example:
      hushfleet revoke physio
    """
    from hushfleet_owner import changes
    from hushfleet_owner.folder import Owner

    if not changes.revoke(owner := Owner.open(folder), *names):
        output.progress("That was done before, so there are no new keys.")
    output.say(
        f"The cloud refuses {', '.join(names)}. `hushfleet status` shows which devices have yet to "
        f"move to key generation {len(owner.ledger.generations)}."
    )


@click.command()
@click.option(
    "--cloud", metavar="HOST:PORT", help="A new address, where the cloud already answers."
)
@click.option("--carry", type=options.PATH, help="Write files here, for expired members.")
@options.owner
def renew(cloud: str | None, carry: Path | None, folder: Path) -> None:
    """Give every member a fresh certificate, through the cloud.

    \b
    Example:
      hushfleet renew --cloud new.example.org:7450
    """
    from hushfleet.access.pki.credentials import Address
    from hushfleet_owner import changes
    from hushfleet_owner.folder import Owner

    owner, address = Owner.open(folder), Address.parse(cloud) if cloud else None
    if carry:
        changes.renew_by_hand(owner, carry, address)
        output.say(
            f"Put each file in {carry} beside its member's bundle, named alike, and restart it."
        )
    else:
        changes.renew(owner, address)
        output.say("Renewed. `hushfleet status` shows which devices have yet to hear of it.")


@click.command()
@click.argument("name")
@click.confirmation_option(prompt="This cannot be undone. Go on?")
@options.owner
def erase(name: str, folder: Path) -> None:
    """Delete a device's records, results and keys from the cloud.

    \b
    Example:
      hushfleet erase home-1 --yes
    """
    from hushfleet_owner import changes
    from hushfleet_owner.folder import Owner

    output.say(f"The cloud reports {changes.erase(Owner.open(folder), name)} records deleted.")


def _admitting(folder: Path) -> "Owner":
    """Admitting needs no cloud. If there is one, it gets a copy of the action, for restoring."""
    from hushfleet_owner.folder import Owner

    owner = Owner.open(folder)
    if owner.try_to_sync():
        click.get_current_context().call_on_close(owner.try_to_sync)
    else:
        output.progress(
            "The cloud did not answer, and this needs none. But until `hushfleet status` reaches "
            "it, only this folder has the change."
        )
    return owner


COMMANDS = (enroll, grant, revoke, renew, erase)
