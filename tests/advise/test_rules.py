"""The recordings are those of `benchmarks.gpu.advice`, made on an H200 with each step's time beside them."""

import json
import random

import pytest

import kernelmark as km
from kernelmark.api.result import Result
from kernelmark.model.kinds import RangeKind
from tests.support.environment import DATA
from tests.support.made import Made, add_true_step

RECORDED = DATA / "advice"
TRUTH = json.loads((RECORDED / "truth.json").read_text())
H200 = {"memory": 4.8e12, "bfloat16": 989e12}
US = 1000


def in_true_time(name):
    """The steps of these programs are all alike, so the median that the files have is their mean too."""
    labelled = km.load(RECORDED / f"{name}.json.gz")._labelled
    return Result(add_true_step(labelled, labelled.trace.unwatched_step_ns))


@pytest.mark.parametrize("name", TRUTH)
def test_the_first_finding_is_the_planted_fault_and_its_twin_is_clear(name):
    known = TRUTH[name]
    report, twin = (in_true_time(f"{name}{suffix}").report() for suffix in ("", ".fixed"))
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
    assert set(stakes(made)) == {"host_wait"}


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


@pytest.mark.parametrize(("slow", "named"), [(1, True), (7, True), (8, False)])
def test_layers_of_which_half_are_slow_have_no_outlier(slow, named):
    made = Made()
    made.chain(made.graph("g", [f"blocks.{n}" for n in range(16)]), [300 * US] * slow + [100 * US] * (16 - slow))
    assert ("outlier" in stakes(made)) == named


@pytest.mark.parametrize(("sound_replays", "named"), [(0, True), (1, False)])
def test_a_layer_that_is_sometimes_as_fast_as_its_siblings_is_no_outlier(sound_replays, named):
    made = Made()
    graph = made.graph("g", [f"blocks.{n}" for n in range(5)])
    for first in [100 * US] * sound_replays + [150 * US] * 9:
        made.chain(graph, [first] + [100 * US] * 4)
    assert ("outlier" in stakes(made)) == named


@pytest.mark.parametrize(("path", "place"), [("layer{}", "The program"), ("", "Unlabelled work")])
def test_work_across_scopes_is_not_called_unlabelled(path, place):
    made = Made()
    made.chain(made.graph("g", [path.format(n) for n in range(25)]), [1200] * 25)
    assert made.report().findings[0].text.startswith(f"{place} runs 25 tiny kernels")


def test_sound_work_gets_no_finding():
    made = Made()
    made.chain(made.graph("g", ["fc"]), [170 * US], fields={0: gemm(4096, 4096, 4096)})
    assert made.report(peaks=H200).findings == []


def random_op(rng):
    size, dtype = rng.choice([0, 7, 64, 1001, 4096]), rng.choice(["bfloat16", "float32", "c10::Half", "odd"])
    shapes = rng.choice([[[size, size]] * 2, [[4, size, size]] * 2, [[size]], [], "text", [[-1, None]]])
    op = rng.choice(["aten.mm", "aten.bmm", "aten._softmax", "aten.mul", "aten._to_copy", "aten.convolution"])
    amounts = rng.choice([{}, {"flops": 0, "moved_bytes": 0}, {"flops": 10**9, "moved_bytes": 10**6}])
    kernel = rng.choice(["sgemm_align1", "elementwise_kernel", "triton_poi", "nchwToNhwc"])
    path = rng.choice(["", "a/q_proj", "a/k_proj", "Optimizer.step#Adam.step"])
    return path, kernel, {"op": op, "shapes": shapes, "dtypes": [dtype] * 2, **amounts}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_on_any_ops_no_saving_exceeds_the_time_there_is(seed):
    rng, made = random.Random(seed), Made()
    ops = [op for _ in range(rng.randint(1, 12)) for op in [random_op(rng)] * rng.choice([1, 1, 3, 25])]
    paths, kernels, fields = zip(*ops, strict=True)
    graph, durations = made.graph("g", paths), [rng.choice([0, US, 50 * US, 900 * US]) for _ in ops]
    for _ in range(3):
        made.chain(
            graph, durations, gap=seed % 2 * 500, kernels=dict(enumerate(kernels)), fields=dict(enumerate(fields))
        )
    report = made.report(peaks=H200 | {"float32": 67e12, "tf32": 494e12})
    assert all(0 <= finding.stake_ns <= report.gpu.span_ns for finding in report.findings)
    assert all(0 <= (row.of_peak or 0) <= 1 and (row.headroom_ns or 0) <= row.sum_ns for row in report.rows)


def test_the_advice_on_whole_programs():
    gpt, with_workers, llama = (
        km.load(RECORDED / f"{name}.json.gz").report() for name in ("gpt", "gpt_workers", "hf_generate")
    )
    saved = gpt.steps.unwatched_ns - with_workers.steps.unwatched_ns
    assert "DataLoader" in gpt.findings[0].text
    assert gpt.findings[0].stake_ns / gpt.steps.count == pytest.approx(saved, rel=0.1)
    assert ("misaligned_gemm", "GPT/lm_head") in [(each.kind, each.label) for each in with_workers.findings]
    assert "their shapes change from step to step, first at masking_utils.py" in llama.findings[0].text


def test_the_passes_in_an_optimizers_closure_are_not_its_own_work():
    made, adam = Made(), "Optimizer.step#Adam.step"
    graph = made.graph("g", ["Net", "", "Net", f"{adam}/clip_grad_norm_", adam, adam])
    lines = "net.py:1", "loss.py:1", "net.py:1", "clip.py:1", "train.py:9", "train.py:9"
    fields = {node: {"source": line} for node, line in enumerate(lines)}
    fields[2]["autograd_phase"] = "backward"
    made.replay(graph, [(node * 100 * US, 100 * US) for node in range(6)], fields=fields)
    (found,) = (each for each in made.report(peaks=H200).findings if each.kind == "unfused_optimizer")
    assert ("runs as 2 kernels (200 µs)" in found.text, found.stake_ns, found.source) == (True, 120 * US, "train.py:9")


def test_a_saving_in_one_kind_of_step_names_that_kind():
    made = Made()
    large, small = made.graph("large", ["head"]), made.graph("small", ["head"])
    for step in range(8):
        made.range(f"ProfilerStep#{step}", 10 * step, 9)
        graph, time, fields = (small, 10, {}) if step % 2 else (large, 840, {0: gemm(1024, 768, 50257)})
        made.chain(graph, [time * US], call=(10 * step + 1, 5), fields=fields)
    [text] = [each.text for each in made.report(peaks=H200).findings if each.kind == "misaligned_gemm"]
    assert " a step of large (" in text


def test_a_gradient_keeps_its_size_where_a_forward_op_has_a_range_with_the_same_flops():
    made, known = Made(), gemm(4096, 4096, 4096) | {"flops": 2 * 4096**3, "moved_bytes": 6 * 4096**2}
    made.range(known["op"], 0, 10 * US, RangeKind.OP, fields=known)
    made.eager("fc", 10 * US, 170 * US, call=(US, US), fields=known)
    made.eager("fc", 200 * US, 170 * US, call=(50 * US, US), fields=known | {"autograd_phase": "backward"})
    assert made.report(peaks=H200)._analysis.amounts.flops.value.tolist() == [2 * 4096**3] * 2
