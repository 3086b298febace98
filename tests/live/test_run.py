"""`kernelmark run` in a process of its own: the program's side of things."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelmark as km
from tests.support.environment import need_module
from tests.support.live import REAL, events_of, python

PROGRAM = """
import multiprocessing, os, signal, sys
import pytest
import kernelmark as km
from tests.support import fake_cuda, raw_cuda

def replay(count, act=lambda number: None):
    if os.environ["MACHINE"] != "real":
        fake_cuda.install(pytest.MonkeyPatch())
    cuda = raw_cuda.Cuda()
    stream = cuda.stream()
    cuda.begin(stream)
    with km.watch(stream) as watched, km.mark("work"):
        cuda.launch(stream, 1)
    executable = cuda.instantiate(cuda.end(stream))
    for number in range(count):
        act(number)
        with watched.replaying():
            cuda.replay(executable, stream)

def worker(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    replay(3 if rank else 50)

if __name__ == "__main__":
    print(__name__, sys.argv[1:])
    if sys.argv[1] in ("spawn", "fork"):
        workers = [multiprocessing.get_context(sys.argv[1]).Process(target=worker, args=(rank,)) for rank in (0, 1)]
        [process.start() for process in workers]
        [process.join() for process in workers]
    else:
        replay(int(sys.argv[1]), lambda number: exec(os.environ.get(f"AT_{number}", ""), globals()))
    sys.exit(3)
"""
USR1 = "os.kill(os.getpid(), signal.SIGUSR1)"
PAUSE = "import time; time.sleep(1); "
"""A process that is killed loses what CUPTI has not handed back, which is the last few milliseconds."""
TERM = PAUSE + "os.kill(os.getpid(), signal.SIGTERM); time.sleep(30)"


@pytest.fixture(params=["fake", REAL])
def run(request, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def start(*args, status=3, at=(), copy_at_once=False, **variables):
        """`at` maps a replay's number to code that the program runs before it."""
        env = os.environ | {"MACHINE": request.param} | {f"AT_{number}": code for number, code in dict(at).items()}
        if not copy_at_once:
            return python("-m", "kernelmark", "run", *args, cwd=tmp_path, status=status, env=env | variables)
        command = [sys.executable, "-m", "kernelmark", "run", *map(str, args)]
        assert subprocess.run(command, cwd=tmp_path, env=env, stdout=subprocess.DEVNULL).returncode == status
        return shutil.copy(tmp_path / "t.json", tmp_path / "copy.json")

    return start


def replays_in(folder):
    return {path.name: len(events_of(km.load(path))) for path in folder.glob("*.json*")}


def test_run_leaves_arguments_output_and_status_alone(run, tmp_path):
    child = run("--skip", 2, "--replays", 4, "program.py", 30, "-o", "--help")
    assert child.stdout == "__main__ ['30', '-o', '--help']\n"
    assert "work" in child.stderr
    assert "program.py: 4 GPU events" in child.stderr
    assert "kernelmark-run.json.gz (4 replays, 4 GPU events)" in child.stderr.splitlines()[-1]
    assert replays_in(tmp_path) == {"kernelmark-run.json.gz": 4}


@pytest.mark.parametrize("name", ["out.html", "out.pftrace"])
def test_an_output_that_cannot_be_read_again_gets_a_trace_beside_it(run, tmp_path, name):
    (tmp_path / "out.json.gz").write_text("a baseline")
    said = run("--replays", 4, "--by", "typo", "--force", "-o", name, "program.py", 30).stderr
    assert "No event has the field 'typo'" in said
    assert f"wrote {tmp_path / 'out.2.json.gz'} too" in said
    assert sorted(path.name for path in tmp_path.glob("out*")) == sorted([name, "out.json.gz", "out.2.json.gz"])
    assert (tmp_path / "out.json.gz").read_text() == "a baseline"
    assert len(events_of(km.load(tmp_path / "out.2.json.gz"))) == 4


def test_the_page_opens_on_the_rows_that_were_asked_for(run, tmp_path):
    run("--replays", 4, "--by", "kernel", "-o", "out.html", "program.py", 30)
    first_tree = (tmp_path / "out.html").read_text(encoding="utf-8").partition('"trees":')[2]
    assert first_tree.startswith('[{"title":"kernel')


@pytest.mark.parametrize("setting", [None, False, True])
def test_a_recording_says_whether_cudnn_times_its_kernels(run, tmp_path, setting):
    # A PyTorch that is built without CUDA cannot be profiled, so a stand-in has the setting.
    module = f"__import__('types').SimpleNamespace(benchmark={setting})"
    code = "" if setting is None else f"sys.modules['torch.backends.cudnn'] = {module}"
    run("--skip", 2, "--replays", 4, "-o", "out.json", "program.py", 30, at={0: code})
    assert km.load(tmp_path / "out.json")._labelled.trace.facts.cudnn_benchmark is setting


def test_a_short_program_still_gets_a_result(run, tmp_path):
    assert "ended during the 10 warm-up replays" in run("-o", "out.json", "-m", "program", 3).stderr
    assert replays_in(tmp_path) == {"out.json": 3}


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_each_worker_writes_its_own_file(run, tmp_path, method):
    said = run("-o", "t.json.gz", "program.py", method).stderr
    assert ("nothing was profiled" in said, "program.py (process " in said) == (False, True)
    assert replays_in(tmp_path) == {"t.rank0.json.gz": 20, "t.rank1.json.gz": 3}


def test_each_signal_starts_a_window(run, tmp_path):
    child = run("-o", "t.json", "--signal", "USR1", "--replays", 4, "program.py", 40, at={5: USR1, 20: USR1})
    assert "stay slower afterwards" in child.stderr
    assert replays_in(tmp_path) == {"t.json": 4, "t.2.json": 4}


@pytest.mark.parametrize(
    ("at", "ending", "status"),
    [
        (2, TERM, -signal.SIGTERM),
        (6, TERM, -signal.SIGTERM),
        (3, PAUSE + "os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        (3, PAUSE + "os._exit(5)", 5),
        (3, PAUSE + "os.abort()", -signal.SIGABRT),
    ],
    ids=["SIGTERM", "SIGTERM after the window", "SIGKILL", "_exit", "abort"],
)
def test_whatever_ends_the_job_the_window_so_far_is_there_when_the_command_returns(run, tmp_path, at, ending, status):
    # To wait for the command's output would be to wait for the collector too.
    run(
        "-o", "t.json", "--skip", 0, "--replays", 6, "program.py", 40, at={at: ending}, status=status, copy_at_once=True
    )
    assert replays_in(tmp_path) == {"t.json": at, "copy.json": at}
    assert not list(tmp_path.glob(".kernelmark*"))


def test_the_programs_own_sigterm_handler_still_runs(run, tmp_path):
    handler = "signal.signal(signal.SIGTERM, lambda *_: os._exit(7))"
    run("-o", "t.json", "--skip", 1, "program.py", 40, at={0: handler, 4: TERM}, status=7)
    assert replays_in(tmp_path) == {"t.json": 3}


SHOW_INTERPRETER = """
import gc, threading
names = [thread.name for thread in threading.enumerate()]
handlers = [str(signal.getsignal(number))[:20] for number in sorted(signal.valid_signals())]
with open("/proc/self/status") as status:
    caught = next(line for line in status if line.startswith("SigCgt"))
print(gc.isenabled(), gc.get_threshold(), sys.getswitchinterval(), names, handlers, sorted(os.environ.items()))
print(int(caught.split()[1], 16) & 0x7FFFFFFF)
"""


def test_the_jobs_interpreter_is_as_it_would_be_before_in_and_after_the_window(run, tmp_path, request):
    at = dict.fromkeys((0, 5, 30), SHOW_INTERPRETER)
    env = os.environ | {"MACHINE": request.node.callspec.params["run"]} | {f"AT_{key}": at[key] for key in at}
    alone = python("program.py", 40, cwd=tmp_path, status=3, env=env)
    assert run("-o", "t.json", "--skip", 3, "--replays", 5, "program.py", 40, at=at).stdout == alone.stdout
    assert replays_in(tmp_path) == {"t.json": 5}


def test_a_worker_that_is_forked_at_any_time_has_its_garbage_collector(run):
    fork = "import gc; print(os.wait()[1]) if os.fork() else os._exit(not gc.isenabled())"
    child = run("--skip", 2, "--replays", 3, "program.py", 12, at=dict.fromkeys(range(12), fork))
    assert child.stdout.split("\n")[1:] == ["0"] * 12 + [""]


@pytest.mark.parametrize(
    "installing",
    [
        "signal.getsignal(15) is signal.SIG_DFL and signal.signal(15, lambda *_: print('saved'))",
        "import faulthandler; faulthandler.register(15, open(os.devnull, 'w')); print('saved')",
    ],
    ids=["only over the default", "faulthandler"],
)
def test_a_checkpoint_handler_that_is_installed_in_the_window_keeps_the_job_alive(run, installing):
    at = {3: installing, 9: "os.kill(os.getpid(), 15)"}
    assert "saved" in run("--skip", 1, "--replays", 5, "program.py", 20, at=at).stdout


def test_a_job_that_joins_every_thread_ends(run):
    joining = "import threading; [each.join() for each in threading.enumerate() if each is not threading.main_thread()]"
    run("--skip", 1, "program.py", 30, at={3: joining, 25: joining})


def test_two_runs_at_once_in_one_folder_keep_both_files(run, tmp_path):
    meeting = (
        "import time; open(f'here{os.getpid()}', 'w')\nwhile str(os.listdir()).count('here') < 2: time.sleep(0.001)"
    )
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda count: run("--skip", 0, "--replays", count, "program.py", 9, at={0: meeting}), (3, 4)))
    assert sorted(replays_in(tmp_path).values()) == [3, 4]


def test_the_programs_own_modules_with_standard_names_stay_its_own_and_break_nothing(tmp_path):
    names = "glob", "signal", "statistics", "dis", "json", "threading"
    for name in names:
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (tmp_path / "p.py").write_text(
        f"import glob, signal\nimport kernelmark as km\nkm.enable()\n"
        f"print([__import__(name).MINE for name in {names}])\n"
        "import kernelmark.runtime.run.windows as ours\nprint(hasattr(ours.statistics, 'stdev'))"
    )
    command = (
        sys.executable,
        "-I",
        "-c",
        f"import sys; sys.path[:0] = {sys.path}; from kernelmark.cli import main; main()",
    )
    child = subprocess.run([*command, "run", "p.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (child.stdout, "warning" in child.stderr.lower()) == (f"{[True] * len(names)}\nTrue\n", False)


def test_a_program_with_its_own_statistics_is_profiled(run, tmp_path):
    (tmp_path / "statistics.py").write_text("MINE = True")
    (tmp_path / "glob.py").write_text("from fnmatch import *\nMINE = True\nescape = glob = has_magic = None")
    child = run("-o", "t.json", "program.py", 40, at={35: "import glob, statistics; print(glob.MINE, statistics.MINE)"})
    assert (child.stdout.endswith("True True\n"), replays_in(tmp_path)) == (True, {"t.json": 20})


def test_a_temporary_folder_with_no_room_is_passed_over(run, tmp_path):
    run("-o", "t.json", "program.py", 40, TMPDIR="/proc")
    assert replays_in(tmp_path) == {"t.json": 20}


def test_the_signal_works_on_the_command_and_on_the_process(run, tmp_path):
    at = {3: "os.kill(os.getppid(), signal.SIGUSR2);" + PAUSE, 20: "os.kill(os.getpid(), signal.SIGUSR2)"}
    child = run(
        "-o", "t.json", "--signal", "USR2", "--replays", 4, "program.py", 40, at=at | {9: "print(os.getppid())"}
    )
    assert f"kill -USR2 {child.stdout.split()[-1]}." in child.stderr
    assert replays_in(tmp_path) == {"t.json": 4, "t.2.json": 4}


def test_ctrl_c_saves_the_window_and_still_ends_by_the_signal(run, tmp_path):
    run("-o", "t.json", "--skip", 0, "program.py", 40, at={4: "raise KeyboardInterrupt"}, status=-signal.SIGINT)
    assert replays_in(tmp_path) == {"t.json": 4}


@pytest.mark.parametrize("closing", ["sys.stderr.close()", "os.close(2)", "sys.stderr = sys.__stderr__ = None"])
def test_a_closed_stderr_changes_nothing(run, tmp_path, closing):
    child = run("-o", "t.json", "--signal", "USR1", "--replays", 2, "program.py", 9, at={0: closing, 3: USR1})
    assert (child.stdout, replays_in(tmp_path)) == ("__main__ ['9']\n", {"t.json": 2})


def test_a_child_of_fork_writes_nothing(run, tmp_path):
    run("-o", "t.json", "--skip", 0, "program.py", 40, at={4: "os.wait() if os.fork() else sys.exit()"})
    assert replays_in(tmp_path) == {"t.json": 20}


def test_the_programs_own_profile_comes_first(run, tmp_path):
    own = {3: "own = km.profile().__enter__()", 5: "own.__exit__(); print(own.report().to_dict()['gpu']['events'])"}
    assert run("-o", "t.json", "--skip", 0, "program.py", 40, at=own).stdout.split()[-1] == "2"
    assert replays_in(tmp_path) == {"t.json": 3}


def test_usr1_survives_tritons_compiler(run, tmp_path):
    compiler = tmp_path / "triton" / "compiler"
    compiler.mkdir(parents=True)
    for package in compiler, compiler.parent:
        (package / "__init__.py").touch()
    (compiler / "compiler.py").write_text("class CompiledKernel:\n    def __init__(self): pass")
    compiling = (
        "import ctypes, triton.compiler.compiler as c; "
        "ctypes.CDLL(None).signal(signal.SIGUSR1, ctypes.c_void_p(signal.SIG_IGN)); c.CompiledKernel()"
    )
    run("-o", "t.json", "--signal", "USR1", "--replays", 2, "program.py", 9, at={1: compiling, 3: USR1})
    assert replays_in(tmp_path) == {"t.json": 2}


def test_a_command_on_path_is_followed_into_python(run, tmp_path):
    run("-o", "t.json", "env", sys.executable, "program.py", 40)
    assert replays_in(tmp_path) == {"t.json": 20}


def test_a_program_without_graphs_keeps_its_traceback_and_its_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customised = True")
    (tmp_path / "p.py").write_text(
        "import sys\nprint(sys.customised, sys.path)\n"
        "print([name for name in sorted(sys.modules) if 'kernelmark' not in name])\n1 / 0"
    )
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{os.environ['PYTHONPATH']}"}
    alone = python("p.py", cwd=tmp_path, status=1, env=env)
    ours = python("-m", "kernelmark", "run", "p.py", cwd=tmp_path, status=1, env=env)
    assert ours.stdout == alone.stdout
    assert ours.stderr.removeprefix(alone.stderr).startswith("kernelmark: nothing was profiled")


def test_hooks_that_are_never_undone_say_nothing_at_exit(tmp_path):
    need_module("torch")
    program = "import kernelmark as km, torch; torch.kept = km.enable(modules=True)"
    assert python("-c", program, cwd=tmp_path).stderr == ""


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--replays", "1", "--steps", "1", "p.py"], "Leave one out"),
        (["-o", "p.py/t.json", "p.py"], "could not be written"),
        (["gone.py"], "does not exist"),
        (["-o", "t.txt", "p.py"], "no suffix"),
        (["-o", "old.json", "p.py"], "--force"),
    ],
)
def test_run_refuses_before_it_starts_the_program(cli, tmp_path, monkeypatch, args, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "Popen", None)
    (tmp_path / "p.py").touch()
    (tmp_path / "old.json").touch()
    refusal = cli("run", *args)
    assert (refusal.status, cause in refusal.err) == (2, True)


def test_a_process_that_calls_exec_gets_a_file_for_each_program(run, tmp_path):
    again = "if sys.argv[1] != '3': os.execv(sys.executable, [sys.executable, 'program.py', str(int(sys.argv[1]) - 1)])"
    at = {2: "import time; time.sleep(1)\n" + again}
    said = run("-o", "t.json", "--skip", 0, "--replays", 6, "program.py", 5, at=at).stderr
    assert "failed" not in said
    assert replays_in(tmp_path) == {"t.json": 2, "t.2.json": 2, "t.3.json": 3}
