"""Running a device, and checking one."""

import signal
import sys
from pathlib import Path

import click

from hushfleet_cli import options, output


@click.group()
def edge() -> None:
    """Run a device's agent.

    \b
    Example:
      hushfleet edge run home-1.toml
    """


@edge.command()
@click.argument("settings", type=options.PATH)
@click.option("--once", is_flag=True, help="Exit when the source ends and the cloud has all of it.")
def run(settings: Path, once: bool) -> None:
    """Answer locally, send encrypted latents, and train when the owner asks.

    SETTINGS is the device's TOML file. Local answers are printed as JSON lines.

    \b
    Example:
      hushfleet edge run home-1.toml
    """
    import msgspec

    from hushfleet.support import logs
    from hushfleet_edge.daemon import Daemon

    logs.start()
    daemon = Daemon(settings)

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one is not asked to wait
        daemon.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    lines = msgspec.json.Encoder().encode_lines
    ended = daemon.run(lambda answers: output.write_unbuffered(lines(answers)), once=once)
    if once and not ended:
        raise click.Abort


@edge.command()
@click.argument("settings", type=options.PATH)
def baseline(settings: Path) -> None:
    """Have a device take its next rows as normal, as after a repair or a new set point.

    A running agent begins at once, and one that is stopped when it starts.

    \b
    Example:
      hushfleet edge baseline pump-1.toml
    """
    from hushfleet.support import files
    from hushfleet_edge.inference.calibration import ask_for_new_baseline
    from hushfleet_edge.settings import DeviceSettings

    ask_for_new_baseline(files.read_settings(settings, DeviceSettings).state_folder)
    output.progress("The agent will take a new baseline. Keep the sensor in normal running.")


@click.command()
@click.argument("settings", type=options.PATH, required=False)
@click.option("--profile", type=options.PATH, help="Also time this machine, for `tune --profile`.")
@options.as_json
def doctor(settings: Path | None, profile: Path | None, as_json: bool) -> None:
    """Check that this machine can be a device, and say how to mend what is wrong.

    With SETTINGS, a device's TOML file, it also checks the bundle, the cloud and the source.

    \b
    Example:
      hushfleet doctor home-1.toml
    """
    from hushfleet.support import files
    from hushfleet_edge.doctor import examine

    findings = []
    for finding in examine(settings):
        findings.append(finding)
        if not as_json:
            output.say(f"{'ok' if finding.ok else 'FAULT':7}{finding.check:14}{finding.found}")
            if finding.remedy:
                output.say(f"{'':21}{finding.remedy}")
    if as_json:
        output.json_lines([findings])
    if profile:
        from hushfleet_optim.profile import measure

        output.progress("Timing this machine")
        measured = measure()
        files.write(profile, measured.to_bytes(), replace=True)
        output.progress(f"Wrote {profile}, the profile of {measured.machine}")
    if not all(finding.ok for finding in findings):
        sys.exit(1)


COMMANDS = (edge, doctor)
