"""`kernelmark annotate`: a trace and its labels in, a labelled timeline out."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from kernelmark.cli import outputs
from kernelmark.cli.start_up import quick_imports
from kernelmark.cli.terminal import progress_bar, say, show_warnings
from kernelmark.formats.suffixes import how_to_open, split_name
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labels import LARGEST_STREAM
from kernelmark.model.text import counted
from kernelmark.timeline.options import LANES, TimelineOptions

if TYPE_CHECKING:
    from kernelmark.api.exporting import Annotated


@click.command("annotate", short_help="Write TRACE as a timeline with labels.")
@click.argument("trace")
@click.option(
    "-a",
    "--labels",
    "--annotations",
    metavar="LABELS",
    multiple=True,
    callback=outputs.one_file,
    help="A label file, PyTorch's annotations, or a trace of the capture. Not needed if TRACE holds its labels.",
)
@outputs.timeline_option(
    "Ends in .json, .json.gz, .json.zst, .pftrace, or .html for the report's page.  "
    "[default: X.annotated.json[.gz], beside TRACE]"
)
@click.option(
    "--lanes",
    type=click.Choice(LANES),
    default="logical",
    show_default=True,
    help="Move graph work to the lanes that the program wrote, or keep the hardware's streams.",
)
@click.option(
    "--default-stream",
    type=click.IntRange(0, LARGEST_STREAM),
    metavar="N",
    help="Put graph work whose scopes ask for no lane on stream N.",
)
@click.option(
    "--replays",
    type=click.IntRange(min=1),
    metavar="N",
    help="Keep only N replays from the middle of the trace, or N steps if it has no graphs.",
)
@outputs.step_option
@click.option("--no-python-frames", is_flag=True, help="Leave out the Python call stacks.")
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
def command(
    trace: str,
    labels: str | None,
    output: str | None,
    lanes: str,
    default_stream: int | None,
    replays: int | None,
    step: str | None,
    no_python_frames: bool,
    force: bool,
) -> None:
    """Write TRACE as a timeline in which the kernels of graph replays have their names."""
    with quick_imports():
        from kernelmark.api.exporting import annotate

    if lanes == "none" and default_stream is not None:
        raise KernelmarkError("--default-stream moves graph work, and --lanes none moves nothing. Give only one.")
    options = TimelineOptions(lanes, default_stream, replays, python_frames=not no_python_frames)
    if output is not None and split_name(output).is_page and options != TimelineOptions():
        raise KernelmarkError(
            f"--lanes, --default-stream, --replays and --no-python-frames shape a timeline, and {output} is the "
            "report's page. Leave them out, or end the name in .json.gz or .pftrace."
        )
    with progress_bar() as progress:
        done = annotate(trace, labels, output, options, force, progress, step)
    show_warnings(done.warnings)

    if done.coverage.unlabelled:
        fix = " Give the capture's labels with -a." if "no_labels" in done.coverage.unlabelled else ""
        say(done.coverage.sentence + fix)
    say(f"Wrote {done.output}: {_contents(done, replays)}. {how_to_open(done.output)}")


def _contents(done: Annotated, asked_replays: int | None) -> str:
    """Say how many events and replays the output holds, and how much of the graphs' time is labelled."""
    events, replays = counted(done.events, "GPU event"), counted(done.replays, "graph replay")
    if done.written_events != done.events:
        events = f"{done.written_events:,} of {events}"
        if asked_replays is not None and asked_replays < done.replays:
            replays = f"{asked_replays:,} of {replays}"
    return f"{events}, {replays}, {_percent(done.coverage.share)} of graph time labelled" if done.replays else events


def _percent(share: float) -> str:
    """Format a share to a tenth of a percent, but never round a part to 0% or 100%."""
    percent = round(100 * share, 1)
    return f"{min(max(percent, 0.1), 99.9) if 0 < share < 1 else percent:g}%"
