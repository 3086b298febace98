import contextlib
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys

import pytest

import kernelmark as km
from kernelmark.api.exporting import default_output
from kernelmark.timeline.layout import Layout
from tests.support.environment import DATA, RECORDINGS

LABELS = RECORDINGS / "nccl_rank0.labels.json.gz"
both_formats = pytest.mark.parametrize("name", ["out.json", "out.pftrace"])


@pytest.fixture
def trace(tmp_path):
    return shutil.copyfile(RECORDINGS / "nccl_rank0.trace.json.gz", tmp_path / "run.json.gz")


def test_the_last_line_gives_the_path_the_counts_the_share_and_the_viewer(cli, trace):
    done = cli("annotate", trace, "-a", LABELS)
    output = trace.with_name("run.annotated.json.gz")
    assert (done.status, done.out) == (0, "")
    assert done.err.splitlines()[-1] == (
        f"Wrote {output}: 21 GPU events, 3 graph replays, 100% of graph time labelled. "
        "Open it at https://ui.perfetto.dev"
    )
    assert output.read_bytes().startswith(b"\x1f\x8b")
    assert "2 of 3 graph replays" in cli("annotate", trace, "-a", LABELS, "--replays", 2, "--force").err


@pytest.mark.parametrize(
    ("trace", "output"),
    [
        ("a/x.pt.trace.json", "a/x.pt.trace.annotated.json"),
        ("x.JSON.GZ", "x.annotated.json.gz"),
        ("x.json.zst", "x.annotated.json.gz"),
        ("x", "x.annotated.json"),
    ],
)
def test_the_default_name_is_the_joiners(trace, output):
    assert default_output(trace) == output


def test_overwriting_needs_force_and_never_reaches_an_input(cli, trace):
    output = trace.with_name("out.json")
    output.write_text("mine")
    refused = cli("annotate", trace, "-a", LABELS, "-o", output)
    assert (refused.status, output.read_text()) == (2, "mine")
    assert "--force" in refused.err
    assert cli("annotate", trace, "-a", LABELS, "-o", output, "--force").status == 0
    assert json.loads(output.read_text())["traceEvents"]
    assert "also an input" in cli("annotate", trace, "-a", LABELS, "-o", trace, "--force").err


def test_an_unknown_suffix_is_refused_before_the_trace_is_read(cli, tmp_path):
    (tmp_path / "broken.json").write_text("no trace")
    refused = cli("annotate", tmp_path / "broken.json", "-o", tmp_path / "out.txt")
    assert refused.status == 2
    assert "out.txt has no suffix that names a timeline format" in refused.err


def test_flags_reach_the_timeline(cli, trace):
    output = trace.with_name("out.json")
    done = cli("annotate", trace, "-a", LABELS, "-o", output, "--default-stream", 3, "--replays", 1)
    assert "7 of 21 GPU events" in done.err
    kernels = [event for event in json.loads(output.read_text())["traceEvents"] if event.get("cat") == "kernel"]
    assert [event["args"]["stream"] for event in kernels] == [3] * 7
    assert cli("annotate", trace, "--lanes", "none", "--default-stream", 3).status == 2


def test_in_a_trace_with_no_graph_the_flag_for_replays_keeps_whole_steps(cli, tmp_path):
    trace, output = DATA / "advice" / "small_eager_model.json.gz", tmp_path / "out.json"
    assert "warning" not in cli("annotate", trace, "-o", output, "--replays", 2).err
    whole, slim = (km.load(path).report().to_dict() for path in (trace, output))
    assert (whole["steps"]["count"] > 2, slim["steps"]["count"]) == (True, 2)
    assert slim["gpu"]["events"] == 2 * whole["tables"][0]["events"] / whole["steps"]["count"]


def test_annotating_its_own_output_changes_nothing(cli, trace):
    once, twice = trace.with_name("once.json"), trace.with_name("twice.json")
    cli("annotate", trace, "-a", LABELS, "-o", once)
    assert cli("annotate", once, "-o", twice).status == 0

    def events(path):
        found = json.loads(path.read_text())["traceEvents"]
        for event in found:
            event.get("args", {}).pop("kernelmark", None)  # It points into that file's own header.
        return sorted(json.dumps(event, sort_keys=True) for event in found)

    assert events(once) == events(twice)


def test_a_trace_without_labels_says_how_to_give_them(cli, trace):
    *_, why, last = cli("annotate", trace).err.splitlines()
    assert why.endswith("Give the capture's labels with -a.")
    assert ", 0% of graph time labelled" in last


def test_html_gives_the_reports_page(cli, trace):
    assert cli("annotate", trace, "-a", LABELS, "-o", trace.with_name("out.html")).status == 0
    assert "all_reduce" in trace.with_name("out.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("flag", ["--replays=1", "--lanes=none", "--default-stream=7", "--no-python-frames"])
def test_a_flag_that_a_page_would_ignore_is_refused(cli, trace, flag):
    refused = cli("annotate", trace, flag, "-o", page := trace.with_name("out.html"))
    assert (refused.status, "shape a timeline" in refused.err, page.exists()) == (2, True, False)


@both_formats
def test_ctrl_c_leaves_the_old_file_and_nothing_else(name, cli, trace, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(Layout, "spans", interrupt)
    output = trace.with_name(name)
    output.write_text("old")
    assert cli("annotate", trace, "-a", LABELS, "-o", output, "--force").status == 130
    assert output.read_text() == "old"
    assert set(trace.parent.iterdir()) == {trace, output}


@both_formats
def test_a_full_disk_is_a_refusal_that_leaves_nothing(name, trace):
    done = subprocess.run(
        [sys.executable, "-B", "-m", "kernelmark", "annotate", trace, "-a", LABELS, "-o", trace.with_name(name)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert f"{name} could not be written" in done.stderr
    assert list(trace.parent.iterdir()) == [trace]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_being_killed_leaves_nothing(number, cli, trace, monkeypatch):
    def spans(self):
        assert signal.getsignal(number) is not signal.SIG_DFL
        signal.raise_signal(number)

    monkeypatch.setattr(Layout, "spans", spans)
    before = signal.signal(number, signal.SIG_DFL)
    try:
        assert cli("annotate", trace, "-a", LABELS).status == 128 + number
    finally:
        assert signal.signal(number, before) is signal.SIG_DFL
    assert list(trace.parent.iterdir()) == [trace]


def test_a_terminal_gets_a_progress_bar(trace):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "kernelmark", "annotate", trace, "-a", LABELS]
    with subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while text := file.read(4096):
                shown += text
    assert (process.returncode, b"Reading run.json.gz" in shown, b"Writing run.annotated" in shown) == (0, True, True)
