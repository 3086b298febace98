"""`python native/build.py` compiles the native library into the package, if it is missing or older than its source."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
LIBRARY = SOURCES.parent / "src" / "kernelmark" / "cuda" / "libkernelmark.so"
FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread")
# CUPTI and NVTX keep our callbacks until the process ends, so the library must never be unloaded. It binds to its own
# copies of templates, since a program's may have been compiled with other settings.
LINK_FLAGS = ("-shared", "-Wl,-z,nodelete", "-Wl,-Bsymbolic", "-ldl")


def compile_library(target: Path, *extra_flags: str) -> None:
    """Raises OSError, with a message for the user."""
    if sys.platform != "linux":
        raise OSError(f"It runs on Linux only, and this is {sys.platform}.")
    compiler = shlex.split(os.environ.get("CXX") or "c++")

    def run(*arguments: object) -> None:
        command = [*compiler, *FLAGS, *extra_flags, *map(str, arguments)]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        except FileNotFoundError:
            raise OSError(f"No C++ compiler ({compiler[0]}) was found. Install g++, then kernelmark again.") from None
        except subprocess.CalledProcessError as error:
            raise OSError(f"{compiler[0]} could not compile it: {error.stderr.strip()[-2000:]}") from None

    # Beside the target, so that another process sees either the old library or the whole new one.
    with tempfile.TemporaryDirectory(prefix=target.name, dir=target.parent) as scratch:
        objects = {source: Path(scratch, f"{source.stem}.o") for source in sorted(SOURCES.glob("*.cpp"))}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda source: run("-c", source, "-o", objects[source]), objects))
        run(*objects.values(), *LINK_FLAGS, "-o", Path(scratch, target.name))
        Path(scratch, target.name).replace(target)


def refresh() -> None:
    newest = max(path.stat().st_mtime_ns for pattern in ("*.cpp", "*.h", "build.py") for path in SOURCES.glob(pattern))
    if not LIBRARY.exists() or LIBRARY.stat().st_mtime_ns < newest:
        compile_library(LIBRARY)


if __name__ == "__main__":
    try:
        refresh()
    except OSError as error:
        sys.exit(f"The native library was not built. {error}")
