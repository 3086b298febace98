"""Installs the Python code of an inference server into a folder, without its CUDA libraries."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def _pip(*args):
    subprocess.run([sys.executable, "-m", "pip", *map(str, args), "-q"], check=True)


def install(folder, package, *, suffixes, with_dependencies=(), without_dependencies=()):
    """Unpack the files of `package` that end in `suffixes`, beside the packages that it imports.

    It does nothing if the folder exists, and the folder appears only once it is complete."""
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        site = Path(scratch, "site")
        if with_dependencies:
            _pip("install", "--target", site, "--no-compile", *with_dependencies)
        if without_dependencies:
            _pip("install", "--target", site, "--no-compile", "--no-deps", *without_dependencies)
        _pip("download", "--no-deps", "--only-binary=:all:", "-d", scratch, package)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(site, [name for name in wheel.namelist() if name.endswith((*suffixes, "/METADATA"))])
        site.rename(folder)
