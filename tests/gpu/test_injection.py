"""`kernelmark run` on C++ and JAX programs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import kernelmark as km
from tests.support.environment import ROOT, missing, need_module
from tests.support.injected import UPDATED_BODIES, kernels_of, mislabelled
from tests.support.live import python

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent


def compiled(source, folder):
    if not shutil.which("nvcc"):
        missing("nvcc is not installed")
    subprocess.run(["nvcc", "-arch=native", source, "-o", folder / "program"], check=True)
    return folder / "program"


def run(folder, *arguments, **options):
    done = python("-m", "kernelmark", "run", "-o", "t.json", *arguments, cwd=folder, **options)
    return done, km.load(folder / "t.json")


def test_every_kernel_of_every_kind_of_graph_gets_its_own_range(tmp_path):
    _, result = run(tmp_path, "--skip", 0, "--replays", 1000, compiled(HERE / "every_graph.cu", tmp_path))
    assert (len(kernels_of(result)), sorted(mislabelled(result))) == (239, UPDATED_BODIES)


def test_the_solver_example(tmp_path):
    program = compiled(ROOT / "examples" / "solver.cu", tmp_path)
    done, result = run(tmp_path, program)
    assert done.stdout == subprocess.check_output([program], text=True)
    assert {each.label for each in kernels_of(result)} == {"boundary", "smooth", "residual"}
    assert (result.report().to_dict()["steps"]["count"], result.warnings) == (20, [])


def test_a_flax_program_gets_its_modules_forward_and_backward(tmp_path):
    need_module("flax")
    _, result = run(tmp_path, HERE / "flax_blocks.py", env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    kernels = kernels_of(result)
    in_blocks = [each for each in kernels if each.label.startswith("update/Model/block")]
    assert sum(each.ns for each in in_blocks) > 0.8 * sum(each.ns for each in kernels)
    phases = {each.fields.get("autograd_phase") for each in in_blocks if each.label == "update/Model/block1/up"}
    assert phases == {None, "backward"}
