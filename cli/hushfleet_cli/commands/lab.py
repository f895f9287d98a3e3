"""Running the papers' experiments."""

import importlib
import time
from pathlib import Path

import click

from hushfleet_cli import options, output


@click.command()
@click.argument("paper", type=click.Choice(["ohem", "cce", "vae", "vq", "cgan"]), metavar="PAPER")
@click.option("--data", type=options.PATH, help="A folder of data sets, or one file.")
@click.option("--out", type=options.PATH, default="hushfleet-lab", help="For PAPER.html.")
@click.option("--quick", is_flag=True, help="Less training and fewer trials: under 30 s.")
@options.as_json
def lab(paper: str, data: Path | None, out: Path, quick: bool, as_json: bool) -> None:
    """Run a paper's system, and report its figures beside ours.

    \b
    PAPER  What runs                                      Under --data
    ohem   ACC-DTCN in plaintext and on ciphertext        tables/
    cce    A linear autoencoder and a matrix cipher       intel_lab/
    vae    A VAE, and the lifetime of a sensor network    intel_lab/
    vq     Hummingbird codebooks, BWT and Blowfish        images/
    cgan   A GAN with two generators, and two ciphers     shoulder/

    Without --data, each runs on shipped or generated data, and says which. The papers' own ciphers
    are unsafe: protect nothing with them.

    \b
    Example:
      hushfleet lab vq --data photo.png --quick
    """
    import torch

    from hushfleet.support import files
    from hushfleet_cli.demo.study import SHOULDER
    from hushfleet_lab import report
    from hushfleet_lab.findings import Setup

    began = time.monotonic()
    page = out / f"{paper}.html"
    torch.set_num_threads(1)  # the models are too small to gain from more
    experiment = importlib.import_module(f"hushfleet_lab.{paper}.experiment")
    with files.drafted(page, replace=True) as draft:  # a bad path fails before minutes of work
        findings = experiment.run(Setup(data, SHOULDER, quick, output.progress))
        draft.write_bytes(report.page(findings, quick).encode())
    if as_json:
        run = {"quick": quick, "seconds": time.monotonic() - began, "report": str(page)}
        output.json_lines([{"paper": paper} | report.summary(findings) | run])
        return
    output.say(f"{findings.title}\nData: {findings.data}\n")
    rows = ([c.measure, report.show(c.paper), report.show(c.ours)] for c in findings.comparisons)
    output.table(["measure", "paper", "ours"], rows)
    output.say(f"\nReport: {page}")


COMMANDS = (lab,)
