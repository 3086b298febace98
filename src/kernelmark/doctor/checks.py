"""The checks. Whatever touches the GPU or imports torch runs in a child process, where it may crash."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from kernelmark._version import __version__
from kernelmark.cuda import driver, native
from kernelmark.model.errors import KernelmarkError
from kernelmark.record import layouts, locate

_CHILD_SECONDS = 180
"""A self-test that takes longer is reported as a problem, so that a hung GPU does not hang the command."""
_CHILD_PROGRAM = """
import sys
sys.path = [path for path in sys.path if path]
from kernelmark.doctor.self_test import main
main(sys.argv[1])
"""
"""It takes the current folder off the path, since the user may have a `json.py` there, or PyTorch's source."""
_FIRST_TORCH_WITH_IDS = 2, 12
_OLDEST_TORCH = 2, 7
"""As in `adapters/torch/private.py`, which cannot be imported without torch."""
_VARIABLES = {
    "TEARDOWN_CUPTI": ("1", "torch.profiler will finalise CUPTI, after which a live graph fails to replay"),
    "CUDA_INJECTION64_PATH": (None, "that tool takes CUPTI, so no other profiler can record"),
    "KINETO_USE_DAEMON": (None, "torch attaches CUPTI at start-up, which slows graph launches"),
    "CUDA_LAUNCH_BLOCKING": ("1", "each launch waits for the GPU, so timings are not typical"),
    "CUDA_VISIBLE_DEVICES": ("", "every GPU is hidden"),
}
"""Environment variables that disturb profiling. Each has the value that harms (None for any), and the harm."""


class Check(NamedTuple):
    """One line of the doctor's output. A "note" is a limit of this machine, and a "problem" needs fixing."""

    name: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None


def run_checks() -> Iterator[Check]:
    """Yield each check as soon as it is done, with the slow self-tests on the GPU last."""
    yield Check("kernelmark", "ok", f"{__version__} on Python {platform.python_version()}; reading traces works")
    cuda = None
    try:
        cuda = driver.load()
        yield Check("driver", "ok", f"CUDA {driver.version_text(cuda.version)}")
    except KernelmarkError as error:
        yield Check("driver", "note", str(error), "Capture on a GPU machine, and read the files here.")
    torch = _version_of("torch")
    yield _torch(torch)
    yield _native_library(cuda is not None)
    yield _metrics()
    yield from _variables()
    if cuda is None:
        yield from _libraries([], None)
        return
    yield _ids(cuda, torch)
    yield from _self_tests(bool(torch))


def _version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> tuple[int, ...]:
    """Return the first two numbers of a version such as 2.11.0+cu130."""
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())


def _torch(version: str | None) -> Check:
    if version is None:
        return Check("torch", "note", "not installed", "km.graph needs it. CuPy and cuda-python programs use km.watch.")
    if _release(version) < _OLDEST_TORCH:
        fix = f"Install PyTorch {'.'.join(map(str, _OLDEST_TORCH))} or later."
        return Check("torch", "problem", f"{version} is too old, so kernels get only your own marks", fix)
    return Check("torch", "ok", version)


def _native_library(has_driver: bool) -> Check:
    """Check that the compiled library loads. With no driver there is nothing to record, so its lack is a note."""
    try:
        native.load()
    except KernelmarkError as error:
        effect = "Until then km.profile uses torch.profiler, and `kernelmark run` takes only PyTorch programs."
        return Check("native library", "problem" if has_driver else "note", str(error), effect)
    return Check("native library", "ok", str(native.path()))


def _metrics() -> Check:
    if version := _version_of("prometheus-client"):
        return Check("metrics", "ok", f"prometheus-client {version}")
    fix = "For `kernelmark run --monitor`, run: pip install prometheus-client"
    return Check("metrics", "note", "prometheus-client is not installed", fix)


def _variables() -> Iterator[Check]:
    """Check the environment for variables that disturb profiling."""
    harmful = [name for name, (bad, _) in _VARIABLES.items() if name in os.environ and bad in (None, os.environ[name])]
    for name in harmful:
        yield Check("environment", "problem", f"{name}={os.environ[name]}: {_VARIABLES[name][1]}", f"Unset {name}.")
    if not harmful:
        yield Check("environment", "ok", "no variable that disturbs profiling")


def _ids(cuda: driver.Driver, torch: str | None) -> Check:
    """Say where the ids come from that tie a replayed kernel to its node of the graph."""
    graphs = "the driver" if cuda.has_ids else "the launches that a profile sees"
    detail = f"km.profile gets node ids from CUPTI, and graph ids from {graphs}"
    if torch and _release(torch) < _FIRST_TORCH_WITH_IDS:
        return Check(
            "ids",
            "note",
            f"{detail}; this torch.profiler writes none, so its traces are matched by structure",
            "If parallel branches have the same kernels, run one replay under km.profile() first.",
        )
    return Check("ids", "ok", detail)


def _libraries(loaded: list[str], runtime_major: int | None) -> Iterator[Check]:
    """Check each libcupti that a self-test loaded or could load. Just one should be loaded, of the runtime's CUDA."""
    in_use = set(map(os.path.realpath, loaded))
    paths = [*loaded, *(path for path in locate.installed() if os.path.realpath(path) not in in_use)]
    for path in paths:
        yield _library(path, loaded, runtime_major)
    if not paths:
        fix = "For km.profile, install the one for your CUDA: nvidia-cuda-cupti (13) or nvidia-cuda-cupti-cu12."
        yield Check("libcupti", "problem" if runtime_major else "note", "none found", fix)


def _library(path: str, loaded: list[str], runtime_major: int | None) -> Check:
    """Check one libcupti. One that does not fit is a problem only if it was loaded."""
    major, is_loaded = locate.major_of(path), path in loaded
    detail = f"{path} ({'loaded' if is_loaded else 'on the path'})"
    if is_loaded and len(loaded) > 1:
        return Check("libcupti", "problem", f"{detail}, beside another", "Take the other off LD_LIBRARY_PATH.")
    if not (major and runtime_major) or major == runtime_major:
        return Check("libcupti", "ok", detail)
    detail += f" is for CUDA {major}, and the runtime is CUDA {runtime_major}"
    if is_loaded:
        return Check("libcupti", "problem", detail, f"Install the libcupti of CUDA {runtime_major}.")
    return Check("libcupti", "note", detail)


def _self_tests(has_torch: bool) -> Iterator[Check]:
    """Try each feature on the GPU, in a child process of its own."""
    ours = _in_child("cupti")
    yield from _libraries(ours.get("libcupti", []), ours.get("runtime_major"))
    if (version := ours.get("cupti_version")) and not layouts.record_sizes(version):
        yield Check("record layout", "problem", f"CUPTI {version} is unknown", "Update kernelmark.")
    yield _subscriber(_in_child("subscriber"))
    yield _outcome("CUPTI recorder", ours)
    if "passed" in ours:
        yield _outcome("counters", _in_child("counters"))
    if has_torch:
        yield _outcome("torch.profiler", _in_child("torch"))
        yield _outcome("monitor", _in_child("monitor"))


def _subscriber(result: dict[str, Any]) -> Check:
    """Say whether another tool holds CUPTI. A test that failed shows nothing either way."""
    if "subscriber" in result:
        return Check("subscriber", "problem", result["subscriber"], "Run without that tool: only one can use CUPTI.")
    if "error" in result:
        return Check("subscriber", "note", f"whether another tool holds CUPTI is not known: {result['error']}")
    return Check("subscriber", "ok", "no other tool holds CUPTI")


def _outcome(name: str, result: dict[str, Any]) -> Check:
    """Turn what a self-test printed into a check."""
    if "skipped" in result:
        return Check(name, "note", result["skipped"])
    if "error" in result:
        return Check(name, "problem", result["error"], "Fix the problems above, and check that nvidia-smi shows a GPU.")
    return Check(name, "ok", result["passed"])


def _in_child(test: str) -> dict[str, Any]:
    """Run one test of `self_test.py` in a new process, and return its JSON. A crash or a hang gives an "error"."""
    command = [sys.executable, "-c", _CHILD_PROGRAM, test]
    try:
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_CHILD_SECONDS)
    except subprocess.TimeoutExpired:
        return {"error": f"the test did not end within {_CHILD_SECONDS} seconds"}
    try:
        result: dict[str, Any] = json.loads(child.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        last_line = child.stderr.strip().rpartition("\n")[2]
        return {"error": f"the test crashed with status {child.returncode}. {last_line}".strip()}
    return result
