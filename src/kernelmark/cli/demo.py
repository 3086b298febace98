"""`kernelmark demo`."""

from __future__ import annotations

from pathlib import Path

import click

from kernelmark.cli.terminal import say, show, show_warnings

_FOLDER = Path("kernelmark-demo")


@click.command()
def command() -> None:
    """Label a transformer block: live on a GPU, else from a recording.

    The files go into the folder kernelmark-demo, and replace those of an earlier demo.
    """
    from kernelmark.api.result import load
    from kernelmark.demo.source import write_inputs

    raw, labels, labelled = (_FOLDER / name for name in ("raw.json.gz", "labels.json", "labelled.json.gz"))
    say(write_inputs(raw, labels))
    result = load(raw, labels)
    result.export(labelled)
    result.export(page := _FOLDER / "report.html")
    show(str(result.report()))
    show_warnings(result.warnings)
    say(f"Wrote {page} for a browser.")
    say(f"Wrote {raw} and {labelled}. Open both in https://ui.perfetto.dev to compare.")
