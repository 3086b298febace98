"""`doctor` and `demo`."""

import json

import pytest

import kernelmark as km
from kernelmark.cuda import driver
from kernelmark.doctor import checks, self_test
from tests.support.environment import need_torch
from tests.support.fake_counters import FakeCounters
from tests.support.live import check_demo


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


def tried(test, capsys):
    self_test.main(test)
    return checks._outcome(test, json.loads(capsys.readouterr().out))


@pytest.mark.parametrize(
    ("denied", "status", "words"), [(False, "ok", "of DRAM bytes"), (True, "note", "CAP_SYS_ADMIN")]
)
def test_doctor_tries_the_counters(fake, capsys, denied, status, words):
    FakeCounters(fake).denied = denied
    check = tried("counters", capsys)
    assert (check.status, words in check.detail) == (status, True), check


def test_doctor_tries_the_monitor(torch, capsys, monkeypatch):
    need_torch("2.9", "raw_cuda_graph_exec")
    monkeypatch.setattr(self_test, "_torch_with_gpu", lambda: torch)
    monkeypatch.setattr(torch, "zeros", lambda size, device: torch.ones(size, device=torch.test_device))
    assert tried("monitor", capsys)[1:3] == ("ok", "timed 3 scopes inside a graph")


def test_doctor_names_a_crash_and_a_mismatched_libcupti(fake, cli, monkeypatch):
    answers = {"cupti": {"libcupti": ["/lib/libcupti.so.12"], "runtime_major": 13, "error": "it crashed"}}
    monkeypatch.setattr(checks, "_in_child", lambda test: answers.get(test, {"skipped": "no GPU"}))
    text = cli("doctor").out
    assert "libcupti.so.12 (loaded) is for CUDA 12, and the runtime is CUDA 13" in text
    assert "problem CUPTI recorder  it crashed" in text


def test_doctor_does_not_vouch_for_what_it_could_not_test(fake, monkeypatch):
    monkeypatch.setattr(checks, "_in_child", lambda test: {"error": "it crashed"})
    monkeypatch.setattr(checks, "_version_of", {"torch": "2.6.0+cu124"}.get)
    found = {check.name: check for check in checks.run_checks()}
    assert (found["subscriber"].status, "not known: it crashed" in found["subscriber"].detail) == ("note", True)
    assert (found["torch"].status, found["torch"].fix) == ("problem", "Install PyTorch 2.7 or later.")


def test_doctor_and_the_adapter_agree_on_the_oldest_torch(torch):
    from kernelmark.adapters.torch import private

    assert checks._OLDEST_TORCH == private.OLDEST_RELEASE


def test_doctors_tests_import_nothing_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "json.py").write_text("raise SystemExit(9)")
    assert "libcupti" in checks._in_child("subscriber")


def test_the_demo_without_a_gpu_tells_the_story_from_step_to_advice(cli, no_driver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer = cli("demo")
    assert (answer.status, "a real recording" in answer.err) == (0, True)
    assert all(change in " ".join(answer.out.split()) for change in ("num_workers", "50,304", "fused=True"))
    check_demo(tmp_path / "kernelmark-demo")
