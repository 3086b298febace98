"""Changes that were measured on an H200 to do harm or nothing are not advised, and those that paid are."""

import pytest

import kernelmark as km
from kernelmark.advise.rules import cudnn_benchmark, elementwise_chain
from kernelmark.advise.subject import Subject
from kernelmark.analyse.capturing import Obstacle
from kernelmark.api.result import Result
from kernelmark.model.facts import CUDNN_BENCHMARK, FRAMEWORK, PYTORCH
from kernelmark.model.kinds import RangeKind
from kernelmark.model.run import LoaderWorkers
from kernelmark.runtime.recordings import _cudnn_benchmark
from tests.advise.test_batch_size import advice, training, with_memory
from tests.advise.test_frameworks import MS, US, by_kind, one_replay
from tests.advise.test_savings import followed
from tests.support.environment import DATA, need_module
from tests.support.made import Made, add_true_step


def test_channels_last_is_not_advised_among_group_norms():
    """It made this step a quarter longer, although cuDNN's changes of layout are an eighth of it."""
    assert list(by_kind(followed("diffusion"))) == ["launch_bound"]


@pytest.mark.parametrize(
    ("op", "shape", "is_advised"),
    [
        ("aten.cudnn_batch_norm", [32, 128, 64, 64], True),
        ("aten.cudnn_batch_norm", [1, 32 * 128, 64, 64], False),
        ("aten.native_group_norm", [32, 128, 64, 64], False),
        ("aten.reflection_pad2d", [32, 128, 64, 64], False),
        ("aten.native_group_norm", [32, 128, 32, 32], True),
    ],
)
def test_channels_last_must_save_more_copies_than_it_adds(op, shape, is_advised):
    norm = {"op": op, "shapes": [shape], "dtypes": ["bfloat16"]}
    found = one_replay([({"op": "aten.convolution"}, "nchwToNhwcKernel", 200 * US), (norm, "norm", 100 * US)])
    assert ("copies" in found) == is_advised


@pytest.mark.parametrize(("name", "graphed_ms"), [("diffusion", 28.0), ("cupy_cfd", 4.64)])
def test_a_graph_of_the_whole_step_leaves_the_time_that_was_measured(name, graphed_ms):
    report = followed(name)
    found = by_kind(report)["launch_bound"]
    assert "A CUDA graph of the whole step" in found.text
    assert report.steps.mean_ns - found.stake_ns / report.steps.count == pytest.approx(graphed_ms * MS, rel=0.03)


def test_beside_an_op_that_reads_back_only_a_module_is_captured():
    """Compiling its blocks made this step 18% longer. A graph of its backbone saved 14%, and twice the batch 25%."""
    found = by_kind(followed("detection"))
    text = found["launch_bound"].text
    assert text.startswith("The step is launch-bound")
    assert (
        "since aten.nonzero (torchvision/ops/boxes.py:145) reads a value back. A graph can hold FasterRCNN/backbone: "
        "capture it with torch.cuda.make_graphed_callables. That would save about 20.1 ms"
    ) in text
    assert ("torch.compile" in text, "Pad" in text, "batch_size" in found) == (False, False, True)


def test_no_graph_is_advised_for_a_module_that_runs_twice_in_a_step():
    """SimCLR runs on two views of a batch. In a graph, the second would overwrite the first one's activations."""
    text = by_kind(followed("self_supervised"))["launch_bound"].text
    assert ("reads a value back" in text, "make_graphed_callables" in text) == (True, False)


def test_products_are_not_merged_where_the_split_costs_the_host_as_much():
    assert list(by_kind(followed("whisper"))) == ["launch_bound"]


@pytest.mark.parametrize("name", ["darcy_flow", "byte_language_model"])
def test_compiling_is_not_advised_where_its_calls_may_cost_the_host_more_than_it_saves(name):
    """It made each of these steps 19% longer."""
    assert "elementwise_chain" not in by_kind(followed(name))


def chains_in_turn_with_the_host(op_us, *, reads_back=False, has_true_time=True):
    """Six steps in which the GPU runs five equal elementwise ops, and the host waits for them."""
    made, step_ns = Made(), (5 * op_us + 100) * US
    known = {"op": "aten.mul", "shapes": [[4096, 4096]], "dtypes": ["float32"]}
    for now in range(0, 6 * step_ns, step_ns):
        made.range("ProfilerStep#", now, step_ns)
        if reads_back:
            copy = {"kernel": "Memcpy DtoH (Device -> Pageable)", "type": "memcpy", "api": "cudaMemcpyAsync"}
            fields = {"op": "aten._grouped_mm"}
            made.eager("net/experts", now + 11 * US, US, call=(now + 10 * US, 3 * US), fields=fields, **copy)
        for number in range(5):
            start, call = now + (50 + number * op_us) * US, (now + (45 + number) * US, US // 2)
            made.eager("net", start, op_us * US, kernel="elementwise_kernel", call=call, fields=known)
        made.call("cudaStreamSynchronize", now + 51 * US, (5 * op_us + 1) * US)
    labelled = add_true_step(made.labelled(), step_ns) if has_true_time else made.labelled()
    labelled.trace.header[FRAMEWORK] = PYTORCH
    return by_kind(Result(labelled).report())


@pytest.mark.parametrize(("op_us", "is_advised"), [(35, False), (60, True)])
def test_a_chain_must_repay_the_call_of_compiled_code(op_us, is_advised):
    assert ("elementwise_chain" in chains_in_turn_with_the_host(op_us)) == is_advised


@pytest.mark.parametrize(("op_us", "is_advised"), [(25, False), (60, True)])
def test_in_a_saved_trace_that_call_uses_up_the_hosts_time_to_spare(op_us, is_advised):
    assert ("elementwise_chain" in chains_in_turn_with_the_host(op_us, has_true_time=False)) == is_advised


def test_a_module_that_reads_back_is_left_out_of_compiling():
    said = chains_in_turn_with_the_host(100, reads_back=True)["elementwise_chain"].text
    assert " Leave out experts, where aten._grouped_mm would break its graph." in said


@pytest.mark.parametrize(("filters", "is_advised"), [([96, 96, 7, 7], True), ([96, 1, 7, 7], False)])
def test_16_bits_are_not_advised_for_depthwise_convolutions(filters, is_advised):
    made = Made()
    known = {"op": "aten.convolution", "shapes": [[24, 96, 56, 56], filters], "dtypes": ["float32"] * 2}
    for now in range(0, 6 * MS, MS):
        made.range("ProfilerStep#", now, MS)
        fields = known | {"class": "Conv2d", "flops": 10**9, "moved_bytes": 10**7}
        made.eager("net", now + 5 * US, 990 * US, call=(now + US, US), fields=fields)
    peaks = {"memory": 4e12, "float32": 60e12, "bfloat16": 900e12}
    assert ("mixed_precision" in by_kind(made.report(peaks=peaks))) == is_advised


def test_a_librarys_own_adam_is_not_given_a_setting_that_it_lacks():
    text = by_kind(followed("darcy_flow"))["unfused_optimizer"].text
    assert "It is not PyTorch's own. If torch.optim.AdamW does the same, use that with fused=True." in text


def test_the_wait_on_the_line_of_a_pageable_upload_is_no_finding_of_its_own():
    assert set(by_kind(followed("street_scenes"))) == {"pageable_copy", "launch_bound", "copies"}


@pytest.mark.parametrize(("workers_ms", "needed"), [(15, None), (20, 6), (50, 15)])
def test_a_change_that_would_outrun_the_loaders_workers_says_how_many_it_needs(workers_ms, needed):
    """A graph would leave 14.1 ms of this step."""
    labelled = km.load(DATA / "advice" / "followed" / "darcy_flow.json.gz")._labelled
    labelled.trace.run.loader_workers = LoaderWorkers(4, workers_ms * MS)
    limit = by_kind(Result(labelled).report())["launch_bound"].text.partition("to about 14.1 ms.")[2]
    said = f" The DataLoader would then hold the step at {workers_ms}.0 ms with its 4 workers, so give it at least "
    assert limit == (f"{said}{needed}." if needed else "")


def subject_of(report):
    return Subject(report._analysis, report._analysis.overall)


def test_a_lookup_begins_a_chain_on_the_size_of_its_result():
    ops = [op for op in subject_of(followed("hierarchical_model")).work.all_ops if op.elements == 16 * 2_000_000 * 16]
    chain = elementwise_chain._of_one_size(ops[:3])[0]
    assert [op.name for op in elementwise_chain._fused(chain).ops] == ["aten.index", "aten.mul", "aten.sum"]


def test_a_librarys_lines_are_named_with_their_package_and_are_not_to_be_moved():
    assert "(monai/data/utils.py:604) holds" in by_kind(followed("segmentation"))["synchronisation"].text
    text = by_kind(followed("hierarchical_model"))["launch_bound"].text
    assert ("That is a library's code" in text, "move those" in text) == (True, False)


def test_a_large_room_for_the_batch_is_not_spelled_out():
    assert "room for over 100 times" in advice(with_memory(training(4), activations=10**6))


@pytest.mark.parametrize("uploads", [True, False])
def test_the_hosts_work_is_to_be_done_ahead_only_if_it_makes_data(uploads):
    made = Made()
    after = (
        {"kernel": "Memcpy HtoD (Pageable -> Device)", "type": "memcpy", "api": "cudaMemcpyAsync"} if uploads else {}
    )
    for now in range(0, 6 * 20 * MS, 20 * MS):
        made.range("ProfilerStep#", now, 20 * MS)
        made.range("train.py(7): prepare", now + US, 10 * MS - US, RangeKind.PYTHON)
        made.eager("", now + 10 * MS + 5 * US, US, call=(now + 10 * MS + 4 * US, US), **after)
        made.eager("net", now + 10_100 * US, 9890 * US, call=(now + 10_095 * US, US))
    found = by_kind(made.report())["host_wait"]
    assert ("prepare" in found.text, "beforehand" in found.text, found.claims_saving) == (True, uploads, uploads)


def test_a_wait_for_unknown_code_claims_no_saving():
    made = Made()
    for now in range(0, 6 * 20 * MS, 20 * MS):
        made.range("ProfilerStep#", now, 20 * MS)
        made.eager("net", now + 10_100 * US, 9890 * US, call=(now + 10_095 * US, US))
    found = by_kind(made.report())["host_wait"]
    assert ("code that the trace does not show" in found.text, found.claims_saving) == (True, False)


@pytest.mark.parametrize("setting", [False, True])
def test_the_setting_is_read_from_pytorch(monkeypatch, setting):
    monkeypatch.setattr(need_module("torch").backends.cudnn, "benchmark", setting)
    assert _cudnn_benchmark() is setting


def with_cudnn_benchmark(name, setting):
    labelled = km.load(DATA / "advice" / "followed" / f"{name}.json.gz")._labelled
    labelled.trace.header[CUDNN_BENCHMARK] = setting
    return Result(labelled).report()


@pytest.mark.parametrize(
    ("name", "setting", "is_advised"),
    [
        ("segmentation", False, True),
        ("segmentation", True, False),
        ("segmentation", None, False),
        ("diffusion", False, False),
    ],
)
def test_cudnns_trials_are_advised_for_poor_kernels_if_they_are_known_to_be_off(name, setting, is_advised):
    assert ("cudnn_benchmark" in by_kind(with_cudnn_benchmark(name, setting))) == is_advised


def test_cudnns_trials_claim_no_saving_and_are_not_advised_with_changing_shapes():
    subject = subject_of(with_cudnn_benchmark("segmentation", False))
    found = cudnn_benchmark.check(subject)
    assert ("for 5 convolutions" in found.text, found.claims_saving) == (True, False)
    subject.changing_shapes = Obstacle("shapes")
    assert cudnn_benchmark.check(subject) is None
