"""`kernelmark demo`: a report, a page and timelines of a program that ships with kernelmark."""

from __future__ import annotations

from pathlib import Path

import click

from kernelmark.cli import outputs
from kernelmark.cli.terminal import say, show_warnings

_FOLDER = Path("kernelmark-demo")


@click.command()
def command() -> None:
    """Profile the training of a small GPT: live on a GPU, else from a recording.

    The files go into the folder kernelmark-demo, and replace those of an earlier demo.
    """
    from kernelmark.api.result import load
    from kernelmark.demo.source import LABELLED, PROGRAM, RAW, write_files

    write_files(_FOLDER, say)
    result = load(_FOLDER / LABELLED)
    result.export(page := _FOLDER / "report.html")
    outputs.deliver(result.report(), paths=(), form=None)
    show_warnings(result.warnings)
    say(f"Wrote {page} for a browser.")
    say(f"Wrote {_FOLDER / RAW} and {_FOLDER / LABELLED}. Open both in https://ui.perfetto.dev to compare.")
    say(f"Wrote the program, {_FOLDER / PROGRAM}. Its flags --workers, --vocabulary and --fused follow the advice.")
