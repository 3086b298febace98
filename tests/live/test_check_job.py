"""`kernelmark run --check` as a command, around a job on the fake driver."""

import os
import re
import signal
import subprocess
import sys

import pytest

import kernelmark as km
from tests.live.test_monitor_job import ON_THE_FAKE
from tests.support.environment import need_module, need_torch
from tests.support.live import python

CHECK = "-m", "kernelmark", "run", "--check", "-o", "out.json.gz"
NATIVE_CALLS = """fake = fake_cuda.install(pytest.MonkeyPatch())
from tests.support.fake_probes.markers import offer_native_calls
offer_native_calls(pytest.MonkeyPatch(), fake)
"""
JOB = f"""{ON_THE_FAKE.replace(NATIVE_CALLS.splitlines(keepends=True)[0], NATIVE_CALLS)}
from tests.live.test_check import captured, fail_in, model_of
from types import SimpleNamespace

graph = captured(torch, model_of(torch))
mapped = [line.split()[5] for line in open("/proc/self/maps") if f"/{{os.getpid()}}.0" in line]
print(os.path.dirname(mapped[0]), fake.profiler.opened, flush=True)
fail_in(SimpleNamespace(fake=fake), graph, "plant2", int(sys.argv[1]), after=40)
if sys.argv[1] == "0":
    while not os.path.exists("out.json.gz"):
        time.sleep(0.1)
    os.kill(os.getpid(), 9)
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("flags", "status", "kind", "exit_status"),
    [((), 700, "fault", 7), ((), 0, "hang", -signal.SIGKILL), (("--monitor", 0), 710, "fault", 7)],
    ids=["fault", "killed in a hang", "beside the monitor"],
)
def test_the_failure_is_said_once_and_saved_and_the_job_ends_in_its_own_way(tmp_path, flags, status, kind, exit_status):
    need_torch("2.9", "CUDAGraph.raw_cuda_graph_exec")
    need_module("prometheus_client")
    (tmp_path / "job.py").write_text(JOB)
    child = python(*CHECK, *flags, "job.py", status, cwd=tmp_path, status=exit_status)
    shared_folder, has_a_profiler = child.stdout.split()
    assert (os.path.exists(shared_folder), has_a_profiler) == (False, "False")
    assert len(re.findall(f"{kind} in Net/layers.2", child.stderr, re.IGNORECASE)) == 1, child.stderr
    assert "arning" not in child.stderr
    assert sorted(os.listdir(tmp_path)) == ["job.py", "out.json.gz"]
    data = km.load(tmp_path / "out.json.gz").report().to_dict()
    assert (data["failure"]["kind"], data["failure"]["label"], data["failure"]["replay"]) == (kind, "Net/layers.2", 41)
    assert data["monitored_launches"] == (41 if flags else None)
    report = python("-m", "kernelmark", "report", "out.json.gz", cwd=tmp_path)
    assert report.stdout.startswith(f"{kind.title()} in Net/layers.2\n")
    assert flags or not report.stderr


def test_a_program_with_no_graph_is_told_that_nothing_was_checked(tmp_path):
    child = python(*CHECK, "true", cwd=tmp_path)
    assert child.stderr.startswith("kernelmark: nothing was checked, since no PyTorch")


@pytest.mark.parametrize(
    "flags",
    [["--every-kernel"], *(["--check", flag] for flag in ("--counters", "--signal=USR2", "--steps=3", "--skip=0"))],
)
def test_flags_that_do_not_go_together_are_refused(tmp_path, flags):
    child = subprocess.run([sys.executable, *CHECK[:3], *flags, "true"], cwd=tmp_path, capture_output=True, text=True)
    assert child.returncode
    assert re.search(r"--check.*leave", child.stderr, re.IGNORECASE | re.DOTALL)
