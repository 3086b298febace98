"""Changes that were measured on an H200 to do harm or nothing are not advised, and those that paid are."""

import pytest

import kernelmark as km
from kernelmark.advise.rules import cudnn_benchmark, elementwise_chain
from kernelmark.advise.subject import Subject
from kernelmark.analyse.capturing import Obstacle
from kernelmark.api.result import Result
from kernelmark.model.facts import CUDNN_BENCHMARK
from kernelmark.model.kinds import RangeKind
from kernelmark.runtime.recordings import _cudnn_benchmark
from tests.advise.test_batch_size import advice, training, with_memory
from tests.advise.test_frameworks import MS, US, by_kind, one_replay
from tests.advise.test_savings import followed
from tests.support.environment import DATA, need_module
from tests.support.made import Made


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
        "capture it with torch.cuda.make_graphed_callables. That would save"
    ) in text
    assert ("torch.compile" in text, "Pad" in text, "batch_size" in found) == (False, False, True)


def test_products_are_not_merged_where_the_split_costs_the_host_as_much():
    assert list(by_kind(followed("whisper"))) == ["launch_bound"]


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
