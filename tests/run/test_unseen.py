"""A process that uses a GPU where the run cannot see it is told of at once, and only once."""

import contextlib
import os
import subprocess
import time

import pytest

from kernelmark.collect.unseen import UnseenProcesses
from kernelmark.record.settings import JOURNALS

MAPS_ITS_ARGUMENTS = """
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
int main(int count, char** paths) {
  for (int at = 1; at < count; ++at) mmap(nullptr, 1, PROT_READ, MAP_SHARED, open(paths[at], O_RDONLY), 0);
  char letter = '\\n';
  return write(1, &letter, 1) + read(0, &letter, 1) < 0;
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("unseen") / "solver"
    subprocess.run(["c++", "-x", "c++", "-", "-o", path], input=MAPS_ITS_ARGUMENTS, text=True, check=True)
    return path


@contextlib.contextmanager
def process_with(program, folder, files):
    for name in files:
        (folder / name).write_bytes(b"x")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {JOURNALS: str(folder)}}
    with subprocess.Popen([program, *files], cwd=folder, **pipes) as child:
        child.stdout.readline()
        yield child.pid


def poll_twice(processes):
    for _ in range(2):
        time.sleep(0.3)
        processes.poll()


@pytest.mark.parametrize(
    ("files", "is_told"), [(["nvidia-uvm"], True), (["nvidia-uvm", "libtorch_python.so"], False), ([], False)]
)
def test_a_process_without_pytorch_under_check(program, tmp_path, capfd, files, is_told):
    with process_with(program, tmp_path, files) as process:
        poll_twice(UnseenProcesses.under_check(tmp_path))
    assert capfd.readouterr().err.count(f"process {process} (solver) uses the GPU without PyTorch") == is_told


@pytest.mark.parametrize(
    ("files", "is_told"), [(["nvidia-uvm"], True), (["nvidia-uvm", "_core.cpython-312-x86_64-linux-gnu.so"], False)]
)
def test_a_process_that_only_injection_could_record(program, tmp_path, capfd, files, is_told):
    with process_with(program, tmp_path, files) as process:
        poll_twice(UnseenProcesses.without_injection(tmp_path, "Leave out --signal."))
    said = f"process {process} (solver) uses the GPU, but cannot be profiled. Leave out --signal."
    assert capfd.readouterr().err.count(said) == is_told
