"""`kernelmark run` in a process of its own: the program's side of things."""

import os
import signal
import sys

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
TERM = "os.kill(os.getpid(), signal.SIGTERM); import time; time.sleep(30)"


@pytest.fixture(params=["fake", REAL])
def run(request, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def start(*args, status=3, at=()):
        """`at` maps a replay's number to code that the program runs before it."""
        env = os.environ | {"MACHINE": request.param} | {f"AT_{number}": code for number, code in dict(at).items()}
        return python("-m", "kernelmark", "run", *args, cwd=tmp_path, status=status, env=env)

    return start


def replays_in(folder):
    return {path.name: len(events_of(km.load(path))) for path in folder.glob("*.json*")}


def test_run_leaves_arguments_output_and_status_alone(run, tmp_path):
    child = run("--skip", 2, "--replays", 4, "program.py", 30, "-o", "--help")
    assert child.stdout == "__main__ ['30', '-o', '--help']\n"
    assert "work" in child.stderr
    assert "kernelmark-run.json.gz (4 replays, 4 GPU events)" in child.stderr.splitlines()[-1]
    assert replays_in(tmp_path) == {"kernelmark-run.json.gz": 4}


def test_a_short_program_still_gets_a_result(run, tmp_path):
    assert "ended during the 10 warm-up replays" in run("-o", "out.json", "-m", "program", 3).stderr
    assert replays_in(tmp_path) == {"out.json": 3}


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_each_worker_writes_its_own_file(run, tmp_path, method):
    assert "nothing was profiled" not in run("-o", "t.json.gz", "program.py", method).stderr
    assert replays_in(tmp_path) == {"t.rank0.json.gz": 20, "t.rank1.json.gz": 3}


def test_each_signal_starts_a_window(run, tmp_path):
    child = run("-o", "t.json", "--signal", "USR1", "--replays", 4, "program.py", 40, at={5: USR1, 20: USR1})
    assert "stay slower afterwards" in child.stderr
    assert replays_in(tmp_path) == {"t.json": 4, "t.2.json": 4}


@pytest.mark.parametrize("at", [2, 6], ids=["while recording", "while writing"])
def test_sigterm_saves_the_window_and_still_kills(run, tmp_path, at):
    run("-o", "t.json", "--skip", 0, "--replays", 6, "program.py", 40, at={at: TERM}, status=-signal.SIGTERM)
    assert replays_in(tmp_path) == {"t.json": at}
    assert not list(tmp_path.glob(".*.part"))


def test_the_programs_own_sigterm_handler_still_runs(run, tmp_path):
    handler = "signal.signal(signal.SIGTERM, lambda *_: os._exit(7))"
    run("-o", "t.json", "--skip", 1, "program.py", 40, at={0: handler, 4: TERM}, status=7)
    assert replays_in(tmp_path) == {"t.json": 3}


def test_after_the_window_sigterm_kills_without_waiting_for_python(run):
    # No bytecode runs between the two C calls, and so no Python handler.
    hang = """
import ctypes, functools, operator, threading
[each.join() for each in threading.enumerate() if each.name == "kernelmark-finisher"]
libc = ctypes.PyDLL(None)
calls = functools.partial(libc.kill, os.getpid(), 15), functools.partial(libc._exit, 9)
list(map(operator.methodcaller("__call__"), calls))
"""
    run("--skip", 0, "--replays", 2, "program.py", 5, at={3: hang}, status=-signal.SIGTERM)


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
    (tmp_path / "p.py").write_text("import sys\nprint(sys.customised, sys.path, 'numpy' in sys.modules)\n1 / 0")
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
    monkeypatch.setattr(os, "execve", None)
    (tmp_path / "p.py").touch()
    (tmp_path / "old.json").touch()
    refusal = cli("run", *args)
    assert (refusal.status, cause in refusal.err) == (2, True)
