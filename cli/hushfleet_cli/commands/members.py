"""Admitting members, and renewing, revoking or erasing them."""

from pathlib import Path
from typing import Literal

import click

from hushfleet_cli import opening, options, output


@click.command()
@click.argument("name", required=False)
@click.option("--read", metavar="POLICY", help="Who may read its answers.")
@click.option("--signal", metavar="POLICY", help="And its signal too.  [default: role:owner]")
@click.option("--tag", "tags", multiple=True, help="Opt in to auditors' keys that match this tag.")
@click.option("--from", "table", type=options.PATH, help="Columns: name, read, signal, tags.")
@click.option("--replace", is_flag=True, help="Give NAME a new key, and keep its history.")
@click.option("-o", "--out", type=options.PATH, help="The bundle or, with --from, their folder.")
@options.owner
@options.as_json
def enroll(
    name: str | None,
    read: str | None,
    signal: str | None,
    tags: tuple[str, ...],
    table: Path | None,
    replace: bool,
    out: Path | None,
    folder: Path,
    as_json: bool,
) -> None:
    """Admit a device, and write NAME.bundle for it.

    \b
    Example:
      hushfleet enroll home-1 --read "role:physio and site:leeds"
      hushfleet enroll --from devices.csv --out bundles
    """
    if (name is None) == (table is None) or (table and replace):
        raise click.UsageError("Give one NAME, or --from a table of new devices.")
    if table:
        fleet = opening.fleet(folder)
        bundles = fleet.enroll_from(table, read, signal=signal, tags=tags, out=out or Path())
        example = next(iter(bundles.values()))
        text = f"Enrolled {len(bundles)} devices. Give each its own bundle, such as {example}."
    elif read is None and not replace:
        raise click.UsageError("Say who may read its answers, with --read POLICY.")
    else:
        assert name is not None
        out = out or Path(f"{name}.bundle")
        opening.fleet(folder).enroll(name, read, signal=signal, tags=tags, replace=replace, out=out)
        bundles = {name: out}
        text = f"Enrolled {name}. {out} is for that device alone."
    output.result(text, {"bundles": bundles}, as_json)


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
@options.as_json
def grant(
    name: str,
    attributes: tuple[str, ...],
    auditor: str | None,
    kind: Literal["answer", "signal"],
    out: Path | None,
    folder: Path,
    as_json: bool,
) -> None:
    """Admit a reader or an auditor, and write their bundle.

    \b
    Example:
      hushfleet grant physio role:physio site:leeds clearance=2
      hushfleet grant inspector --auditor "site:leeds and year:2027"
    """
    if bool(attributes) == (auditor is not None):
        raise click.UsageError("Give either ATTRIBUTES or --auditor POLICY.")
    out = out or Path(f"{name}.bundle")
    opening.fleet(folder).grant(name, attributes, auditor=auditor, kind=kind, out=out)
    text = f"Granted {name}. {out} is for that reader alone."
    output.result(text, {"bundles": {name: out}}, as_json)


@click.command()
@click.argument("names", nargs=-1, required=True)
@options.owner
@options.as_json
def revoke(names: tuple[str, ...], folder: Path, as_json: bool) -> None:
    """Shut readers or devices out, and move the fleet to new keys.

    \b
    Example:
      hushfleet revoke physio
    """
    done = opening.fleet(folder).revoke(*names)
    if not done.new_keys:
        output.progress("That was done before, so there are no new keys.")
    text = (
        f"The cloud refuses {', '.join(names)}. `hushfleet status` shows which devices have yet to "
        f"move to key generation {done.generation}."
    )
    output.result(text, done, as_json)


@click.command()
@click.option(
    "--cloud", metavar="HOST:PORT", help="A new address, where the cloud already answers."
)
@click.option("--carry", type=options.PATH, help="Write files here, for expired members.")
@options.owner
@options.as_json
def renew(cloud: str | None, carry: Path | None, folder: Path, as_json: bool) -> None:
    """Give every member a fresh certificate, through the cloud.

    \b
    Example:
      hushfleet renew --cloud new.example.org:7450
    """
    renewed = opening.fleet(folder).renew(cloud=cloud, carry=carry)
    if carry:
        text = f"Put each file in {carry} beside its member's bundle, named alike, and restart it."
    else:
        text = "Renewed. `hushfleet status` shows which devices have yet to hear of it."
    output.result(text, {"renewed": renewed, "carry": carry}, as_json)


@click.command("rekey-cloud")
@click.option("-o", "--out", type=options.PATH, help="The new bundle. The first is cloud-2.bundle.")
@options.owner
@options.as_json
def rekey_cloud(out: Path | None, folder: Path, as_json: bool) -> None:
    """Replace the cloud's keys after a breach. Members then refuse the old ones.

    \b
    Example:
      hushfleet rekey-cloud
    """
    bundle = opening.fleet(folder).rekey_cloud(out)
    text = (
        f"Restart every replica with --bundle {bundle}. `hushfleet status` then shows which "
        "devices have yet to hear of it."
    )
    output.result(text, {"bundle": bundle}, as_json)


@click.command()
@click.argument("name")
@click.confirmation_option(prompt="This cannot be undone. Go on?")
@options.owner
@options.as_json
def erase(name: str, folder: Path, as_json: bool) -> None:
    """Delete a device's records, results and keys from the cloud.

    \b
    Example:
      hushfleet erase home-1 --yes
    """
    records = opening.fleet(folder).erase(name)
    text = f"The cloud reports {records} records deleted."
    output.result(text, {"device": name, "records": records}, as_json)


COMMANDS = (enroll, grant, revoke, renew, rekey_cloud, erase)
