"""`kernelmark run` starts what a shell would, and stands in for it: its signals, its files and its end."""

import os
import signal
import subprocess
import sys
import time

import pytest

from kernelmark.collect.program import program_name
from tests.support.live import python

RUN = sys.executable, "-m", "kernelmark", "run"


def executable(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def test_a_shebang_gets_its_interpreter_and_its_flags(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    executable(tmp_path / "tool.py", f"#!{tmp_path}/other/bin/python -O\nimport sys\nprint(sys.prefix, __debug__)")
    assert python(*RUN[1:], "./tool.py", cwd=tmp_path).stdout == f"{tmp_path / 'other'} False\n"


def test_a_shell_script_with_no_shebang_is_run_by_a_shell(tmp_path):
    executable(tmp_path / "job", "echo $1; exit 4")
    assert python(*RUN[1:], "./job", "given", cwd=tmp_path, status=4).stdout == "given\n"


def test_a_command_is_not_hidden_by_a_folder_of_its_name(tmp_path):
    (tmp_path / "echo").mkdir()
    assert python(*RUN[1:], "echo", "the command", cwd=tmp_path).stdout == "the command\n"


def test_a_python_file_with_no_shebang_is_a_script_even_if_it_may_be_executed(tmp_path):
    executable(tmp_path / "p.py", "import sys; print(sys.argv)")
    assert python(*RUN[1:], "p.py", cwd=tmp_path).stdout == "['p.py']\n"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("src/train.py --config other.py", "train.py"),
        ("./build/solver input.py", "solver"),
        ("/venv/bin/python3.12 -X dev src/train.py other.py", "train.py"),
        ("python -m package.train other.py", "package.train"),
        ("python -c pass other.py", "python"),
        ("torchrun --nproc-per-node 2 train.py", "train.py"),
    ],
)
def test_a_program_is_named_by_its_script(command, name):
    assert program_name(command.split()[0], command.split()[1:]) == name


STEPLESS = """
import os, sys
from kernelmark.record import journal_folders
from pathlib import Path
environment = dict(line.split("=", 1) for line in Path("/proc/self/environ").read_text().split("\\0") if line)
journals = Path(environment["KERNELMARK_JOURNALS"])
journal_folders.note_framework(journals, "torch")
journal_folders.new_job_journal(journals, os.getpid(), 0)
"""
"""It leaves what PyTorch does that has put a model on the GPU, and has not called it yet."""
NO_LOOP = "no module, optimizer, compiled function or CUDA graph was called in a loop."


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("", 0, f", since {NO_LOOP} Pass --skip 0 to record from the start."),
        ("sys.exit(2)", 2, f". The program ended with exit status 2, and until then {NO_LOOP}"),
        ("os.kill(os.getpid(), 9)", -9, f". The program was ended by signal 9 (Killed), and until then {NO_LOOP}"),
    ],
    ids=["well", "status", "signal"],
)
def test_a_program_that_fails_before_its_work_is_advised_no_flag(tmp_path, ending, status, said):
    (tmp_path / "p.py").write_text(STEPLESS + ending)
    assert python(*RUN[1:], "p.py", cwd=tmp_path, status=status).stderr == f"kernelmark: nothing was profiled{said}\n"


CHILDREN = """
import multiprocessing, os, subprocess, sys
ASK = [sys.executable, "-c", "import sys; print('_kernelmark_boot' in sys.modules)"]
def ask(): print("_kernelmark_boot" in sys.modules, flush=True)
if __name__ == "__main__":
    subprocess.run(ASK)
    subprocess.run(ASK, env=os.environ | {"RANK": "1"})
    os.environ["PYTHONPATH"] = "elsewhere"
    worker = multiprocessing.get_context("spawn").Process(target=ask); worker.start(); worker.join()
    os.waitpid(os.posix_spawn(ASK[0], ASK, os.environ), 0)
    subprocess.run(ASK, env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")})
"""


def test_children_are_followed_however_they_start_unless_their_environment_is_clean(tmp_path):
    (tmp_path / "p.py").write_text(CHILDREN)
    assert python(*RUN[1:], "p.py", cwd=tmp_path).stdout.split() == ["True"] * 4 + ["False"]


COUNTS_SIGNALS = """
import os, signal, time
seen = []
signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
print(os.getpid(), flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(1)
print(len(seen))
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the command", "to the group"])
def test_a_signal_reaches_the_program_once(tmp_path, send):
    (tmp_path / "p.py").write_text(COUNTS_SIGNALS)
    with subprocess.Popen([*RUN, "p.py"], cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as command:
        command.stdout.readline()
        # The command starts its witness just after the program.
        time.sleep(0.5)
        send(command.pid, signal.SIGTERM)
        assert (command.stdout.read(), command.wait()) == (b"1\n", 0)


def test_killing_the_command_kills_the_program(tmp_path):
    (tmp_path / "p.py").write_text(COUNTS_SIGNALS)
    with subprocess.Popen([*RUN, "p.py"], cwd=tmp_path, stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        command.kill()
        # The program holds this pipe for as long as it lives.
        assert command.stdout.read() == b""


def test_a_daemon_that_the_program_leaves_holds_up_no_pipe(tmp_path):
    script = "sleep 60 >/dev/null 2>&1 & echo $!"
    daemon = int(python(*RUN[1:], "sh", "-c", script, cwd=tmp_path).stdout)
    # Had the pipes stayed open until it ended, there would be no such process.
    os.kill(daemon, signal.SIGKILL)
