"""Each cause gets one finding, with the change that the user can make and the figure that it saves."""

import pytest

from kernelmark.api.result import Result
from kernelmark.model.compiling import CompilerEvent
from kernelmark.model.kinds import RangeKind
from kernelmark.model.run import RunPart
from tests.advise.test_frameworks import H200, MS, US, by_kind, copying, eager_steps, gemm, one_replay, recorded
from tests.support.made import Made, add_true_step


def with_compiler_event(made, event, recompiling_ms=0):
    labelled = add_true_step(made.labelled(), 10 * MS)
    labelled.trace.run.compiler_events = [event]
    labelled.trace.run.parts.append(RunPart("compilation", recompiling_ms * MS, mid_run_ns=recompiling_ms * MS))
    return by_kind(Result(labelled).report())


@pytest.mark.parametrize(
    ("reason", "change"),
    [("tensor 'x' size mismatch at index 0. expected 8, actual 4", "dynamic=True"), ("step == 3", "as a tensor")],
)
def test_a_recompilation_has_pytorchs_reason_and_the_change_for_it(reason, change):
    event = CompilerEvent("recompilation", reason, "/app/net.py:7", "forward", 900 * MS, is_mid_run=True)
    text = with_compiler_event(eager_steps(), event, 900)["recompile"].text
    assert (f"reason for forward (net.py:7): {reason}." in text, change in text) == (True, True)


def test_reduce_overhead_is_not_advised_where_it_skipped_its_graphs():
    event = CompilerEvent("skipped_graphs", "mutated inputs (1 instances)", "/app/net.py:7")
    text = with_compiler_event(eager_steps(), event)["launch_bound"].text
    assert text.endswith("torch.compile skipped its own at net.py:7: mutated inputs (1 instances).")
    assert "reduce-overhead" not in text


def test_a_compiler_that_gave_up_is_not_advised():
    event = CompilerEvent("not_compiled", "too many recompilations", "/app/net.py:7", "forward")
    text = with_compiler_event(eager_steps(rows=lambda step: 8 + step), event)["launch_bound"].text
    assert ("torch.compile gave up on forward (net.py:7): too many recompilations." in text, "Fuse" in text) == (
        True,
        False,
    )


def test_compiled_code_that_is_launch_bound_names_its_graph_break():
    def compiled(made, now):
        made.eager("net", now, US, kernel="triton_poi_fused_0", call=(now - US, US))

    event = CompilerEvent("graph_break", "a branch on a tensor's value", "/app/net.py:9")
    text = with_compiler_event(eager_steps(compiled, rows=lambda step: 8 + step), event)["launch_bound"].text
    assert "torch.compile breaks its graph at net.py:9: a branch on a tensor's value." in text


def test_a_graph_takes_the_python_between_the_launches_along():
    """A graph was measured to take this step from 12.9 to 6.5 ms."""
    report = recorded("dcgan", 12.9)
    assert report.findings[0].stake_ns / report.steps.count == pytest.approx(6.4 * MS, rel=0.25)
    assert report.findings[0].stake_ns > sum(region.wait_ns for region in report._analysis.recurring_idle.launch_bound)
    assert by_kind(report).keys().isdisjoint({"host_wait", "synchronisation", "between_launches"})


def test_all_the_reads_in_the_way_of_a_graph_are_counted():
    def two_reads(made, now):
        copying("aten._local_scalar_dense")(made, now)
        copying("aten.equal")(made, now + 10 * US)

    assert "nor 1 other place like it: move those" in by_kind(eager_steps(two_reads).report())["launch_bound"].text


def test_a_graph_of_two_launches_does_not_save_the_time_in_which_a_server_waits():
    made = Made()
    for start in range(0, 4 * MS, 200 * US):
        made.range("ProfilerStep#", start, 200 * US)
        for now in start + 90 * US, start + 190 * US:
            made.eager("net", now, 2 * US, call=(now - 40 * US, 40 * US))
    report = Result(add_true_step(made.labelled(), 3 * MS)).report()
    assert "from 3.00 ms to about 2.50 ms" in by_kind(report)["launch_bound"].text


def test_waits_for_launches_that_no_scope_has_most_of_are_still_launch_bound():
    made = Made()
    for step in range(6):
        made.range("ProfilerStep#", step * MS, MS)
        for now in range(step * MS + 10 * US, (step + 1) * MS, 50 * US):
            made.eager("net", now, 38 * US, call=(now - 9 * US, 9 * US))
    assert list(by_kind(Result(add_true_step(made.labelled(), MS)).report())) == ["launch_bound"]


@pytest.mark.parametrize(("waits_ms", "kernels_matter"), [([4, 4], True), ([0, 8], False)])
def test_faster_kernels_do_not_help_while_a_loaders_workers_set_the_pace(waits_ms, kernels_matter):
    made, now = Made(), 0
    for wait in (ms * MS + 10 * US for ms in waits_ms * 4):
        made.range("ProfilerStep#", now, wait + 3 * MS)
        made.range("DataLoader", now, wait - 5 * US, RangeKind.DATA_LOADER)
        made.eager("net", now + wait, 2980 * US, kernel="sgemm", call=(now + wait - US, US), fields=gemm(4096))
        made.call("cudaStreamSynchronize", now + wait + US, 2990 * US)
        now += wait + 3 * MS
    found = by_kind(made.report(peaks=H200 | {"float32": 67e12}))
    assert ("num_workers" in found["host_wait"].text, "fp32_matmul" in found) == (True, kernels_matter)


def test_the_kernels_of_an_eager_op_are_one_op_though_each_has_its_sizes():
    made = Made()
    known = {"op": "aten._grouped_mm.default", "shapes": [[32768, 1024], [32, 1024, 1024], [32]], "class": "Experts"}
    known |= {"dtypes": ["float32", "float32", "int32"]}
    made.range(known["op"], 0, 400 * US, RangeKind.OP)
    for expert in range(32):
        made.eager(
            "net", (expert + 1) * 60 * US, 60 * US, kernel="sgemm", call=(expert * 9 * US + US, US), fields=known
        )
    [finding] = made.report(peaks=H200).findings
    assert (finding.kind, "100% of the GPU time" in finding.text) == ("mixed_precision", True)


def tensor_op(op, **more):
    return {"op": op, "shapes": [[8192, 32000]], "dtypes": ["bfloat16"], "moved_bytes": 10**9, **more}


@pytest.mark.parametrize(
    ("more", "is_advised"),
    [({}, True), ({"source": "site-packages/hub/loss.py:5"}, False), ({"autograd_phase": "backward"}, False)],
)
def test_only_a_cast_that_the_user_wrote_is_to_be_left_out(more, is_advised):
    cast = tensor_op("aten._to_copy", **{"source": "net.py:5"} | more), "elementwise_kernel", 700 * US
    assert ("copies" in one_replay([cast])) == is_advised


@pytest.mark.parametrize(("phase", "kinds"), [("forward", ["elementwise_chain"]), ("backward", ["copies"])])
def test_a_cast_is_fused_with_the_op_beside_it_in_the_same_pass(phase, kinds):
    cast = tensor_op("aten._to_copy"), "elementwise_kernel", 700 * US
    softmax = tensor_op("aten._log_softmax", autograd_phase=phase), "SoftMaxForward", 700 * US
    assert list(one_replay([cast, softmax])) == kinds


def test_cupys_ufuncs_on_the_slices_of_a_stencil_are_a_chain():
    made, blocks = Made(), {"cupy_copy__f_f": 32768, "cupy_exp__f_f": 32768}
    blocks |= {"cupy_add__f_f_f": 32705, "cupy_multiply__f_f_f": 32705}
    made.chain(made.graph("g", [""] * 4), [25 * US] * 4, kernels=dict(enumerate(blocks)))
    made.signatures = {
        each._replace(grid=(blocks[each.name], 1, 1), block=(128, 1, 1)): at for each, at in made.signatures.items()
    }
    assert "3 elementwise ops in a row (cupy_exp, cupy_add, cupy_multiply;" in made.report().findings[0].text


@pytest.mark.parametrize(("kinds", "words"), [(1, "a median of 120 µs"), (2, "a mean of 125 µs")])
def test_an_outlier_has_the_figure_that_the_table_shows(kinds, words):
    made = Made()
    graphs = [made.graph(f"g{number}", [f"layers.{n}" for n in range(5)]) for number in range(kinds)]
    for step in range(8):
        made.range(f"ProfilerStep#{step}", 10 * step, 9)
        times = [40 * US] * 4 + [(160 if step == 3 else 120) * US]
        made.chain(graphs[step % kinds], times, call=(10 * step + 1, 5))
    assert words in by_kind(made.report())["outlier"].text


def test_the_read_of_transformers_trainer_is_moved_by_its_setting():
    def read(made, now):
        known = {"op": "aten._local_scalar_dense", "source": "site-packages/transformers/trainer.py:9"}
        copy = {"kernel": "Memcpy DtoH (Device -> Pageable)", "type": "memcpy"}
        made.eager("net", now, US, call=(now - US, US), fields=known, **copy)

    assert "logging_nan_inf_filter=False" in by_kind(eager_steps(read).report())["launch_bound"].text


def accumulating_steps(loop, micro_batches, *, ends_with_a_chain=False):
    """Six launch-bound steps of 96 elementwise ops and an update. The chain is five long ops that are waited for."""
    made, step_ns = Made(), (12 if ends_with_a_chain else 10) * MS
    for begin in range(0, 6 * step_ns, step_ns):
        made.range("ProfilerStep#", begin, step_ns)
        for number in range(97):
            now, phase = begin + (number + 1) * 95 * US, number // (48 // micro_batches) % 2
            known = tensor_op("aten.mul", source=f"{loop}:1", autograd_phase=["forward", "backward"][phase])
            path = "net" if number < 96 else "Optimizer.step#SGD.step"
            made.eager(path, now, 10 * US, kernel="elementwise_kernel", call=(now - US, US), fields=known)
        if ends_with_a_chain:
            now, known = begin + 9300 * US, tensor_op("aten.add", source=f"{loop}:2")
            for number in range(5):
                start, call = now + (10 + 500 * number) * US, (now + number * US, US // 2)
                made.eager("metric", start, 500 * US, kernel="elementwise_kernel", call=call, fields=known)
            made.call("cudaStreamSynchronize", now + 10 * US, 2505 * US)
    return by_kind(made.report())


@pytest.mark.parametrize("loop", ["train.py", "transformers/trainer.py"])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_reduce_overhead_is_not_advised_where_gradients_accumulate(loop, micro_batches):
    """It raises "accessing tensor output of CUDAGraphs that has been overwritten" there."""
    assert ("reduce-overhead" in accumulating_steps(loop, micro_batches)["launch_bound"].text) == (micro_batches == 1)


def test_a_compiler_is_advised_once_for_launches_and_for_fusion():
    [finding] = accumulating_steps("transformers/trainer.py", 2).values()
    assert (finding.kind, "torch_compile=True" in finding.text) == ("launch_bound", True)
    found = accumulating_steps("transformers/trainer.py", 2, ends_with_a_chain=True)
    assert "torch_compile=True" in found["launch_bound"].text
    assert "elementwise_chain" not in found
    assert "elementwise_chain" in accumulating_steps("train.py", 2, ends_with_a_chain=True)
