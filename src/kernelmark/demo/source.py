"""Gets the demo's raw trace and label file."""

from __future__ import annotations

import gzip
import importlib
import tempfile
from importlib import resources
from pathlib import Path

from kernelmark.cuda import driver
from kernelmark.formats.output import atomic_output
from kernelmark.model.errors import KernelmarkError


def _why_not_live() -> str | None:
    try:
        driver.load()
        torch = importlib.import_module("torch")
    except KernelmarkError:
        return "There is no NVIDIA GPU here"
    except ImportError:
        return "PyTorch is not installed in this environment"
    return None if torch.cuda.is_available() else "PyTorch sees no GPU here"


def write_inputs(trace: Path, labels: Path) -> str:
    """Returns a sentence that says where they came from."""
    if reason := _why_not_live():
        for name, path in ("block.trace.json.gz", trace), ("block.labels.json.gz", labels):
            with atomic_output(path) as file:
                file.write(gzip.decompress(resources.files("kernelmark.demo").joinpath(name).read_bytes()))
        return f"{reason}, so this is a real recording of a transformer block that ships with kernelmark."
    from kernelmark.demo import live

    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "trace.json")
        gpu = live.record(exported, labels)
        with atomic_output(trace) as file:
            file.write(exported.read_bytes())
    return f"Captured and profiled a transformer block live, on this {gpu}."
