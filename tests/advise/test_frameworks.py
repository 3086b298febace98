"""Advice on programs that others' frameworks run: the change that pays most, in words that the user can follow."""

import pytest

import kernelmark as km
from kernelmark.advise import remedies
from kernelmark.api.result import Result
from kernelmark.model.facts import FRAMEWORK
from kernelmark.model.kinds import RangeKind
from tests.support.environment import DATA
from tests.support.made import Made, add_true_step

US, MS = 1000, 1_000_000
H200 = {"memory": 4.8e12, "float32": 67e12, "tf32": 494e12, "bfloat16": 989e12}
T4 = {"memory": 0.3e12, "float32": 8.1e12, "float16": 65e12}


def recorded(name, true_ms=None):
    """Report on a few steps of a real program. `true_ms` is its step by its own clock, in a run with no profiler."""
    labelled = km.load(DATA / "scorecard" / f"{name}.json.gz")._labelled
    return Result(add_true_step(labelled, round(true_ms * MS)) if true_ms else labelled).report()


def by_kind(report):
    return {finding.kind: finding for finding in report.findings}


@pytest.mark.parametrize(
    ("name", "before_ms", "after_ms", "kind", "words"),
    [
        ("numba_heat", 7.9, 0.08, "round_trip", "cuda.to_device"),
        ("timm_train", 133, 47, "host_wait", "num_workers"),
    ],
)
def test_the_first_finding_is_the_change_that_was_measured_to_pay_most(name, before_ms, after_ms, kind, words):
    report = recorded(name, before_ms)
    first = report.findings[0]
    assert (first.kind, words in first.text) == (kind, True)
    assert first.stake_ns / report.steps.count == pytest.approx((before_ms - after_ms) * MS, rel=0.25)


def test_without_stack_samples_the_host_may_be_twice_as_fast_as_watched():
    """16 bits took this step from 60.3 to 20.1 ms, which is less than the host needs in the window."""
    text = recorded("lit", 60.3).findings[0].text
    assert 'precision="bf16-mixed". That would save 18.7 ms to 38.4 ms a step' in text


def test_one_cause_gets_one_finding():
    assert "fp32_matmul" not in by_kind(recorded("lit", 60.3))
    assert list(by_kind(recorded("numba_heat"))) == ["round_trip"]
    assert "synchronisation" not in by_kind(recorded("pyg", 16.9)), "it would hide the DataLoader's time again"


def test_pinning_is_not_advised_where_it_is_on():
    assert "pin_memory" not in str(recorded("timm_train"))


def test_as_watched_a_saving_that_the_host_limits_is_only_a_floor():
    assert "would save at least" in by_kind(recorded("lit"))["mixed_precision"].text


@pytest.mark.parametrize("name", ["timm_train", "lit", "dcgan"])
def test_healthy_layers_of_other_shapes_or_classes_are_no_outliers(name):
    assert "outlier" not in by_kind(recorded(name))


def gemm(size, dtype="float32", **more):
    return {"op": "aten.mm.default", "shapes": [[size, size]] * 2, "dtypes": [dtype] * 2, **more}


def test_a_layer_of_another_class_with_the_same_input_is_an_outlier():
    made = Made()
    quantised = {"op": "q.linear", "shapes": [[1, 64, 64]], "dtypes": ["bfloat16"], "class": "QuantisedLinear"}
    fields = dict.fromkeys(range(5), quantised) | {3: gemm(64, "bfloat16", **{"class": "Linear"})}
    graph = made.graph("g", [f"layers.{n}/fc" for n in range(5)])
    made.chain(graph, [40 * US, 40 * US, 40 * US, 120 * US, 40 * US], fields=fields)
    assert by_kind(made.report())["outlier"].label == "layers.3/fc"


def one_replay(ops, framework=None, peaks=H200):
    """Each op is its fields, its kernel and its time."""
    made = Made()
    fields, kernels, durations = zip(*ops, strict=True)
    graph = made.graph("g", ["net"] * len(ops))
    made.chain(graph, durations, fields=dict(enumerate(fields)), kernels=dict(enumerate(kernels)))
    labelled = made.labelled()
    labelled.trace.header[FRAMEWORK] = framework
    return by_kind(Result(labelled).report(peaks=peaks))


@pytest.mark.parametrize(
    ("file", "peaks", "words"),
    [
        ("site-packages/transformers/trainer.py", H200, "bf16=True in TrainingArguments"),
        ("site-packages/transformers/trainer.py", T4, "fp16=True in TrainingArguments"),
        ("site-packages/pytorch_lightning/loops/fit_loop.py", H200, 'precision="bf16-mixed"'),
        ("site-packages/accelerate/accelerator.py", H200, 'mixed_precision="bf16"'),
        ("site-packages/transformers/models/bert/modeling_bert.py", H200, "torch.autocast"),
        ("my/trainer.py", T4, "GradScaler"),
    ],
)
def test_precision_is_set_where_the_loop_has_a_setting(file, peaks, words):
    layer = gemm(4096, source=f"{file}:7", **{"class": "Linear"})
    [finding] = one_replay([(layer, "sgemm", round(1.2e9 * 2 * 4096**3 / peaks["float32"]))], peaks=peaks).values()
    assert (finding.kind, words in finding.text) == ("mixed_precision", True)
    assert finding.text.startswith(f"net ({file.rpartition('/')[2]}:7) computes in float32")


def test_experts_that_autocast_misses_are_not_told_to_turn_it_on():
    experts = {"op": "aten._grouped_mm.default", "shapes": [[32768, 1024], [32, 1024, 1024], [32]], "class": "Experts"}
    experts["dtypes"] = ["float32", "float32", "int32"]
    ops = [(gemm(4096, "bfloat16"), "nvjet", 200 * US), (experts, "sgemm", 1500 * US)]
    text = one_replay(ops)["mixed_precision"].text
    assert ("cast its weights and inputs to bfloat16" in text, "torch.autocast" in text) == (True, False)


def test_code_that_is_no_network_is_told_only_of_tf32_and_only_if_that_is_off():
    slow = gemm(4096), "sgemm", 2800 * US
    assert list(one_replay([slow])) == ["fp32_matmul"]
    assert not one_replay([slow, (gemm(2048), "gemm_tf32f32", 50 * US)])


@pytest.mark.parametrize(("weight", "is_advised"), [([256, 256, 3, 3], True), ([256, 1, 3, 3], False)])
def test_a_convolution_that_cudnn_keeps_off_the_tensor_cores_is_left_alone(weight, is_advised):
    shapes = {"shapes": [[64, 256, 28, 28], weight], "dtypes": ["float32"] * 2}
    convolution = {"op": "aten.convolution.default", **shapes, "flops": 10**10, "moved_bytes": 10**8}
    assert ("fp32_matmul" in one_replay([(convolution, "implicit_convolve_sgemm", 2000 * US)])) == is_advised


@pytest.mark.parametrize("framework", ["jax", "cupy", "numba", "warp", None])
def test_only_pytorch_is_told_to_use_pytorch(framework):
    dialect = remedies.Dialect((framework, remedies.ANY))
    tables = [
        each for name, each in vars(remedies).items() if name.isupper() and remedies.ANY in each and each != "any"
    ]
    words = " ".join(dialect.say(table) for table in [*tables, *remedies.USE_16_BITS.values()])
    assert len(tables) > 8
    assert not [word for word in ("torch", "pin_memory", "Trainer", "TrainingArguments") if word in words.lower()]
    assert "torch" not in one_replay([({}, "tiny", 1200)] * 25, framework)["tiny_kernels"].text


def test_a_compiler_that_is_on_is_not_advised():
    add = {"op": "aten.add.Tensor", "shapes": [[4096, 4096]] * 2, "dtypes": ["bfloat16"] * 2}
    chain = [(add | {"moved_bytes": 10**8}, "elementwise_kernel", 30 * US)] * 4
    assert "Fuse them with torch.compile" in one_replay(chain)["elementwise_chain"].text
    compiled = {"op": "fused(add, mul)"}, "triton_poi_fused_0", 30 * US
    assert "Since torch.compile is on" in one_replay([*chain, compiled])["elementwise_chain"].text


@pytest.mark.parametrize("right", [[768, 50257], [50257, 768]])
def test_the_rules_on_products_serve_jax(right):
    dot = {"op": "dot_general", "hlo_op": "custom-call.1", "shapes": [[1024, 768], right], "dtypes": ["bfloat16"] * 2}
    dot |= {"hlo_flops": 2 * 1024 * 768 * 50257, "hlo_bytes": 2 * 10**8}
    assert "Pad that size to 50,304" in one_replay([(dot, "gemm", 840 * US)])["misaligned_gemm"].text


def eager_steps(extra=None, at=50, rows=lambda step: 8):
    """Six launch-bound steps of 100 kernels. `extra` adds something before kernel number `at` of each."""
    made = Made()
    for step in range(6):
        made.range("ProfilerStep#", step * 10 * MS, 10 * MS)
        for number in range(100):
            now = step * 10 * MS + (number + 1) * 95 * US
            if extra and number == at:
                extra(made, now - 40 * US)
            known = {"op": "aten.relu", "shapes": [[rows(step) if number else 1]], "source": f"net.py:{number}"}
            made.eager("net", now, 10 * US, call=(now - US, US), fields=known)
    return made


def copying(op, name="Memcpy DtoH (Device -> Pageable)"):
    known = {"op": op, "source": "net.py:200"}
    return lambda made, now: made.eager("net", now, US, kernel=name, type="memcpy", call=(now - US, US), fields=known)


@pytest.mark.parametrize(
    ("made", "words", "could"),
    [
        (eager_steps(), "torch.cuda.graph", True),
        (eager_steps(copying("aten._local_scalar_dense"), at=99), "part or all of it is the profiler's.", True),
        (eager_steps(rows=lambda step: 8 + step % 2), "part or all of it is the profiler's.", True),
        (eager_steps(copying("aten._local_scalar_dense")), "cannot hold aten::item (net.py:200), which reads", True),
        (eager_steps(copying("aten.copy_", "Memcpy HtoD (Pageable -> Device)")), "brings data from the host", True),
        (eager_steps(lambda made, now: made.call("cudaDeviceSynchronize", now, US)), "cudaDeviceSynchronize", True),
        (eager_steps(copying("aten._grouped_mm")), "since aten._grouped_mm (net.py:200) reads a value back", False),
        (eager_steps(rows=lambda step: 8 + step), "shapes change from step to step, first at net.py:1.", False),
    ],
)
def test_a_graph_is_advised_only_where_one_can_work(made, words, could):
    text = by_kind(made.report())["launch_bound"].text
    assert (words in text, " could " in text) == (True, could)
    assert ("cannot hold" in text) == ("profiler's." not in words and "torch.cuda" not in words)


@pytest.mark.parametrize("steps_searched", [1000, 2], ids=["all steps", "a sample of the steps"])
@pytest.mark.parametrize(("at", "is_in_the_way"), [(50, True), (0, False)])
def test_a_graph_cannot_hold_the_hosts_own_work(at, is_in_the_way, steps_searched, monkeypatch):
    monkeypatch.setattr("kernelmark.analyse.capturing._MOST_STEPS_SEARCHED", steps_searched)
    made = Made()
    for step in range(6):
        made.range("ProfilerStep#", step * 10 * MS, 10 * MS)
        for number in range(100):
            now = step * 10 * MS + (number + 1) * 60 * US + (number >= at) * 3 * MS
            made.eager("net", now, 10 * US, call=(now - US, US), fields={"source": f"net.py:{number}"})
    text = by_kind(made.report())["launch_bound"].text
    assert ("own work in mid-step before net.py:50" in text, "cannot hold" in text) == (is_in_the_way,) * 2


def test_a_read_that_no_stack_sample_saw_has_the_line_of_its_copy():
    made, copy = Made(), {"kernel": "Memcpy DtoH (Device -> Pageable)", "type": "memcpy"}
    for now in range(0, 6 * 1000 * US, 1000 * US):
        made.range("ProfilerStep#", now, 1000 * US)
        made.eager("net", now + 400 * US, 590 * US, call=(now + 395 * US, US))
        made.range("aten::item", now + 405 * US, 594 * US, RangeKind.COMPOSITE_OP)
        known = {"op": "aten._local_scalar_dense", "source": "train.py:9"}
        made.eager("", now + 990 * US, US, call=(now + 410 * US, US), api="cudaMemcpyAsync", fields=known, **copy)
        made.call("cudaStreamSynchronize", now + 412 * US, 585 * US)
    assert by_kind(made.report())["synchronisation"].text.startswith("aten::item (train.py:9) holds the host")


def test_what_stands_in_the_way_of_a_graph_in_real_programs():
    assert "aten::item (dcgan.py:18)" in by_kind(recorded("dcgan"))["launch_bound"].text
    assert "their shapes change" in by_kind(recorded("hf_compile"))["launch_bound"].text
    # Its shapes change too, but no padding helps beside such an op.
    found = by_kind(recorded("pyg"))["launch_bound"]
    assert found.text.endswith("since aten.index (torch_geometric/utils/loop.py:650) reads a value back.")
    assert not found.claims_saving


@pytest.mark.parametrize(("rows", "kinds"), [(lambda step: 8 + step, ["planning"]), (lambda step: 8, ["host_wait"])])
def test_long_calls_of_cudnns_attention_are_planning_only_where_shapes_change(rows, kinds):
    made, op = Made(), "aten._scaled_dot_product_cudnn_attention.default"
    for step in range(6):
        now = step * 10 * MS
        made.range("ProfilerStep#", now, 10 * MS)
        made.range(op, now + US, 8 * MS, RangeKind.OP, fields={"source": "attention.py:5"})
        known = {"op": op, "shapes": [[rows(step)]]}
        made.eager("net", now + 8 * MS, 2 * MS - US, call=(now + 8 * MS - 2 * US, US), fields=known)
    report = made.report()
    assert list(by_kind(report)) == kinds
    assert report.findings[0].stake_ns / report.steps.count == pytest.approx(8 * MS, rel=0.2)
    assert ("enable_cudnn_sdp(False)" in report.findings[0].text) == (kinds == ["planning"])


@pytest.mark.parametrize(
    ("name", "kind", "words", "saving_us"),
    [
        ("allocator", "allocator", "expandable_segments", 6000),
        ("tiny_collectives", "small_collectives", "300 times in a row, on 2.05 kB", 9000),
        ("jax_while.trace", "launch_bound", "reads the condition of a while loop back in each turn", 38),
    ],
)
def test_made_up_traces_of_public_reports_get_one_finding_with_a_remedy(name, kind, words, saving_us):
    report = km.load(DATA / "verdicts" / f"{name}.json.gz").report()
    [finding] = report.findings
    assert (finding.kind, words in finding.text, "CUDA graph" in finding.text) == (kind, True, False)
    assert finding.stake_ns / report.steps.count == pytest.approx(saving_us * US, rel=0.05)


@pytest.mark.parametrize(("elements", "has_work_between"), [(10**8, False), (1000, True)])
def test_collectives_that_are_large_or_feed_a_computation_are_not_to_be_bucketed(elements, has_work_between):
    made = Made()
    known = {"Collective name": "allreduce", "In msg nelems": elements, "Out msg nelems": elements, "dtype": "Float"}
    for call in range(20):
        made.eager("net", call * 40 * US, 30 * US, kernel="ncclDevKernel_AllReduce_Sum_f32_RING_LL", fields=known)
        if has_work_between:
            made.eager("net", (call * 40 + 30) * US, 10 * US)
    found = by_kind(made.report())
    assert ("communication" in found, "small_collectives" in found) == (True, False)
