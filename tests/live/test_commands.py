"""`doctor` and `demo`."""

import json

import pytest

import kernelmark as km
from kernelmark.cuda import driver
from kernelmark.doctor import checks, self_test
from tests.support.live import events_of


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
