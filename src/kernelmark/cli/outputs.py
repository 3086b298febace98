"""The options that the commands share, and the checking and writing of their outputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import click

from kernelmark.cli.terminal import say, show, show_data
from kernelmark.formats.output import check_output
from kernelmark.formats.suffixes import REPORT_FORMATS, report_format
from kernelmark.model.errors import KernelmarkError

if TYPE_CHECKING:
    from kernelmark.render.document import Document

_Command = TypeVar("_Command", bound=Callable[..., object])

by_option = click.option(
    "--by",
    default="path",
    metavar="path|class|op|kernel|lane|device|FIELD",
    help="What a row is. By path (the default), a row includes its children.",
)

step_option = click.option(
    "--step", metavar="WHERE", help="What a step is: FILE:LINE of a loop of the program, or the name of a range."
)


def labels_option(help: str) -> Callable[[_Command], _Command]:
    """Make the option -a for a command that takes it more than once."""
    return click.option("-a", "--labels", "--annotations", metavar="LABELS", multiple=True, help=help)


def timeline_option(help: str) -> Callable[[_Command], _Command]:
    """Make the option -o for a command that writes one timeline or page."""
    return click.option("-o", "--output", metavar="OUT", multiple=True, callback=one_file, help=help)


def output_options(command: _Command) -> _Command:
    """Add --full, --format, -o and --force to a command, which gets them as `full`, `form`, `paths` and `force`."""
    options = [
        click.option("--full", is_flag=True, help="Print every row and every section."),
        click.option(
            "--format", "form", type=click.Choice(REPORT_FORMATS), help="[default: by OUT's suffix, else table]"
        ),
        click.option(
            "-o",
            "--output",
            "paths",
            metavar="OUT",
            multiple=True,
            help="Ends in .txt, .json, .csv, .md or .html. Give it again to write several formats.",
        ),
        click.option("--force", is_flag=True, help="Replace OUT if it exists."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def one_file(context: click.Context, option: click.Parameter, paths: tuple[str, ...]) -> str | None:
    """Refuse a second name for an option that takes one file. Left alone, click would keep the last name in silence.

    This is the callback of an option with `multiple=True`."""
    if len(paths) > 1:
        raise KernelmarkError(
            f"{option.opts[0]} was given {len(paths)} times, but here it names one file. Run the command once for each."
        )
    return paths[0] if paths else None


def check(paths: Sequence[str], form: str | None, inputs: Sequence[str], force: bool) -> None:
    """Refuse any output that could not be written, before the work that would fill it."""
    seen = set()
    for path in paths:
        check_output(path, inputs, overwrite=force)
        report_format(path, form)
        if os.path.realpath(path) in seen:
            raise KernelmarkError(f"{path} is named twice as an output. Give each output its own name.")
        seen.add(os.path.realpath(path))


def deliver(document: Document, paths: Sequence[str], form: str | None) -> None:
    """Write the document to each path, or print it if there is none."""
    for path in paths:
        document.save(path, form)
        say(f"Wrote {path}. Open it in a browser." if report_format(path, form) == "html" else f"Wrote {path}.")
    if paths:
        return
    if form in (None, "table"):
        show(document._for_terminal(lambda text: click.style(text, bold=True)))
    else:
        show_data(document.render(form))
