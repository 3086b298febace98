"""`python native/build.py` compiles the native library into the package, if it is missing or older than its source."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
LIBRARY = SOURCES.parent / "src" / "kernelmark" / "cuda" / "libkernelmark.so"
# CUPTI and NVTX keep our callbacks until the process ends, so the library must never be unloaded.
FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread", "-shared", "-Wl,-z,nodelete")


def compile_library(target: Path, *extra_flags: str) -> None:
    """Raises OSError, with a message for the user."""
    if sys.platform != "linux":
        raise OSError(f"It runs on Linux only, and this is {sys.platform}.")
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    scratch = target.with_name(f"{target.name}.{os.getpid()}")
    command = [*compiler, *FLAGS, *extra_flags, *map(str, sorted(SOURCES.glob("*.cpp"))), "-o", str(scratch), "-ldl"]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise OSError(f"No C++ compiler ({compiler[0]}) was found. Install g++, then kernelmark again.") from None
    except subprocess.CalledProcessError as error:
        raise OSError(f"{compiler[0]} could not compile it: {error.stderr.strip()[-2000:]}") from None
    scratch.replace(target)


def refresh() -> None:
    newest = max(path.stat().st_mtime_ns for pattern in ("*.cpp", "*.h", "build.py") for path in SOURCES.glob(pattern))
    if not LIBRARY.exists() or LIBRARY.stat().st_mtime_ns < newest:
        compile_library(LIBRARY)


if __name__ == "__main__":
    try:
        refresh()
    except OSError as error:
        sys.exit(f"The native library was not built. {error}")
