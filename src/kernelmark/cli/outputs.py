"""The options and the last step that the offline commands share."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

import click

from kernelmark.cli.terminal import say
from kernelmark.formats.output import check_output
from kernelmark.formats.suffixes import REPORT_FORMATS, report_format
from kernelmark.model.errors import KernelmarkError

if TYPE_CHECKING:
    from kernelmark.render.document import Document

_Command = TypeVar("_Command", bound=Callable[..., object])

by_option = click.option(
    "--by",
    default="path",
    metavar="path|class|op|kernel|lane|FIELD",
    help="What a row is. By path (the default), a row includes its children.",
)


def labels_option(help: str) -> Callable[[_Command], _Command]:
    return click.option("-a", "--labels", "--annotations", metavar="LABELS", multiple=True, help=help)


def output_options(command: _Command) -> _Command:
    options = [
        click.option("--full", is_flag=True, help="Print every row and every section."),
        click.option(
            "--format", "form", type=click.Choice(REPORT_FORMATS), help="[default: by OUT's suffix, else table]"
        ),
        click.option("-o", "--output", metavar="OUT", help="Ends in .txt, .json, .csv, .md or .html."),
        click.option("--force", is_flag=True, help="Replace OUT if it exists."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def check(output: str | None, form: str | None, inputs: Iterable[str], force: bool) -> None:
    """Refuse before the work."""
    if output is not None:
        check_output(output, inputs, overwrite=force)
        report_format(output, form)


@contextlib.contextmanager
def tidy_when_stopped() -> Iterator[None]:
    """Let `kill`, `timeout` or a closed terminal unwind a long write as Ctrl-C does, which removes its draft."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    may_handle = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in numbers:
            if may_handle and signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def deliver(document: Document, output: str | None, form: str | None) -> None:
    if output is not None:
        document.save(output, form)
        say(f"Wrote {output}." + " Open it in a browser." * (report_format(output, form) == "html"))
        return
    form = form or "table"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Data is UTF-8 in any locale, as it is in a file: a question mark there would be a wrong name.
        sys.stdout.reconfigure(encoding=None if form == "table" else "utf-8", errors="replace")
    try:
        if form == "table":
            click.echo(document._for_terminal(lambda text: click.style(text, bold=True)))
        else:
            sys.stdout.write(document.render(form))
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        # Python would try the rest again at exit, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise KernelmarkError(
            f"The standard output could not be written: {error.strerror}. Send it to a place with room."
        ) from error
