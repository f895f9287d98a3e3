"""Commands that need no fleet."""

from pathlib import Path

import click

from hushfleet_cli import options, output


@click.command()
@click.option("--data", type=options.PATH, help="A folder or a file for each site.")
@click.option("--label", help="The column to predict.  [default: the last]")
@click.option(
    "--test-sites", metavar="A,B", help="Kept out of training.  [default: the last fifth]"
)
@click.option("--window", type=click.IntRange(1, 4096), help="Rows in a window; 1 for a table.")
@click.option("--rounds", type=click.IntRange(1, 10_000), help="Rounds of training.")
@click.option(
    "--out", type=options.PATH, default="hushfleet-demo", help="For the report and fleet."
)
@options.as_json
def demo(
    data: Path | None,
    label: str | None,
    test_sites: str | None,
    window: int | None,
    rounds: int | None,
    out: Path,
    as_json: bool,
) -> None:
    """Train, release, encrypt and read, with a whole fleet on this machine.

    Without --data, it monitors shoulder physiotherapy in ten people's homes.

    \b
    Example:
      hushfleet demo --data recordings --label activity --test-sites anna,ben
    """
    from hushfleet_cli.demo import report, run, study

    names = [name.strip() for name in test_sites.split(",")] if test_sites else []
    outcome = run.run(study.plan(data, label, names, window, rounds), out)
    summary = outcome.summary() | {"report": str(report.write(outcome, out))}
    if as_json:
        output.json_lines([summary])
    else:
        output.say(report.SUMMARY.format_map(summary))


@click.command()
@click.argument("file", type=options.PATH)
@options.as_json
def inspect(file: Path, as_json: bool) -> None:
    """Show how Hushfleet reads a data file.

    \b
    Example:
      hushfleet inspect recordings/walk.csv
    """
    from hushfleet.data.tables import read_table

    table = read_table(file)
    columns = table.describe()
    if as_json:
        output.json_lines([{"rows": len(table), "columns": columns}])
    else:
        output.say(f"{len(table):,} rows")
        rows = ([c.name, c.kind, c.missing, c.min, c.max] for c in columns)
        output.table(["column", "kind", "missing", "min", "max"], rows)


COMMANDS = (demo, inspect)
