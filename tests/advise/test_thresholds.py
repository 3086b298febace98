"""A case on each side of the rules' tuned numbers, so that none can be halved or doubled unnoticed."""

import re

import pytest

from tests.advise.test_frameworks import H200, MS, US, by_kind, copying, eager_steps, gemm, one_replay
from tests.support.made import Made


def is_in_the_way(made):
    return "cannot hold" in by_kind(made.report())["launch_bound"].text


@pytest.mark.parametrize(("at", "matters"), [(8, False), (14, True), (86, True), (93, False)])
def test_a_graph_can_leave_out_a_tenth_of_the_kernels_at_each_end(at, matters):
    assert is_in_the_way(eager_steps(copying("aten._local_scalar_dense"), at=at)) == matters


@pytest.mark.parametrize(("size", "is_a_value"), [(1024, True), (1536, False)])
def test_a_larger_copy_to_pinned_memory_is_data_for_which_the_host_need_not_wait(size, is_a_value):
    made = eager_steps(copying("aten.copy_", "Memcpy DtoH (Device -> Pinned)"))
    made.signatures = {each._replace(bytes=size): number for each, number in made.signatures.items()}
    assert is_in_the_way(made) == is_a_value


@pytest.mark.parametrize(
    ("launch_us", "pause_us", "is_own_work"),
    [(20, 800, False), (20, 1400, True), (200, 1700, False), (200, 3000, True)],
)
def test_the_hosts_own_work_takes_a_millisecond_and_a_tenth_of_the_step(launch_us, pause_us, is_own_work):
    made, step_ns = Made(), (101 * launch_us + pause_us) * US
    for step in range(6):
        made.range("ProfilerStep#", step * step_ns, step_ns)
        for number in range(100):
            now = step * step_ns + ((number + 1) * launch_us + (number >= 50) * pause_us) * US
            made.eager("net", now, 2 * US, call=(now - US, US))
    assert is_in_the_way(made) == is_own_work


@pytest.mark.parametrize(("shapes", "are_changing"), [(2, False), (3, True)])
def test_two_shapes_are_few_enough_for_a_graph_each_even_in_a_short_window(shapes, are_changing):
    made = Made()
    for step in range(3):
        made.range("ProfilerStep#", step * MS, MS)
        for now in range(step * MS + 45 * US, (step + 1) * MS - 45 * US, 45 * US):
            made.eager("net", now, 2 * US, call=(now - US, US), fields={"shapes": [[max(step, 3 - shapes)]]})
    assert is_in_the_way(made) == are_changing


def test_a_kernel_far_from_its_peak_stays_as_far_from_the_new_one_or_half_as_far_again():
    """At 10% of the TF32 peak it takes 2.78 ms, and then 1.39 to 2.08."""
    layer = gemm(4096, **{"class": "Linear"}), "gemm_tf32", 2780 * US
    assert "would save 697 µs to 1.39 ms" in one_replay([layer])["mixed_precision"].text


@pytest.mark.parametrize(("other_ms", "is_advised"), [(15, True), (30, False)])
def test_16_bits_are_advised_only_for_a_notable_gain(other_ms, is_advised):
    ops = [(gemm(4096, **{"class": "Linear"}), "sgemm", 2800 * US), ({}, "other", other_ms * MS)]
    assert list(one_replay(ops)) == ["mixed_precision" if is_advised else "fp32_matmul"]


@pytest.mark.parametrize(("channels", "is_advised"), [(24, True), (20, False)])
def test_cudnn_takes_tf32_for_channels_in_eights(channels, is_advised):
    shapes = {"shapes": [[64, channels, 28, 28], [channels, channels, 3, 3]], "dtypes": ["float32"] * 2}
    convolution = {"op": "aten.convolution.default", **shapes, "flops": 10**10, "moved_bytes": 10**8}
    assert ("fp32_matmul" in one_replay([(convolution, "implicit_convolve_sgemm", 2000 * US)])) == is_advised


@pytest.mark.parametrize(("calls", "is_advised"), [(7, False), (8, True)])
def test_eight_small_collectives_are_worth_a_bucket(calls, is_advised):
    made = Made()
    known = {"Collective name": "allreduce", "In msg nelems": 100, "Out msg nelems": 100, "dtype": "Float"}
    for call in range(calls):
        made.eager("net", call * 30 * US, 30 * US, kernel="ncclDevKernel_AllReduce_Sum_f32_RING_LL", fields=known)
    assert ("small_collectives" in by_kind(made.report())) == is_advised


@pytest.mark.parametrize(("other_us", "is_advised"), [(1200, True), (2400, False)])
def test_a_chain_must_be_a_twentieth_of_the_gpu_time(other_us, is_advised):
    add = {"op": "aten.add.Tensor", "shapes": [[4096, 4096]] * 2, "dtypes": ["bfloat16"] * 2, "moved_bytes": 10**8}
    ops = [(add, "elementwise_kernel", 30 * US)] * 4 + [({}, "other", other_us * US)]
    assert ("elementwise_chain" in one_replay(ops)) == is_advised


def product(rows, inner, columns):
    return {"op": "aten.mm.default", "shapes": [[rows, inner], [inner, columns]], "dtypes": ["bfloat16"] * 2}


@pytest.mark.parametrize(("size", "padded"), [(63, None), (65, 128), (129, 192)])
def test_an_odd_size_is_padded_to_whole_tiles_unless_it_is_under_one(size, padded):
    found = one_replay([(product(8192, 8192, size), "gemm_align1", MS)]).get("misaligned_gemm")
    assert (found and int(re.search(r"Pad that size to (\d+)", found.text)[1])) == padded


def test_a_merged_product_saves_no_more_than_the_starts_of_its_parts():
    made, names = Made(), ["attn/q_proj", "attn/k_proj", "attn/v_proj"]
    made.chain(made.graph("g", names), [40 * US] * 3, fields=dict.fromkeys(range(3), product(8, 1024, 1024)))
    assert "would save about 12.0 µs" in by_kind(made.report(peaks=H200))["sibling_gemms"].text


def test_a_quarter_of_a_copys_time_may_be_left():
    copy = {"op": "aten.clone", "shapes": [[4096, 4096]], "dtypes": ["float32"], "source": "train.py:1"}
    assert "would save 300 µs to 400 µs" in one_replay([(copy, "copy", 400 * US)])["copies"].text


@pytest.mark.parametrize(("long_us", "is_unsteady"), [(140, False), (160, True)])
def test_a_replay_is_far_longer_from_one_and_a_half_times_the_median(long_us, is_unsteady):
    made = Made()
    graph = made.graph("g", ["net"])
    for length_us in 5 * [100] + 4 * [long_us]:
        made.chain(graph, [length_us * US])
    assert ("unsteady" in by_kind(made.report())) == is_unsteady
