"""The native library on several threads, under the address and thread sanitizers."""

import fcntl
import os
import runpy
import subprocess
import time

import pytest

from kernelmark.api.result import Result
from kernelmark.record import journal_folders, layouts
from kernelmark.runtime.run.collector import read_journal
from tests.native.conftest import compile_program
from tests.support.environment import ROOT
from tests.support.injected import kernels_of, mislabelled

THREADS, STEPS = 4, 2000


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_queue_and_the_journal(tmp_path, sanitizers):
    flags, library = (f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-O0"), tmp_path / "ours.so"
    # The fake driver never frees its graphs, and the library keeps its state to the end.
    environment = compile_program(tmp_path, *flags) | {"ASAN_OPTIONS": "detect_leaks=0"}
    runpy.run_path(str(ROOT / "native" / "build.py"))["compile_library"](library, *flags)

    def start(scenario, **variables):
        variables = environment | {name: str(value) for name, value in variables.items()}
        return subprocess.Popen(["program", scenario, str(STEPS)], env=variables, stdout=subprocess.PIPE, text=True)

    with start("queue", LIBRARY=library) as program:
        assert (program.stdout.read().split(), program.wait()) == ([str(THREADS * STEPS * 6), "0"], 0)

    (journals := tmp_path / "journals").mkdir()
    collector = os.open(journals, os.O_RDONLY)
    fcntl.flock(collector, fcntl.LOCK_EX)
    with start(
        "threads",
        CUDA_INJECTION64_PATH=library,
        NVTX_INJECTION64_PATH=library,
        KERNELMARK_JOURNALS=journals,
        KERNELMARK_CUPTI="libcupti.so.13",
        KERNELMARK_NEWEST_CUPTI=layouts.RELEASES[-1].last,
    ) as program:
        while program.poll() is None and not any(map(journal_folders.has_finished, journals.iterdir())):
            time.sleep(0.02)
        os.close(collector)
    assert program.returncode == 0
    result = Result(read_journal(next(journals.iterdir()))[0])
    assert (len(kernels_of(result)), mislabelled(result)) == (THREADS * STEPS * 4, [])
