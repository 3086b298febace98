"""The one error and the one warning that users see, and the log that `KERNELMARK_DEBUG` turns on."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from kernelmark.model.user_code import is_user_code

if TYPE_CHECKING:
    import logging

DEBUG_VARIABLE = "KERNELMARK_DEBUG"


class KernelmarkError(Exception):
    """A refusal. The message names the file or object, the cause and the fix."""


class KernelmarkWarning(UserWarning):
    """The work went on, but the result says less than it could."""


_already_said: set[str] = set()

failure_listeners: list[Callable[[], None]] = []
"""Called at each warning of a failure. Under `kernelmark run`, this is how the collector learns of it."""


def warn_once(message: str, key: str | None = None) -> None:
    """Warn inside a user's job, once per `key` (by default, per message)."""
    key = key or message
    if key in _already_said:
        return
    _already_said.add(key)
    try:
        warnings.warn(f"kernelmark: {message}", KernelmarkWarning, stacklevel=_level_of_caller())
    except ValueError:
        pass  # The program has closed stderr.
    except KernelmarkWarning as warning:
        # Under `-W error` this would abort the job, perhaps in the middle of a capture.
        write_to_stderr(str(warning))


def write_to_stderr(text: str) -> None:
    """Write a line to the process's own stderr, from inside a user's job, and ignore any failure.

    Text left in the buffer of a broken stderr would change the exit status, so `sys.stderr` and its buffer are not
    used."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        stream = sys.__stderr__
        with open(stream.fileno(), "w", encoding=stream.encoding, errors="replace", closefd=False) as file:  # type: ignore[union-attr]
            print(text, file=file)


def say(message: str) -> None:
    """Tell the user of `kernelmark run` something. All such text goes to stderr, since stdout is the program's."""
    from kernelmark.model.text import printable

    write_to_stderr(f"kernelmark: {printable(message)}")


def _level_of_caller() -> int:
    """Find the `stacklevel` at which a warning shows the program's line, and not one of ours."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and not is_user_code(frame.f_code.co_filename):
        frame = frame.f_back
        # `warnings.warn` does not count the import system's frames, nor our wrappers, which are named to pass for them.
        if not ("importlib" in frame.f_code.co_filename and "_bootstrap" in frame.f_code.co_filename):
            level += 1
    return level


@functools.cache
def _debug_logger() -> logging.Logger:
    """Set up the debug log. `logging` is imported only now, since that takes a while."""
    import logging

    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(logging.Formatter("kernelmark debug %(asctime)s, process %(process)d: %(message)s"))
    logger = logging.getLogger("kernelmark")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    # The program's own handlers, such as its log files, are not ours to write to.
    logger.propagate = False
    return logger


def log_debug(message: str, error: BaseException | None = None) -> None:
    """Write a line to the debug log, with the traceback of `error`. It does nothing unless KERNELMARK_DEBUG is set."""
    if os.environ.get(DEBUG_VARIABLE, "0") not in ("", "0"):
        _debug_logger().debug("%s", message, exc_info=error)


def log_failure(doing: str) -> None:
    """Inside an `except` block that drops an error, write its traceback to the debug log."""
    log_debug(f"{doing} failed.", sys.exc_info()[1])


def without_frames(error: Exception) -> Exception:
    """Strip an error of its traceback and its causes, so that it can be kept.

    A traceback leads to the program's frames, so an error that is kept would keep their tensors and graphs."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def warn_of_failure(doing: str, error: Exception) -> None:
    """Warn once that a part of kernelmark failed inside a user's job."""
    log_debug(f"{doing} failed.", error)
    without_frames(error)
    for listener in failure_listeners:
        listener()
    cause = str(error) if isinstance(error, KernelmarkError) else f"{type(error).__name__}: {error}"
    # A hook can fail at every op, each time in other words, so an unforeseen error counts by its type.
    kind = cause if isinstance(error, KernelmarkError) else type(error).__name__
    warn_once(f"{doing} failed, and the program goes on without it. {cause}", key=f"{doing}: {kind}")


@contextlib.contextmanager
def warn_on_failure(doing: str) -> Iterator[None]:
    """Keep a failure of ours from reaching the user's job."""
    try:
        yield
    except Exception as error:
        warn_of_failure(doing, error)
