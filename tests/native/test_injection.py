"""`kernelmark run` on a C++ program, over a fake driver and CUPTI."""

import os
import signal
import sys
import time

import pytest

import kernelmark as km
from tests.support.injected import kernels_of, mislabelled
from tests.support.live import python


@pytest.fixture
def run(fake_machine, tmp_path):
    def start(*arguments, status=0, **variables):
        environment = fake_machine | {"TMPDIR": str(tmp_path)} | variables
        return python(
            "-m", "kernelmark", "run", "-o", "t.json", *arguments, cwd=tmp_path, env=environment, status=status
        )

    return start


def replays_in(path):
    result = km.load(path)
    assert not mislabelled(result)
    return len(result._labelled.replays)


def test_ranges_become_scopes_of_graphed_and_eager_kernels(run, tmp_path):
    done = run("program", "loop", 30)
    result = km.load(tmp_path / "t.json")
    assert {each.label for each in kernels_of(result)} == {"main/n9", *(f"main/layer/n{grid}" for grid in (1, 2, 3))}
    report = result.report().to_dict()
    assert (report["steps"]["count"], report["devices"][0]["name"]) == (20, "Fake GPU")
    assert (done.stdout, "layer" in done.stderr, result.warnings) == ("children: 0\n", True, [])
    time.sleep(0.1)
    assert [path.name for path in tmp_path.iterdir()] == ["t.json"]


@pytest.mark.parametrize(("options", "steps"), [(("--steps", 5), 5), (("--steps", 7, "--skip", 2), 7)])
def test_a_window_of_steps(run, tmp_path, options, steps):
    assert "warning" not in run(*options, "program", "loop", 1500).stderr
    assert km.load(tmp_path / "t.json").report().to_dict()["steps"]["count"] == steps


@pytest.mark.parametrize(("options", "replays"), [(("--skip", 3), 20), (("--skip", 0, "--replays", 1), 1)])
def test_a_window_of_replays(run, tmp_path, options, replays):
    assert "warning" not in run(*options, "program", "loop", 60).stderr
    assert replays_in(tmp_path / "t.json") == replays


@pytest.mark.parametrize(("options", "steps"), [((), 11), (("--skip", 0), 12)])
def test_a_short_program_keeps_all_its_work_and_its_first_step_is_a_warm_up(run, tmp_path, options, steps):
    run(*options, "program", "loop", 12)
    assert replays_in(tmp_path / "t.json") == 12
    assert km.load(tmp_path / "t.json").report().to_dict()["steps"]["count"] == steps


def test_a_window_of_seconds(run, tmp_path):
    run("--seconds", 0.05, "--skip", 1, "program", "loop", 200)
    steps = km.load(tmp_path / "t.json")._labelled.steps
    start, end = steps.start[steps.whole], steps.end[steps.whole]
    assert end[-2] - start[1] < 50e6 <= end[-1] - steps.start[0] + 5e6


def test_a_window_that_the_program_does_not_fill_says_so(run, tmp_path):
    assert "ended before the window was full" in run("--replays", 50, "program", "loop", 5).stderr
    assert replays_in(tmp_path / "t.json") == 5


def test_the_result_comes_while_the_program_runs(run, tmp_path):
    script = "program loop 100000 & until [ -e t.json ]; do sleep 0.05; done; kill $!"
    run("--replays", 5, "sh", "-c", script.replace("-e t.json", "-e t.pid$!.json"))
    assert replays_in(next(tmp_path.glob("t.pid*.json"))) == 5


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("fails", 3),
        ("crash", -signal.SIGABRT),
        ("terminated", -signal.SIGTERM),
        ("chains", 0),
        ("killed", -signal.SIGKILL),
    ],
)
def test_however_the_program_ends_the_recording_is_kept(run, tmp_path, ending, status):
    done = run("--replays", 100, "program", ending, 10, status=status)
    assert replays_in(tmp_path / "t.json") == 10
    assert ("ended abruptly" in done.stderr) == (ending == "killed")


def test_the_program_does_not_inherit_what_python_ignores(run):
    run("program", "pipe", status=-signal.SIGPIPE)


def test_each_process_gets_a_file(run, tmp_path):
    run("--replays", 99, "program", "fork")
    assert [replays_in(path) for path in (tmp_path / "t.json", *tmp_path.glob("t.pid*.json"))] == [10, 10]


def test_ranks_that_a_python_program_starts_are_injected(run, tmp_path):
    (tmp_path / "start.py").write_text("import os\nos.system('RANK=0 program loop; PMI_RANK=1 program loop')")
    assert "nothing was profiled" not in run("--replays", 99, "start.py").stderr
    assert [replays_in(tmp_path / f"t.rank{rank}.json") for rank in (0, 1)] == [10, 10]


@pytest.mark.parametrize(("imports", "injected"), [("", False), ("import warp", True), ("import warp, cupy", False)])
def test_python_is_injected_only_for_libraries_without_an_adapter(run, tmp_path, imports, injected):
    for name in "warp", "cupy":
        (tmp_path / f"{name}.py").touch()
    (tmp_path / "cupy.py").write_text("from unittest import mock\ncuda = mock.Mock()")
    program = "import ctypes\ncuda = ctypes.CDLL('libcuda.so.1')\ncuda.cuInit(0)\ncuda.fake_kernel(1)"
    (tmp_path / "p.py").write_text(f"{imports}\n{program}")
    assert ("nothing was profiled" in run("p.py").stderr) != injected
    assert (tmp_path / "t.json").exists() == injected


LOOPS_BEFORE_THE_STEPS = """
import ctypes, time, warp
cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuInit(0)
cuda.fake_kernel(1)
for row in range(60):
    time.sleep(0.002)
warp.compile(lambda: cuda.fake_kernel(3))
for step in range(80):
    cuda.fake_kernel(2)
    time.sleep(0.004)
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="loops are seen through sys.monitoring")
def test_loops_that_launch_nothing_or_serve_a_library_are_not_the_steps(run, fake_machine, tmp_path):
    (installed := tmp_path / "site-packages" / "warp").mkdir(parents=True)
    (installed / "__init__.py").write_text("import parsing\ndef compile(work): parsing.parse(work)")
    (installed.parent / "parsing.py").write_text(
        "import time\ndef parse(work):\n    for _ in range(60):\n        work(), time.sleep(0.002)"
    )
    (tmp_path / "p.py").write_text(LOOPS_BEFORE_THE_STEPS)
    run("p.py", PYTHONPATH=os.pathsep.join([str(installed.parent), fake_machine.get("PYTHONPATH", "")]))
    labelled = km.load(tmp_path / "t.json")._labelled
    assert (labelled.steps.source, labelled.steps.whole.sum()) == (f"{tmp_path / 'p.py'}:9", 20)
    assert labelled.trace.run.mean_step_ns > 4e6


def test_another_tool_is_left_alone(run):
    done = run("sh", "-c", "echo $NVTX_INJECTION64_PATH$CUDA_INJECTION64_PATH", NVTX_INJECTION64_PATH="libtool.so")
    assert (done.stdout, "holds NVTX_INJECTION64_PATH, and was left alone" in done.stderr) == ("libtool.so\n", True)


def test_a_program_that_uses_no_gpu(run):
    assert "nothing was profiled. No process of the program was seen to use a GPU." in run("true").stderr


def test_without_room_for_the_journal_the_program_goes_on(run):
    done = run("sh", "-c", "ulimit -f 100; exec program loop")
    assert (done.stdout, done.stderr.count("recording stopped, and the program goes on")) == ("children: 0\n", 1)
    assert done.stderr.endswith("a part of kernelmark failed. See the warning above.\n")


def test_a_program_that_its_launcher_puts_in_the_background_is_profiled(run, tmp_path):
    done = run("sh", "-c", "(sleep 2.5; exec program loop 30) &")
    assert "left 2 processes in the background" in done.stderr
    assert "nothing was profiled" not in done.stderr
    assert replays_in(next(tmp_path.glob("t.pid*.json"))) == 20


def test_a_program_that_python_is_replaced_with_is_injected(run, tmp_path):
    (tmp_path / "start.py").write_text("import os\nos.execvp('program', ['program', 'loop'])")
    run("--replays", 99, "start.py")
    assert replays_in(tmp_path / "t.json") == 10


def test_the_window_is_kept_where_counters_cannot_be_had(run, tmp_path):
    assert "Sampling the hardware counters failed" in run("--counters", "--steps", 5, "program", "loop", 1500).stderr
    assert km.load(tmp_path / "t.json").report().to_dict()["steps"]["count"] == 5
