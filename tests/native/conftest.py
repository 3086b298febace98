import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.environment import missing


def compile_program(folder, *flags):
    """Builds `program` and the fake driver under it. Returns the environment in which both are found."""
    if not shutil.which("c++"):
        missing("No C++ compiler is installed")
    here, compiler = Path(__file__).parent, ["c++", "-std=c++17", "-pthread", *flags]
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run([*compiler, here / "fake_nvidia.cpp", *library, "-ldl"], cwd=folder, check=True)
    subprocess.run([*compiler, here / "program.cpp", "libcuda.so.1", "-o", "program", "-ldl"], cwd=folder, check=True)
    (folder / "libcupti.so.13").symlink_to("libcuda.so.1")
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.fixture(scope="session")
def fake_machine(tmp_path_factory):
    return compile_program(tmp_path_factory.mktemp("machine"))
