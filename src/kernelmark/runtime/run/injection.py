"""Programs that PyTorch and CuPy do not drive: the driver loads our native library into them.

That library writes a journal for each process. A collector, which is a process of its own, reads the journals and
reports. Python processes are exempt until they import a library that kernelmark has no adapter for, since injection
slows every launch from the start and shuts torch.profiler out.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from kernelmark.adapters.imports import when_imported
from kernelmark.model.errors import KernelmarkError, warn_on_failure
from kernelmark.record.journal_folders import (
    POLL_SECONDS,
    STOP_SECONDS,
    has_finished,
    is_running,
    journals_in,
    request_stop,
)
from kernelmark.record.other_profilers import EXEMPT
from kernelmark.runtime.run import output
from kernelmark.runtime.run.settings import Settings

_JOURNALS, _LIBRARY, _OBSTACLE = "KERNELMARK_JOURNALS", "KERNELMARK_LIBRARY", "KERNELMARK_OBSTACLE"
_HOOKS = ("CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH")
_JAX_BACKENDS = ("jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13")
"""JAX imports one when it first needs a GPU."""
_OTHER_LIBRARIES = ("warp", "tensorrt", "numba.cuda", "pycuda.driver")
_ADAPTED = ("torch", "cupy")
_ROOT_IS_PYTHON = "python"
_IDLE_POLL_SECONDS = 0.1


def prepare(settings: Settings) -> None:
    """Start the collector and set the variables, in the process that is about to become the program."""
    if sys.platform != "linux":
        return
    with warn_on_failure("Preparing for programs other than PyTorch's"):
        folder = Path(tempfile.mkdtemp(prefix="kernelmark-"))
        try:
            variables = _variables(settings)
        except KernelmarkError as error:
            variables = {_OBSTACLE: str(error)}
        os.environ.update(variables | {_JOURNALS: str(folder)})
        _start_collector(folder, settings)


def _start_collector(folder: Path, settings: Settings) -> None:
    lock = os.open(folder, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    # A grandchild in a session of its own, so that the program has no child and the terminal no job that they lack.
    if child := os.fork():
        os.waitpid(child, 0)
        os.close(lock)
        return
    try:
        os.setsid()
        if not os.fork():
            _detach(lock)
            with warn_on_failure("Profiling"):
                _collect(folder, settings)
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os._exit(0)


def _variables(settings: Settings) -> dict[str, str]:
    from kernelmark.cuda import driver, native
    from kernelmark.record import layouts, locate

    if settings.signal or settings.recorder != "cupti":
        raise KernelmarkError("--signal and --recorder torch work only for PyTorch and CuPy. Leave them out.")
    if name := next(filter(os.environ.get, _HOOKS), None):
        raise KernelmarkError(f"Another tool, such as Nsight, holds {name}, and was left alone. Run without it.")
    cupti, library = locate.newest_for(driver.load().version // 1000), str(native.path())
    newest = str(layouts.RELEASES[-1].last)
    return dict.fromkeys((*_HOOKS, _LIBRARY), library) | {"KERNELMARK_CUPTI": cupti, "KERNELMARK_NEWEST_CUPTI": newest}


def _detach(lock: int) -> None:
    """Keep only stderr, and outlive a signal that is sent to all of a job."""
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    nothing = os.open(os.devnull, os.O_RDWR)
    for inherited in set(map(int, os.listdir("/proc/self/fd"))) - {2, lock, nothing}:
        os.dup2(nothing, inherited)


def _collect(folder: Path, settings: Settings) -> None:
    # Most programs are PyTorch's and never write a journal, so until one does this loads nothing.
    while is_running(settings.root_process) and not journals_in(folder):
        time.sleep(_IDLE_POLL_SECONDS)
    if journals_in(folder):
        from kernelmark.runtime.run.collector import collect

        for name in _HOOKS:
            os.environ.pop(name, None)  # To sample counters, this process uses the driver itself.
        collect(folder, settings)
    if not (folder / _ROOT_IS_PYTHON).exists() and not output.any_written(settings):
        output.say(f"nothing was profiled. {os.environ.get(_OBSTACLE, 'No process ran anything on a GPU.')}")


def exempt_this_process(settings: Settings) -> None:
    """In each Python process of the program. The programs that it starts are injected all the same."""
    if _JOURNALS not in os.environ:
        return
    if os.getpid() == settings.root_process:
        Path(os.environ[_JOURNALS], _ROOT_IS_PYTHON).touch()
    os.environ[EXEMPT] = str(os.getpid())
    os.register_at_fork(after_in_child=_stay_exempt)
    for module in _ADAPTED:
        when_imported(module, _withdraw)
    for module in _OTHER_LIBRARIES:
        when_imported(module, _inject_unless_adapted)
    for module in _JAX_BACKENDS:
        when_imported(module, _inject_into_jax)


def has_reported(settings: Settings) -> bool:
    """Whether some process of the run has written its result, or the collector is about to."""
    return _has_journal(None) or output.any_written(settings)


def _has_journal(process: int | None) -> bool:
    return _JOURNALS in os.environ and bool(journals_in(Path(os.environ[_JOURNALS]), process))


def _stay_exempt() -> None:
    if EXEMPT in os.environ:
        os.environ[EXEMPT] = str(os.getpid())


def _withdraw() -> None:
    """Frameworks must find the environment that they would have had without us."""
    if _LIBRARY in os.environ and not _has_journal(os.getpid()):
        for name in _HOOKS:
            os.environ.pop(name, None)


def _inject() -> bool:
    """False if it is too late: the driver looks for a tool only once."""
    from kernelmark.cuda import driver

    if _OBSTACLE in os.environ:
        raise KernelmarkError(os.environ[_OBSTACLE])
    if driver.load().device_names() and not _has_journal(os.getpid()):
        return False
    os.environ.pop(EXEMPT, None)
    os.environ.update(dict.fromkeys(_HOOKS, os.environ[_LIBRARY]))
    return True


def _inject_unless_adapted() -> None:
    if sys.modules.keys().isdisjoint(_ADAPTED):
        _inject()


def _inject_into_jax() -> None:
    from kernelmark.adapters import jax

    if _inject():
        jax.save_compiled_modules(Path(os.environ[_JOURNALS]))
        jax.before_profiler_starts(_make_way)


def _make_way() -> None:
    """Only one profiler can record at a time, and the program's own comes first."""
    deadline = time.monotonic() + STOP_SECONDS
    for folder in journals_in(Path(os.environ[_JOURNALS]), os.getpid()):
        output.say("JAX's profiler is starting, so this recording ends here.")
        request_stop(folder)
        while folder.exists() and not has_finished(folder) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
