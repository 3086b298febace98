import pytest

from tests.support.made import Made, by_label

NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def fields(name, count_in=1000, count_out=1000, dtype="Float"):
    return {
        "Collective name": name,
        "In msg nelems": count_in,
        "Out msg nelems": count_out,
        "dtype": dtype,
        "Group size": 4,
    }


@pytest.mark.parametrize(
    ("given", "size", "factor"),
    [
        (fields("allreduce"), 4000, 1.5),
        (fields("_allgather_base", 250, 1000, "BFloat16"), 2000, 0.75),
        (fields("reduce_scatter_tensor_coalesced", 1000, 250, "torch.float16"), 2000, 0.75),
        (fields("all_to_allv", dtype="Float8_e4m3fn"), 1000, 0.75),
        (fields("broadcast", "1000", "1000", "Long"), 8000, 1),
        (fields("send", 1000, 0), 4000, 1),
    ],
)
def test_bytes_and_bandwidths(given, size, factor):
    made = Made()
    made.eager("sync", 0, 2000, kernel=NCCL, fields=given)
    [collective] = made.report().communication.collectives
    assert (collective.bytes, collective.algorithm_bytes_per_s) == (size, size / 2000 * 1e9)
    assert collective.bus_bytes_per_s == pytest.approx(factor * size / 2000 * 1e9)


def test_exposed_time_is_what_no_computation_on_that_gpu_covers():
    made = Made()
    made.eager("step/grads", 100, 100, kernel=NCCL, fields=fields("allreduce"))
    made.eager("step/params", 180, 60, kernel=NCCL, fields=fields("broadcast"))
    made.eager("step/mlp", 50, 80)
    made.eager("step/mlp", 120, 20)
    made.eager("step/mlp", 0, 500, device=1)
    talk = made.report().communication
    assert (talk.sum_ns, talk.busy_ns, talk.exposed_ns) == (160, 140, 100)
    assert {each.label: each.exposed_ns for each in talk.collectives} == {"step/grads": 60, "step/params": 60}
    step = by_label(talk.scopes)["step"]
    assert (step.calls, step.bytes, step.sum_ns) == (2, 8000, 160)


def test_a_copy_in_a_collectives_scope_does_not_count_its_bytes_twice():
    made = Made()
    made.eager("gather", 0, 10, kernel="copy", fields=fields("allgather"))
    made.eager("gather", 10, 100, kernel=NCCL, fields=fields("allgather"))
    made.eager("custom", 200, 50, kernel="cross_device_reduce", fields=fields("allreduce"))
    found = by_label(made.report().communication.collectives)
    assert {label: (each.calls, each.sum_ns) for label, each in found.items()} == {
        "gather": (1, 100),
        "custom": (1, 50),
    }


@pytest.mark.parametrize(
    "kernel",
    [NCCL, "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclWorkElem)", "void rcclGenericKernel<2, false>(int)"],
)
def test_library_kernels_without_fields_have_times_but_no_bytes(kernel):
    made = Made()
    made.eager("", 0, 100, kernel=kernel)
    [collective] = made.report().communication.collectives
    assert (collective.exposed_ns, collective.bytes, collective.bus_bytes_per_s) == (100, None, None)


def test_no_collectives_no_section():
    made = Made()
    made.eager("reduce", 0, 100, kernel="reduce_kernel")
    assert made.report().communication is None
