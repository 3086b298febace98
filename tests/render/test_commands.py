import fcntl
import json
import os
import pty
import shutil
import struct
import subprocess
import sys
import termios

import pytest

import kernelmark as km
from kernelmark.api.result import load
from tests.formats.traces import complete, saved
from tests.support.altered import NAMES, altered, read, recorded
from tests.support.environment import DATA

LLAMA = recorded("llama_infer", "trace"), "-a", recorded("llama_infer", "labels")


def test_report_prints_the_tree_and_the_labelled_share(cli):
    done = cli("report", *LLAMA)
    assert (done.status, done.err) == (0, "")
    assert all(text in done.out for text in ("layers.* ×8", "q_proj", "100% of graph time is labelled", "elapsed"))


@pytest.mark.parametrize("by", ["op", "kernel", "class"])
def test_another_grouping_changes_only_the_table(cli, by):
    usual, grouped = (cli("report", DATA / "advice" / "gpt.json.gz", *flags).out for flags in ([], ["--by", by]))
    step_and_findings = usual.partition("\nAll GPU work")[0].partition("\nGraph ")[0]
    assert ("Step: " in step_and_findings, "Findings" in step_and_findings) == (True, True)
    assert (grouped.startswith(step_and_findings), f", by {by}: " in grouped) == (True, True)


def test_a_table_fits_the_terminal_on_stderr_if_stdout_is_none():
    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 70, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
    command = [sys.executable, "-m", "kernelmark", "report", *LLAMA]
    with open(controller), open(terminal) as stderr:
        out = subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, env=environment, check=True).stdout
    assert 60 < max(map(len, out.decode().splitlines())) <= 70


def test_flags_shape_the_data(cli):
    done = cli("report", *LLAMA, "--format", "json", "--fold", "--depth", 4, "--filter", "mlp")
    labels = [row["label"] for row in json.loads(done.out)["rows"]]
    assert labels == ["net", "net/model", "net/model/layers.*", "net/model/layers.*/mlp"]
    assert len(json.loads(cli("report", *LLAMA, "--format", "json", "--by", "op", "--top", 3).out)["rows"]) == 3


def test_warnings_stay_out_of_the_results(cli):
    done = cli(
        "report", recorded("twin_branches", "trace"), "-a", recorded("twin_branches", "labels"), "--format", "json"
    )
    assert json.loads(done.out)["warnings"][0] in done.err


def test_a_labelled_timeline_gives_the_same_report(cli, tmp_path):
    given = recorded("branches_40", "trace"), "-a", recorded("branches_40", "labels")
    assert cli("annotate", *given, "-o", tmp_path / "t.json").status == 0
    direct, again = (
        json.loads(cli("report", *args, "--format", "json").out) for args in (given, [tmp_path / "t.json"])
    )
    for key in "gpu", "graphs", "rows", "tables", "critical_paths", "idle":
        assert direct[key] == again[key]


def test_an_output_needs_force_and_is_never_an_input(cli, tmp_path):
    out = tmp_path / "r.csv"
    assert (cli("report", *LLAMA, "-o", out).out, out.read_text()[:5]) == ("", "label")
    assert "--force" in cli("report", *LLAMA, "-o", out).err
    assert cli("report", *LLAMA, "-o", out, "--force").status == 0
    trace = shutil.copy(LLAMA[0], tmp_path / "t.json.gz")
    for command in ("report", trace), ("diff", LLAMA[0], trace):
        assert cli(*command, "-o", trace, "--force").status == 2
    assert trace.read_bytes() == LLAMA[0].read_bytes()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("report", "absent.json"), "absent.json does not exist"),
        (("report", *LLAMA, "--graph", "decode"), "'llama_infer'"),
        (("report", *LLAMA, "--top", 0), "--top"),
        (("report", *LLAMA, "-a", LLAMA[2]), "2 label files"),
        (("diff", LLAMA[0], LLAMA[0], "--fail-above", "nan"), "no percentage"),
        (("diff", LLAMA[0], LLAMA[0], "-a", "a", "-a", "b", "-a", "c"), "third label file"),
    ],
)
def test_refusals(cli, args, cause):
    done = cli(*args)
    assert (done.status, done.out) == (2, "")
    assert cause in done.err


def test_a_run_with_no_gpu_work_does_not_pass_the_gate(cli, tmp_path):
    empty = altered("llama_infer", tmp_path / "empty.json", replays=slice(0))
    assert cli("diff", LLAMA[0], empty, "--fail-above", 5).status == 2


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("halves", [(slice(0, None, 2), slice(1, None, 2)), (slice(2), slice(2, None))])
def test_two_halves_of_one_run_are_never_slower(cli, tmp_path, name, halves):
    one, other = (altered(name, tmp_path / f"{half.start}.json", replays=half) for half in halves)
    for sides in (one, other), (other, one):
        done = cli("diff", *sides, "-a", recorded(name, "labels"), "--fail-above", 2)
        # With a replay or two a side, growth may be anything.
        assert (done.status, "CANNOT TELL" in done.out) in [(0, False), (3, True)], done.out


@pytest.mark.parametrize(
    ("name", "scope", "factor"),
    [
        ("llama_infer", "net/model/layers.5/mlp", 1.15),
        ("llama_infer", "net/model/layers.2/self_attn/q_proj", 2),
        ("resnet18_train", "net/layer3.1/conv2", 1.15),
        ("branches_40", "group2/node25", 2),
        ("nccl_rank0", "proj", 1.15),
    ],
)
def test_a_planted_slowdown_fails_the_gate_and_is_named_in_full(cli, tmp_path, monkeypatch, name, scope, factor):
    monkeypatch.setenv("COLUMNS", "40")
    args = recorded(name, "trace"), altered(name, tmp_path / "slow.json", slow=scope, factor=factor)
    args += "-a", recorded(name, "labels")
    done = cli("diff", *args, "--fail-above", "10%")
    assert (done.status, scope in done.out.partition("FAILED")[2]) == (1, True)
    quiet = cli("diff", *args, "--fail-above", 10, "--format", "json")
    failed = [each["label"] for each in json.loads(quiet.out)["regressions"]]
    assert (quiet.status, failed[0], scope in quiet.err) == (1, scope, True)
    assert all(label.startswith(scope) or scope.startswith(label) for label in failed)
    assert cli("diff", *args, "--fail-above", 100 * factor - 95).status == cli("diff", *args).status == 0
    assert cli("diff", args[1], args[0], *args[2:], "--fail-above", 0).status == 0


def test_each_side_may_have_its_own_labels(cli, tmp_path):
    labels = read("llama_infer", "labels")
    next(scope for scope in labels["scopes"] if scope["name"] == "lm_head")["name"] = "head"
    (tmp_path / "new.json").write_text(json.dumps(labels))
    done = cli("diff", LLAMA[0], *LLAMA, "-a", tmp_path / "new.json", "--format", "json")
    changed = {
        row["label"]: row["verdict"] for row in json.loads(done.out)["comparisons"][0]["rows"] if row["change_ns"]
    }
    assert changed == {"net/lm_head": "removed", "net/head": "added"}


def test_one_label_file_serves_an_eager_run_and_a_graphed_one(cli, tmp_path):
    calls = [complete("cuda_runtime", "cudaLaunchKernel", 20 * n + 1, 2, 9, 9, correlation=n) for n in (1, 2)]
    kernels = [complete("kernel", "k", 20 * n + 5, 4, correlation=n, stream=7) for n in (1, 2)]
    marks = [complete("user_annotation", "net", 20 * n, 9, 9, 9) for n in (1, 2)]
    eager = saved(tmp_path, calls + kernels + marks)
    for sides in (eager, LLAMA[0]), (LLAMA[0], eager):
        done = cli("diff", *sides, *LLAMA[1:], "--format", "json")
        assert done.status == 0, done.err
        rows = [row for each in json.loads(done.out)["comparisons"] for row in each["rows"]]
        assert "net/lm_head" in {row["label"] for row in rows}
        assert cli("diff", *sides, "-a", recorded("branches_12", "labels")).status == 2
    neither = cli("diff", eager, eager, *LLAMA[1:])
    assert (neither.status, LLAMA[2].name in neither.err) == (2, True)


def test_pages_and_timelines_follow_the_suffix(cli, tmp_path):
    result = load(LLAMA[0], LLAMA[2])
    result.export(tmp_path / "page.html")
    result.export(tmp_path / "timeline.json", lanes="none")
    assert cli("diff", LLAMA[0], *LLAMA, "-o", tmp_path / "diff.html").status == 0
    assert (
        cli("report", recorded("resnet18_train", "trace"), LLAMA[0], "-j", 1, "-o", tmp_path / "ranks.html").status == 0
    )
    for page, text in ("page", "q_proj"), ("diff", "Nothing changed"), ("ranks", "straggler"):
        assert text in (tmp_path / f"{page}.html").read_text(encoding="utf-8")
    assert load(tmp_path / "timeline.json").report().rows == result.report().rows


@pytest.mark.parametrize("command", [("report", *LLAMA), ("diff", LLAMA[0], *LLAMA)])
def test_each_output_is_written_in_its_own_format(cli, tmp_path, command):
    page, data = tmp_path / "a.html", tmp_path / "b.json"
    done = cli(*command, "-o", page, "-o", data)
    assert (done.status, done.out, str(page) in done.err, str(data) in done.err) == (0, "", True, True)
    assert page.read_text(encoding="utf-8").startswith("<!doctype html>")
    assert json.loads(data.read_text()) == json.loads(cli(*command, "--format", "json").out)


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (("report", "-o", "a.html", "-o", "b.xyz"), "b.xyz has no suffix"),
        (("report", "-o", "a.html", "-o", "./a.html"), "named twice"),
        (("report", "-o", "a.html", "-o", "b.json", "--format", "html"), "b.json is named as json"),
        (("report", "-o", "b.json", "-o", "a.html", "--merge", "b.json"), "both the report and the timeline"),
        (("report", "--merge", "a.json", "--merge", "b.json"), "--merge was given 2 times"),
        (("annotate", "-o", "a.html", "-o", "b.json"), "-o was given 2 times"),
    ],
)
def test_no_output_is_written_unless_all_can_be(cli, tmp_path, monkeypatch, args, reason):
    monkeypatch.chdir(tmp_path)
    done = cli(*args, *LLAMA)
    assert (done.status, os.listdir(tmp_path)) == (2, [])
    assert reason in done.err


def run(*args, **options):
    return subprocess.run([sys.executable, "-m", "kernelmark", *args], stderr=subprocess.PIPE, **options)


@pytest.mark.parametrize("form", ["table", "json"])
def test_a_full_disk_behind_stdout_is_a_refusal_and_no_regression(form):
    with open("/dev/full", "w") as full:
        done = run("diff", LLAMA[0], *LLAMA, "--format", form, stdout=full)
    assert (done.returncode, done.stderr.count(b"\n"), b"No space left" in done.stderr) == (2, 1, True)


def test_data_on_stdout_is_utf8_in_any_locale(tmp_path):
    trace = saved(tmp_path, [complete("kernel", "注意é", 5, stream=7)])
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = run("report", trace, "--by", "kernel", "--format", "csv", stdout=subprocess.PIPE, env=ascii_only)
    assert "注意é" in done.stdout.decode()


def test_a_narrow_terminal_keeps_the_column_of_what_limits_each_row():
    text = load(DATA / "readme" / "lightning.json.gz").report().render(width=80)
    assert next(line for line in text.splitlines() if line.startswith("scope")).split() == [
        *("scope", "median", "kernels", "bound", "share")
    ]


def test_separate_runs_are_not_taken_for_ranks_in_silence(cli):
    runs = [DATA / "gate" / f"training.same.{number}.json.gz" for number in (0, 1)]
    assert "To compare separate runs, use `kernelmark diff`." in cli("report", *runs, "-j", 1).err


def test_the_first_straggler_is_an_attribute_as_in_the_first_release():
    ranks = [recorded(f"nccl_rank{rank}", "trace") for rank in (0, 1)]
    report = km.report_ranks(ranks, jobs=1)
    assert (report.straggler.rank, [text for text in report.warnings if "separate runs" in text]) == (1, [])


def test_a_monitors_samples_are_not_compared_with_a_profile():
    profile, samples = (DATA / "format1" / "bb86419" / name for name in ("run.json.gz", "monitor.json.gz"))
    with pytest.raises(km.KernelmarkError, match="Record both sides in the same way"):
        km.diff(profile, samples)


@pytest.mark.parametrize("options", [{"top": "3"}, {"depth": 1.5}, {"by": None}, {"filter": 3}, {"graph": 64}])
def test_an_option_of_the_wrong_type_is_named(options):
    with pytest.raises(km.KernelmarkError, match=f"^{next(iter(options))} is "):
        load(LLAMA[0]).report(**options)
