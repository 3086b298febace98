"""What is said of the whole run."""

import pytest

from kernelmark.api.result import Result
from kernelmark.model.run import HostTime, InnerLoop, Run, RunPart, Stretch, TrueSteps
from kernelmark.model.units import long_time
from kernelmark.render.run import run_text
from tests.support.made import Made
from tests.support.simulator import Replay, Sync, simulate

MS, S = 10**6, 10**9


def long_run():
    parts = [
        RunPart("steps", 150 * S),
        RunPart("startup", 20 * S),
        RunPart("compilation", 20 * S, "/src/model.py:9", 2),
        *(RunPart("stall", n * S, f"/src/data.py:{n}", 1) for n in (4, 3, 1, 1, 1)),
    ]
    host = [HostTime("main", "/src/train.py:41", 40 * MS, True), HostTime("log", "/src/train.py:50", 8 * MS)]
    return Run(
        200 * S,
        3000,
        parts,
        "/src/train.py:41",
        50 * MS,
        [TrueSteps(["a"], 1500, 60 * MS, host=host), TrueSteps(["b"], 500, 20 * MS)],
        [InnerLoop("/src/train.py:44", 4, 9 * MS, "micro_batches"), InnerLoop("/src/train.py:60", 0.1, 2 * MS)],
    )


def rows(text):
    return [" ".join(line.rstrip("█▏▎▍▌▋▊▉ ").split()) for line in text.splitlines()]


def test_a_loop_that_updates_only_in_some_turns_is_not_said_to_lie_inside_itself():
    run = long_run()
    run.inner_loops[0].source = run.source
    assert (
        "A step is 4 turns of the loop at train.py:41 (micro-batches, 9.00 ms each). Inside it, the loop at "
        "train.py:60 turns once in 10 steps (2.00 ms each). The mean"
    ) in " ".join(run_text(run).split())


def test_the_summary_has_the_parts_the_step_and_the_hosts_lines():
    text = run_text(long_run())
    assert rows(text)[0] == "Run: 3 min 20 s, 3,000 steps"
    assert (
        "A step is a turn of the loop at train.py:41. Inside it, the loop at train.py:44 turns 4 times (micro-batches, "
        "9.00 ms each); the loop at train.py:60 turns once in 10 steps (2.00 ms each). "
        "The mean step takes 50.0 ms, over 2,000 steps with no profiler."
    ) in " ".join(text.split())
    assert {
        "start-up 20.0 s 10.0%",
        "compilation (model.py:9) 2 20.0 s 10.0%",
        "steps 2 min 30 s 75.0%",
        "stalls (data.py:4) 1 4.00 s 2.0%",
        "stalls (elsewhere) 2 2.00 s 1.0%",
        "DataLoader (train.py:41) 30.0 ms 60.0%",
        "log (train.py:50) 6.00 ms 12.0%",
        "(elsewhere) 14.0 ms 28.0%",
    } <= set(rows(text))


@pytest.mark.parametrize(("sources", "rest"), [(1, "9.00 s 9.0%"), (5, "12.0 s 12.0%")])
def test_time_with_no_source_line_comes_last_in_its_kind_and_says_that_it_is_the_rest(sources, rest):
    parts = [RunPart("between", 9 * S), *(RunPart("between", n * S, f"a.py:{n}") for n in range(1, sources + 1))]
    shown = [row for row in rows(run_text(Run(100 * S, 0, parts))) if row.startswith("outside")]
    assert shown[0].startswith(f"outside the loop (a.py:{sources})")
    assert shown[min(sources, 3) :] == [f"outside the loop (elsewhere) {rest}"]


def test_a_run_without_steps_gives_its_note_as_plain_text():
    run = Run(S, 0, [RunPart("startup", S, "\x1b[2Ja.py:1")], has_ended=False, notes=["No loop turned."])
    assert rows(run_text(run)) == [
        "Run: 1.00 s so far, 0 steps",
        "No loop turned.",
        "part wall time share",
        r"start-up (\x1b[2Ja.py:1) 1.00 s 100.0%",
    ]


@pytest.mark.parametrize(
    ("seconds", "text"), [(119, "119 s"), (3599.7, "1 h 0 min"), (7380, "2 h 3 min"), (3 * 86400 + 3600, "3 days 1 h")]
)
def test_long_times_are_given_in_larger_units(seconds, text):
    assert long_time(seconds * S) == text


def test_the_json_has_the_run_where_it_is_known():
    made = Made()
    made.eager("a", 0, 10)
    assert made.report().to_dict()["run"] is None
    labelled = made.labelled()
    labelled.trace.run = long_run()
    run = Result(labelled).report().to_dict()["run"]
    assert (run["wall_ns"], run["steps"], run["mean_step_ns"]) == (200 * S, 3000, 50 * MS)
    assert run["parts"][2] == {"kind": "compilation", "wall_ns": 20 * S, "source": "/src/model.py:9", "count": 2}
    assert sum(part["wall_ns"] for part in run["parts"]) == run["wall_ns"]


def report_with(*parts, **more):
    """A run whose steps take 100 s at their usual length."""
    result = simulate([Replay(10), Sync(20)], unwatched=range(40)).result
    run = result._labelled.trace.run
    run.parts = [RunPart("startup", 500 * S), RunPart("steps", 100 * S), *parts]
    run.wall_ns = sum(part.wall_ns for part in run.parts)
    for name, value in more.items():
        setattr(run, name, value)
    return result.report()


@pytest.mark.parametrize(
    ("part", "kind", "text"),
    [
        (
            RunPart("compilation", 100 * S, "/a.py:3", 4, mid_run_ns=25 * S),
            "recompile",
            "Compiling again after the warm-up took 25.0 s (20% of the loop's time), at a.py:3.",
        ),
        (RunPart("stall", 25 * S, "/a.py:3", 1), "stall", "One stall took 25.0 s (20% of the loop's time), at a.py:3."),
        (RunPart("checkpoint", 25 * S, "/a.py:3", 5), "checkpoint", "Saving 5 checkpoints took 25.0 s (20% of"),
        (RunPart("evaluation", 25 * S, "/a.py:3"), "evaluation", "Evaluation took 25.0 s (20% of"),
        (RunPart("drift", 25 * S), "drift", "The steps got slower as the run went on, which cost 25.0 s (20% of"),
    ],
)
def test_a_large_part_of_the_run_is_a_finding_with_its_line(part, kind, text):
    first = report_with(part).to_dict()["findings"][0]
    assert (first["kind"], first["source"], first["stake_ns"]) == (kind, part.source, 25 * S)
    assert first["text"].startswith(text)


def test_the_first_compilation_and_small_parts_are_no_findings():
    report = report_with(RunPart("compilation", 100 * S, "/a.py:3", 1), RunPart("checkpoint", S, "/a.py:9", 1))
    assert report.findings == []
    assert "compilation (a.py:3) 1 100 s 14.3%" in rows(report.render())


def test_the_page_plots_the_steps_with_the_window_and_marks_a_stall():
    stretches = [
        Stretch(0, 600, 600 * MS, MS, "unwatched"),
        Stretch(S, 100, 200 * MS, 2 * MS, "watched"),
        Stretch(2 * S, 300, 330 * MS, 31 * MS, "slowed"),
    ]
    page = report_with(RunPart("stall", 25 * S, "<b>.py:3", 1), stretches=stretches).render("html")
    assert '<i class="window" style="left:60.000%;width:10.000%">' in page
    assert '<path class="watched" d="M600 100V33.3h100V100z"/>' in page
    assert 'title="One of steps 701 to 1,000: 31.0 ms, 2.00 s into the run"' in page
    assert ("stalls (&lt;b&gt;.py:3)" in page, "<b>.py" in page) == (True, False)
