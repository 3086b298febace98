"""The wheel, with and without a compiler."""

import json
import os
import shutil
import zipfile

import pytest

from tests.support.environment import ROOT, missing, need_module
from tests.support.live import python


def native_check_of_a_wheel(tmp_path, **variables):
    """The wheel's name, and what `doctor` says of the library once it is unpacked."""
    need_module("hatchling")
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT, env=os.environ | variables)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    checks = json.loads(python("-m", "kernelmark", "doctor", "--format", "json", cwd=tmp_path, env=installed).stdout)
    return wheel.name, next(check for check in checks["checks"] if check["name"] == "native library")


def test_a_wheel_holds_the_library(tmp_path):
    if not shutil.which("c++"):
        missing("No C++ compiler is installed")
    name, check = native_check_of_a_wheel(tmp_path)
    assert "-py3-none-linux_" in name
    assert (check["status"], check["detail"]) == ("ok", str(tmp_path / "site/kernelmark/cuda/libkernelmark.so"))


@pytest.mark.parametrize(("compiler", "cause"), [("absent++", "No C++ compiler (absent++)"), ("false", "not compile")])
def test_without_a_working_compiler_the_wheel_is_built_and_doctor_says_why(tmp_path, compiler, cause):
    name, check = native_check_of_a_wheel(tmp_path, CXX=compiler)
    assert name.endswith("-py3-none-any.whl")
    assert cause in check["detail"]
