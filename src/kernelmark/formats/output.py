"""Writing files so that a failure leaves nothing behind and no input is ever changed."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from kernelmark.formats.suffixes import StrPath as StrPath
from kernelmark.formats.suffixes import split_name
from kernelmark.model.errors import KernelmarkError


def check_output(path: StrPath, inputs: Iterable[StrPath] = (), *, overwrite: bool = True) -> None:
    """Refuse an output that cannot be written, before the work that would fill it."""
    target = Path(path)
    if target.is_dir():
        raise KernelmarkError(f"{target} is a folder. Give the name of a file in it.")
    if not target.exists():
        return
    if any(os.path.exists(source) and target.samefile(source) for source in inputs):
        raise KernelmarkError(f"{target} is also an input, and inputs are never changed. Choose another output.")
    if not overwrite and target.is_file():
        raise KernelmarkError(f"{target} exists. Pass --force to replace it, or choose another name with -o.")


@contextlib.contextmanager
def atomic_output(path: StrPath) -> Iterator[IO[bytes]]:
    """A binary file that appears at `path` only once it is whole. `.gz` and `.zst` are compressed."""
    check_output(path)
    try:
        with _whole_or_absent(Path(path)) as raw, _compressed(raw, split_name(path).compression) as file:
            yield file
    except OSError as error:
        cause = error.strerror or str(error)
        raise KernelmarkError(f"{path} could not be written: {cause}. Choose a writable place with room.") from error


@contextlib.contextmanager
def _whole_or_absent(target: Path) -> Iterator[IO[bytes]]:
    if target.exists() and not target.is_file():
        # Renaming over a pipe or a device such as /dev/null would replace it.
        with open(target, "wb") as file:
            yield file
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".kernelmark-{secrets.token_hex(6)}.part")
    try:
        with open(draft, "xb") as file:
            yield file
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _compressed(raw: IO[bytes], compression: str | None) -> contextlib.AbstractContextManager[IO[bytes]]:
    if compression == "gzip":
        from isal import igzip

        return cast("IO[bytes]", igzip.IGzipFile("", "wb", 1, raw, mtime=0))  # type: ignore[no-untyped-call]
    if compression == "zstd":
        import zstandard

        return zstandard.ZstdCompressor(level=3).stream_writer(raw, closefd=False)
    return contextlib.nullcontext(raw)
