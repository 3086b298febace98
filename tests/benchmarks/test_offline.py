import json

from benchmarks.offline import traces
from benchmarks.offline.__main__ import main
from kernelmark.api.loading import load


def test_the_benchmarks_trace_is_what_it_says(tmp_path):
    traces.write_labels(tmp_path / "labels.json", tmp_path / "annotations.pkl")
    written = traces.write_trace(tmp_path / "trace.json", 1_500_000, ids=True)
    ours = load(tmp_path / "trace.json", tmp_path / "labels.json")
    theirs = load(tmp_path / "trace.json", tmp_path / "annotations.pkl")
    assert written == (len(ours.trace.gpu), len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]))
    assert ours.warnings == []
    assert ours.replays.whole.tolist() == [True] * 4
    assert (theirs.attribution.label[theirs.replay >= 0] >= 0).mean() > 0.97


def test_the_benchmark_runs(capsys):
    sizes = "--size", "0.5", "--scale", "2", "--round-trip", "0.5", "--graphs", "2", "--nsight", "500"
    main([*sizes, "--variants", "no-ids-gzip", "--no-peers", "--repeat", "1"])
    printed = capsys.readouterr().out
    assert "none of which fits: 10 times as many" in printed
    assert "met     eager kernels: report in" in printed
    assert "bytes per further GPU event" in printed
    assert "times as fast as json.load and dump" in printed
    assert "report on a tiny trace takes" in printed
    assert "of annotate's time (it pays from 10%)" in printed
    assert "met     import kernelmark loads none of" in printed


def test_a_part_runs_alone(capsys):
    main(["--parts", "tiny_trace", "--no-peers", "--repeat", "1"])
    (verdict,) = capsys.readouterr().out.split("Targets\n")[1].splitlines()
    assert "report on a tiny trace takes" in verdict
