"""The one error and the one warning that users see."""

from __future__ import annotations

import warnings


class KernelmarkError(Exception):
    """A refusal. The message names the file or object, the cause and the fix."""


class KernelmarkWarning(UserWarning):
    """The work went on, but the result says less than it could."""


_already_said: set[str] = set()


def warn_once(message: str, key: str | None = None) -> None:
    """Warn inside a user's job, once per `key` (by default, per message)."""
    key = key or message
    if key not in _already_said:
        _already_said.add(key)
        warnings.warn(f"kernelmark: {message}", KernelmarkWarning, stacklevel=2)
