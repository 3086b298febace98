"""The recordings are those of `benchmarks.gpu.advice`, made on an H200 with each step's time beside them."""

import json

import pytest

import kernelmark as km
from tests.support.environment import DATA
from tests.support.made import Made

RECORDED = DATA / "advice"
TRUTH = json.loads((RECORDED / "truth.json").read_text())
H200 = {"memory": 4.8e12, "bfloat16": 989e12}
US = 1000


@pytest.mark.parametrize("name", TRUTH)
def test_the_first_finding_is_the_planted_fault_and_its_twin_is_clear(name):
    known = TRUTH[name]
    report, twin = (km.load(RECORDED / f"{name}{suffix}.json.gz").report() for suffix in ("", ".fixed"))
    first, (before, after) = report.findings[0], known["step_ns"]
    assert first.kind == known["kind"]
    assert (first.label or "").startswith("planted") or first.source.rpartition(":")[2] in known["lines"]
    assert first.stake_ns / report.steps.count == pytest.approx(before - after, rel=0.3)
    assert known["kind"] not in [finding.kind for finding in twin.findings]


def gemm(rows, inner, columns):
    return {"op": "aten.mm.default", "shapes": [[rows, inner], [inner, columns]], "dtypes": ["bfloat16"] * 2}


def stakes(made):
    return {finding.kind: finding.stake_ns for finding in made.report(peaks=H200).findings}


@pytest.mark.parametrize(("beside_us", "saving_us"), [(1, 720), (700, 140), (900, None)])
def test_a_saving_stops_where_another_branch_takes_over(beside_us, saving_us):
    made = Made()
    graph = made.graph("g", ["in", "head", "beside", "out"], [(0, 1), (0, 2), (1, 3), (2, 3)])
    times = [(0, US), (US, 840 * US), (US, beside_us * US), (US + max(840, beside_us) * US, US)]
    made.replay(graph, times, fields={1: gemm(1024, 768, 50257)})
    assert stakes(made).get("misaligned_gemm") == (saving_us and pytest.approx(saving_us * US, rel=0.01))


def test_faster_kernels_do_not_help_a_step_that_the_host_bounds():
    made = Made()
    for step in range(5):
        now = step * 3000 * US
        made.range(f"ProfilerStep#{step}", now, 3000 * US)
        made.eager("head", now + 20 * US, 840 * US, call=(now + US, 5 * US), fields=gemm(1024, 768, 50257))
    assert set(stakes(made)) == {"host_wait", "hot_spot"}


def test_the_compilers_padding_is_charged_to_the_odd_size():
    made = Made()
    copy = {"op": "aten.mm.default", "shapes": [[50264, 8192]], "dtypes": ["bfloat16"], "moved_bytes": 10**9}
    loss = {"op": "fused(log_softmax)", "shapes": [[8192, 50257]], "dtypes": ["bfloat16"]}
    graph = made.graph("g", ["loss", "head", "head"])
    fields = {0: loss, 1: copy, 2: gemm(8192, 50264, 768)}
    made.chain(graph, [1100 * US, 430 * US, 770 * US], fields=fields, kernels={1: "triton_poi_fused_mm_2"})
    first = made.report(peaks=H200).findings[0]
    assert (first.kind, first.label, first.stake_ns, "50,304" in first.text) == (
        "misaligned_gemm",
        "head",
        430 * US,
        True,
    )


def test_a_block_with_a_part_more_is_no_outlier():
    made = Made()
    graph = made.graph("g", [*(f"blocks.{n}/conv" for n in range(5)), "blocks.0/downsample"])
    made.chain(graph, [100 * US] * 6)
    assert "outlier" not in stakes(made)


def test_a_hot_spot_at_its_limit_is_said_to_be():
    made = Made()
    made.chain(made.graph("g", ["fc"]), [170 * US], fields={0: gemm(4096, 4096, 4096)})
    [finding] = made.report(peaks=H200).findings
    assert (finding.stake_ns, "compute-bound, at 82% of that peak: about as fast" in finding.text) == (0, True)
