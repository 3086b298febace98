"""The benchmark that follows the findings: its edits, its turns and its verdicts, with no GPU."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu.following import PROGRAMS, Outcome, is_close, plans_in, saved_shares, summarise
from benchmarks.gpu.variant_runs import UNEDITED, Plan, Variant, _opening_imports, edited
from tests.support.environment import ROOT

PLANS = plans_in([PROGRAMS / "variants"])


@pytest.mark.parametrize("name", PLANS)
def test_every_variant_is_a_valid_program_that_differs(name):
    source = (PROGRAMS / "frameworks" / f"{name}.py").read_text()
    for variant in PLANS[name].variants.values():
        assert compile(edited(source, variant, PLANS[name]), name, "exec") != compile(source, name, "exec")


def test_a_variant_that_fails_leaves_the_others_their_turns(tmp_path):
    (tmp_path / "clock.py").write_text("")
    (tmp_path / "loop.py").write_text("import clock, os\nfor step in range(20):\n    clock.tick()\n")
    edits = {"ends": {"in range(20)": "in range(7)"}, "dies": {"clock.tick()": "os._exit(1)"}, "stale": {"z": ""}}
    (tmp_path / "plans.py").write_text(
        "from benchmarks.gpu.variant_runs import Plan, Variant\n"
        f"variants = {{name: Variant(each) for name, each in {edits!r}.items()}}\n"
        "PLANS = {'loop': Plan(variants, warm_up=2, turns=2, steps=3, forks=False)}"
    )
    flags = "--no-verdict", "--programs", tmp_path / "loop.py", "--variants", tmp_path / "plans.py", "--keep", tmp_path
    subprocess.run([sys.executable, "-m", "benchmarks.gpu.following", *flags], cwd=ROOT, check=True, timeout=60)
    results = json.loads((tmp_path / "loop.turns.json").read_text())
    assert [sum(ms is not None for ms in each["turns_ms"]) for each in results.values()] == [2, 1, 0, 0]
    assert [(each["error"] or "").splitlines()[-1:] for each in results.values()] == [
        [],
        ["The program ended before its turns did."],
        ["The process died."],
        ["ValueError: The program has no 'z'."],
    ]


def test_a_saving_is_the_median_over_turns_of_the_same_round():
    results = {
        UNEDITED: {"turns_ms": [10, 20, 40], "error": None},
        "faster": {"turns_ms": [8, 16, 80], "error": None},
        "broken": {"turns_ms": [None] * 3, "error": "It died."},
    }
    plan = Plan(dict.fromkeys(("faster", "broken", "not run"), Variant({})))
    assert saved_shares(results, plan) == {"faster": pytest.approx(0.2), "broken": None}


@pytest.mark.parametrize(
    ("predicted", "measured", "holds"),
    [([0.5], 0.41, True), ([0.5], 0.39, False), ([0.5, 0.2, 0.8], 0.21, True), ([0.1], -0.1, False)],
)
def test_a_prediction_holds_within_a_quarter_or_within_its_range(predicted, measured, holds):
    assert is_close(predicted, measured) == holds


def test_a_finding_that_claims_no_saving_is_counted_and_must_still_do_no_harm(capsys):
    outcomes = [Outcome("a", [0.5], "a", 0.5), Outcome("b", [], "b", -0.1), Outcome("c", [], None, None)]
    summarise([True], [*outcomes, Outcome("d", [0.2], None, None)], {})
    printed = capsys.readouterr().out
    for words in "in 1 of 1", "2 of the 4 findings claim no saving: b, c", "saves nothing: b\n", "follows: d\n":
        assert words in printed


def test_only_the_opening_imports_run_before_the_fork():
    source = "import os\nos.getpid()\nimport re\nfor step in range(3):\n    pass\nimport json\n"
    assert _opening_imports(source) == "import os\nos.getpid()\nimport re"


def test_a_variant_that_never_warms_up_is_left_out_at_the_limit(tmp_path):
    (tmp_path / "clock.py").write_text("")
    (tmp_path / "loop.py").write_text("import clock, time\nfor step in range(3):\n    clock.tick()\n")
    (tmp_path / "plans.py").write_text(
        "from benchmarks.gpu.variant_runs import Plan, Variant\n"
        "variants = {'same': Variant({}), 'stuck': Variant({'clock.tick()': 'time.sleep(600)'})}\n"
        "PLANS = {'loop': Plan(variants, warm_up=2, turns=2, steps=3, forks=False, edits={'range(3)': 'range(20)'})}"
    )
    flags = "--no-verdict", "--programs", tmp_path / "loop.py", "--variants", tmp_path / "plans.py", "--keep", tmp_path
    command = [sys.executable, "-m", "benchmarks.gpu.following", "--limit", "40", *flags]
    subprocess.run(command, cwd=ROOT, check=True, timeout=60)
    results = json.loads((tmp_path / "loop.turns.json").read_text())
    assert {name: (len(each["turns_ms"]), each["error"]) for name, each in results.items()} == {
        UNEDITED: (2, None),
        "same": (2, None),
    }
