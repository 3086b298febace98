import json

import pytest

import kernelmark as km
from kernelmark.analyse.peaks import published_peaks
from kernelmark.api.result import Result
from kernelmark.model.errors import KernelmarkError
from tests.support.environment import DATA, RECORDINGS
from tests.support.made import Made, by_label

PEAKS = {"memory": 1e12, "bfloat16": 100e12, "float32": 10e12, "tf32": 50e12}


def row_of(duration, kernel="kernel", peaks=PEAKS, **fields):
    made = Made()
    made.eager("scope", 0, duration, kernel=kernel, fields=fields)
    made.eager("other", duration, 1, fields={"moved_bytes": 1})
    row = made.report(peaks=peaks).rows[0]
    return row.bound, row.of_peak, row.headroom_ns


def test_what_bounds_a_row():
    assert row_of(100_000, moved_bytes=80e6) == ("memory", 0.8, 20_000)
    assert row_of(100_000, moved_bytes=10e6, flops=6e9, dtype="bfloat16") == ("compute", 0.6, 40_000)
    assert row_of(5_000, moved_bytes=0.5e6) == ("latency", 0.1, 4_500)
    assert row_of(2_000) == ("latency", None, 2_000)


def test_data_in_the_cache_shows_as_no_more_than_the_peak():
    assert row_of(20_000, moved_bytes=60e6) == ("memory", 1, 0)


def test_float32_on_tensor_cores_has_their_peak():
    assert row_of(100_000, "sgemm", flops=0.5e9, dtype="float32")[1] == 0.5
    assert row_of(100_000, "gemm_tf32f32", flops=0.5e9, dtype="float32")[1] == 0.1


def test_all_kernels_of_an_op_that_uses_tf32_have_that_peak():
    made = Made()
    made.eager("lstm", 0, 100_000, kernel="gemm_tf32f32", fields={"flops": 1e9, "dtype": "float32"})
    made.eager("lstm", 100_000, 100_000, kernel="gates", fields={"flops": 0, "dtype": "float32"})
    assert made.report(peaks=PEAKS).rows[0].of_peak == 0.1


def test_nothing_is_invented():
    unknown = None, None, None
    assert row_of(100_000) == unknown
    assert row_of(100_000, moved_bytes=1e6, flops=6e9) == unknown
    assert row_of(100_000, peaks=None, moved_bytes=80e6) == unknown


def test_a_parent_is_bound_as_most_of_its_time_is_and_headroom_adds_up():
    made = Made()
    made.eager("mlp/fc", 0, 300_000, fields={"flops": 15e9, "dtype": "bfloat16"})
    made.eager("mlp/act", 300_000, 100_000, fields={"moved_bytes": 90e6})
    made.eager("mlp/custom", 400_000, 100_000)
    report = made.report(peaks=PEAKS)
    row = by_label(report.rows)["mlp"]
    assert (row.bound, row.of_peak, row.headroom_ns) == ("compute", 0.5, 160_000)
    assert all(text in str(report) for text in ("compute 50%", "memory 90%", "size unknown"))
    assert report.to_dict()["rows"][0].items() >= {"bound": "compute", "of_peak": 0.5, "headroom_ns": 160_000}.items()


def test_a_kernel_whose_op_has_a_size_is_not_said_to_have_an_unknown_one():
    made = Made()
    made.eager("conv", 0, 300_000, kernel="product", fields={"flops": 15e9, "dtype": "bfloat16"})
    made.eager("conv", 300_000, 100_000, kernel="transpose", fields={"flops": 0, "dtype": "bfloat16"})
    made.eager("act", 400_000, 100_000, kernel="relu", fields={"moved_bytes": 90e6})
    made.eager("custom", 500_000, 100_000, kernel="mine")
    lines = {line.split()[0]: line for line in str(made.report(by="kernel", peaks=PEAKS)).splitlines() if line}
    cells = {"product": "size shared", "transpose": "size shared", "relu": "memory 90%", "mine": "size unknown"}
    assert all(cell in lines[kernel] for kernel, cell in cells.items()), lines


def test_another_profilers_shapes_give_an_ops_size_once():
    made = Made()
    fields = {
        "op": "aten.addmm",
        "shapes": [[64], [32, 16], [16, 64], [], []],
        "dtypes": ["c10::Half"] * 3 + ["Scalar"] * 2,
    }
    for at, kernel in enumerate(["gemm", "reduce"] * 3):
        made.eager("fc", 1000 * at, 500, kernel=kernel, fields=fields)
    [row] = made.report().rows
    assert row.flops_per_s * row.sum_ns / 1e9 == pytest.approx(3 * 2 * 32 * 16 * 64)


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        ("NVIDIA H200", 4.8e12),
        ("NVIDIA GH200 480GB", 4e12),
        ("NVIDIA A10", 0.6e12),
        ("AMD Instinct MI300X", 5.3e12),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A10G", 0.6e12),
        ("NVIDIA H20", 4.022e12),
        ("NVIDIA L40", 0.864e12),
        ("Tesla T4", 0.3e12),
        ("NVIDIA GH200 144G HBM3e", 4.9e12),
        ("NVIDIA B200", 7.7e12),
        ("NVIDIA GB200", 8e12),
        ("NVIDIA B300 SXM6 AC", 8e12),
        ("NVIDIA RTX A6000", 0.768e12),
        ("NVIDIA RTX 6000 Ada Generation", 0.96e12),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 1.792e12),
        ("AMD Instinct MI300X VF", 5.3e12),
        ("NVIDIA B300 SXM6 AC MIG 1g.34gb", None),
        ("NVIDIA T400", None),
        (None, None),
    ],
)
def test_peaks_by_name(name, memory):
    assert published_peaks(name).get("memory") == (memory and pytest.approx(memory))


@pytest.mark.parametrize(
    ("gpu", "peaks", "said"),
    [
        (None, None, "since the trace does not name its GPU. Give the figures per second: --peak memory BYTES --peak"),
        ("NVIDIA Z1", None, "since kernelmark has no peaks for the NVIDIA Z1."),
        ("Tesla T4", None, "the bfloat16 peak of this GPU is not known. Give the figures per second: --peak bfloat16"),
        ("Tesla T4", {"bfloat16": 8e12}, None),
        ("NVIDIA H200", None, None),
    ],
)
def test_the_report_says_why_there_are_no_limits(gpu, peaks, said):
    made = Made()
    made.eager("fc", 0, 100_000, fields={"flops": 1e9, "dtype": "bfloat16"})
    labelled = made.labelled()
    labelled.trace.header["deviceProperties"] = [{"id": 0, "name": gpu}]
    text = " ".join(str(Result(labelled).report(peaks=peaks)).split())
    assert said in text if said else "--peak" not in text


def test_users_peaks_replace_the_published_ones(cli):
    def share(*flags):
        trace = RECORDINGS.parent / "advice" / "gelu_by_hand.fixed.json.gz"
        rows = json.loads(cli("report", trace, "--format", "json", *flags).out)["rows"]
        return next(row["of_peak"] for row in rows if row["label"] == "planted")

    assert share("--peak", "memory", "9.6e12") == pytest.approx(share() / 2, abs=1e-3)


@pytest.mark.parametrize(("peaks", "cause"), [({"bf16": 1e15}, "bfloat16"), ({"memory": 4800}, "per second")])
def test_a_wrong_peak_is_refused(peaks, cause):
    with pytest.raises(KernelmarkError, match=cause):
        Made().report(peaks=peaks)


def test_a_copy_from_the_host_is_not_held_against_the_peak_of_device_memory():
    rows = km.load(DATA / "advice" / "pageable_batch.fixed.json.gz").report("kernel").rows
    assert [(row.bound, row.of_peak) for row in rows if "HtoD" in row.label] == [("link", None)]
