"""`kernelmark doctor`: prints the checks of this machine."""

from __future__ import annotations

import json

import click

from kernelmark.cli.terminal import show
from kernelmark.model.text import printable

_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}


@click.command()
@click.option("--format", "form", type=click.Choice(["table", "json"]), default="table", help="How to print.")
def command(form: str) -> None:
    """Say what works here, and how to fix what does not."""
    from kernelmark.doctor.checks import run_checks

    if form == "json":
        show(json.dumps({"checks": [check._asdict() for check in run_checks()]}, indent=2))
        return
    for check in run_checks():
        status = click.style(f"{check.status:8}", fg=_COLOURS[check.status])
        show(f"{status}{check.name:16}{printable(check.detail)}")
        if check.fix:
            show(f"{'':24}{click.style(check.fix, bold=True)}")
