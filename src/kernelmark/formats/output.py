"""Writing files so that a failure leaves nothing behind and no input is ever changed."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from kernelmark.formats.suffixes import StrPath as StrPath
from kernelmark.formats.suffixes import split_name
from kernelmark.model.errors import KernelmarkError


def check_output(path: StrPath, inputs: Iterable[StrPath] = (), *, overwrite: bool = True) -> None:
    """Refuse an output that cannot be written, before the work that would fill it."""
    with _refusing(path):
        target = _destination(path)
        if target.is_dir():
            raise KernelmarkError(f"{path} is a folder. Give the name of a file in it.")
        if target.exists() and any(os.path.exists(source) and target.samefile(source) for source in inputs):
            raise KernelmarkError(f"{path} is also an input, and inputs are never changed. Choose another output.")
        if not overwrite and target.is_file():
            raise KernelmarkError(f"{path} exists. Pass --force to replace it, or choose another name with -o.")
        if not _is_stream(target):
            tempfile.TemporaryFile(dir=next(folder for folder in target.parents if folder.exists())).close()


@contextlib.contextmanager
def atomic_output(path: StrPath) -> Iterator[IO[bytes]]:
    """Open a binary file that appears at `path` only once it is whole. `.gz` and `.zst` are compressed."""
    check_output(path)
    compression = split_name(path).compression
    with _refusing(path), _whole_or_absent(_destination(path)) as raw, _compressed(raw, compression) as file:
        yield file


@contextlib.contextmanager
def _refusing(path: StrPath) -> Iterator[None]:
    """Turn an `OSError` into a refusal that names the output."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        raise KernelmarkError(f"{path} could not be written: {cause}. Choose a writable place with room.") from error


def _destination(path: StrPath) -> Path:
    """Resolve the file that a write lands in. The checks need that, since `new/../t.json` names no file before."""
    if _is_stream(path):
        return Path(path)
    target = Path(os.path.realpath(path))
    with contextlib.suppress(FileNotFoundError):
        target.stat()  # Fails for a loop of links, or a name that is too long.
    return target


def _is_stream(path: StrPath) -> bool:
    """Tell whether a path is a pipe, or a device such as /dev/null. Renaming a file over one would replace it."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def _whole_or_absent(target: Path) -> Iterator[IO[bytes]]:
    """Write to a draft beside the target, and rename it once the block ends without an error."""
    if _is_stream(target):
        with open(target, "wb") as file:
            yield file
        return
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
