import contextlib
import os
from types import SimpleNamespace

import pytest

from kernelmark.cli import main
from kernelmark.cuda import native
from kernelmark.model import errors
from tests.support.environment import ROOT

# Child processes must find the package where it is not installed, as under `make gpu-test`.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]))


def pytest_configure(config):
    # Once, before workers and child processes would each build it. Tests that need it report a failure themselves.
    with contextlib.suppress(errors.KernelmarkError):
        native.path()


@pytest.fixture(autouse=True)
def _forget_warnings():
    errors._already_said.clear()


@pytest.fixture
def cli(capsys):
    """Run the command in this process: `cli("report", path)` has `status`, `out` and `err`."""

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run
