"""`run`, `doctor` and `demo`."""

import json
import os

import pytest

import kernelmark as km
from kernelmark.cuda import driver
from kernelmark.doctor import checks, self_test
from tests.support.environment import need_module
from tests.support.live import REAL, events_of, python

PROGRAM = """
import multiprocessing, os, signal, sys
import pytest
import kernelmark as km
from tests.support import fake_cuda, raw_cuda

def replay(count, signal_at=()):
    if os.environ["MACHINE"] != "real":
        fake_cuda.install(pytest.MonkeyPatch())
    cuda = raw_cuda.Cuda()
    stream = cuda.stream()
    cuda.begin(stream)
    with km.watch(stream) as watched, km.mark("work"):
        cuda.launch(stream, 1)
    executable = cuda.instantiate(cuda.end(stream))
    for number in range(count):
        if number in signal_at:
            os.kill(os.getpid(), signal.SIGUSR1)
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
        replay(int(sys.argv[1]), signal_at=(5, 20) if "signal" in sys.argv else ())
    sys.exit(3)
"""


@pytest.fixture(params=["fake", REAL])
def run(request, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def start(*args, status=3):
        return python(
            "-m", "kernelmark", "run", *args, cwd=tmp_path, status=status, env=os.environ | {"MACHINE": request.param}
        )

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
    child = run("-o", "t.json", "--signal", "USR1", "--replays", 4, "program.py", 40, "signal")
    assert "stay slower afterwards" in child.stderr
    assert replays_in(tmp_path) == {"t.json": 4, "t.2.json": 4}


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
    [(["gone.py"], "does not exist"), (["-o", "t.txt", "p.py"], "no suffix"), (["-o", "old.json", "p.py"], "--force")],
)
def test_run_refuses_before_it_starts_the_program(cli, tmp_path, monkeypatch, args, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execve", None)
    (tmp_path / "p.py").touch()
    (tmp_path / "old.json").touch()
    refusal = cli("run", *args)
    assert (refusal.status, cause in refusal.err) == (2, True)


@pytest.fixture
def no_driver(monkeypatch):
    def refuse():
        raise km.KernelmarkError("No NVIDIA driver")

    monkeypatch.setattr(driver, "load", refuse)


def test_doctor_answers_without_a_gpu(cli, no_driver, monkeypatch):
    monkeypatch.setenv("TEARDOWN_CUPTI", "1")
    answer = cli("doctor", "--format", "json")
    found = {check["name"]: check for check in json.loads(answer.out)["checks"]}
    assert (answer.status, found["driver"]["status"], found["environment"]["fix"]) == (
        0,
        "note",
        "Unset TEARDOWN_CUPTI.",
    )
    assert "Unset TEARDOWN_CUPTI." in cli("doctor").out


def test_doctors_self_test_passes(cuda, capsys):
    self_test.main("cupti")
    found = json.loads(capsys.readouterr().out)
    assert checks._outcome("CUPTI", found) == (
        "CUPTI",
        "ok",
        "captured, replayed and labelled 6 events by node id",
        None,
    )


def test_doctor_names_a_crash_and_a_mismatched_libcupti(fake, cli, monkeypatch):
    answers = {"cupti": {"libcupti": ["/lib/libcupti.so.12"], "runtime_major": 13, "error": "it crashed"}}
    monkeypatch.setattr(checks, "_in_child", lambda test: answers.get(test, {"skipped": "no GPU"}))
    text = cli("doctor").out
    assert "libcupti.so.12 (loaded) is for CUDA 12, and the runtime is CUDA 13" in text
    assert "problem CUPTI recorder  it crashed" in text


def test_the_demo_without_a_gpu_says_so_and_labels_every_kernel(cli, no_driver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer = cli("demo")
    assert (answer.status, "a real recording" in answer.err, "attention" in answer.out) == (0, True, True)
    found = {event.label for event in events_of(km.load("kernelmark-demo/labelled.json.gz"))}
    assert found == {f"block/{name}" for name in ("qkv_proj", "attention", "out_proj", "mlp/up", "mlp/down")}
