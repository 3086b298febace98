"""Wherever a command's output leads, its inputs stay as they are and its exit status is its verdict."""

import os
import shutil
import subprocess
import sys

import pytest

import kernelmark as km
from tests.support.environment import DATA


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DATA / "format1" / "recorded.json.gz", "t.json.gz")
    return tmp_path / "t.json.gz"


COMMANDS = [["report", "t.json.gz"], ["annotate", "t.json.gz"], ["diff", "t.json.gz", "t.json.gz"]]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    "spelling",
    ["new/../t.json.gz", "a/b/../../t.json.gz", "t.json.gz/", "here/t.json.gz", "new/../soft.json", "hard.json"],
)
def test_no_spelling_of_a_path_replaces_an_input(cli, trace, command, spelling):
    os.symlink(".", "here")
    os.symlink("t.json.gz", "soft.json")
    os.link("t.json.gz", "hard.json")
    before = trace.read_bytes()
    done = cli(*command, "-o", spelling, "--force")
    assert (done.status, "is also an input" in done.err) == (2, True)
    assert trace.read_bytes() == before


def test_nor_does_one_in_the_library(trace):
    result = km.load(trace)
    for write in result.export, result.report().save:
        with pytest.raises(km.KernelmarkError, match="is also an input"):
            write("new/../t.json.gz")


def test_no_spelling_replaces_another_file_without_force(cli, trace):
    trace.with_name("old.json").write_text("kept")
    assert "Pass --force" in cli("report", trace, "-o", "new/../old.json").err
    assert trace.with_name("old.json").read_text() == "kept"


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("x" * 300 + ".json", "too long"),
        ("loop.json", "symbolic links"),
        ("loop.json/x.json", "symbolic links"),
        ("t.json.gz/x.json", "Not a directory"),
    ],
    ids=["long", "loop", "in a loop", "in a file"],
)
def test_an_unwritable_output_is_refused_before_the_work(cli, trace, command, output, cause):
    os.symlink("loop.json", "loop.json")
    trace.write_text("no trace, which would be the complaint if it were read")
    done = cli(*command, "-o", output)
    assert done.status == 2
    assert "could not be written" in done.err
    assert cause in done.err


def command_line(*args, **streams):
    return subprocess.run([sys.executable, "-m", "kernelmark", *args], text=True, **streams)


def test_a_passing_gate_passes_though_its_reader_has_left(trace):
    reading, writing = os.pipe()
    os.close(reading)
    done = command_line("diff", trace, trace, "--fail-above", "5", stdout=writing, stderr=writing)
    os.close(writing)
    assert done.returncode == 0


def test_a_closed_stdout_is_a_refusal_only_where_it_is_needed(trace):
    closed = {"preexec_fn": lambda: os.close(1), "stderr": subprocess.PIPE}
    refused = command_line("report", trace, **closed)
    assert (refused.returncode, refused.stderr.splitlines()[-1][:36]) == (2, "error: The standard output is closed")
    assert command_line("report", trace, "-o", "r.txt", **closed).returncode == 0


def test_a_closed_stderr_loses_only_the_messages(trace):
    done = command_line("report", trace, "--format", "csv", preexec_fn=lambda: os.close(2), stdout=subprocess.PIPE)
    assert (done.returncode, done.stdout[:6]) == (0, "label,")
