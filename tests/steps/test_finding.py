"""Steps are found where a program repeats, by the best evidence, and nowhere else."""

import random

import numpy as np
import pytest

from kernelmark.api.loading import load
from kernelmark.model.kinds import RangeKind
from tests.support.environment import DATA
from tests.support.program import US, Program


@pytest.mark.parametrize("modules", [False, True])
def test_passes_of_a_model_are_steps_and_its_layers_are_not(modules):
    program = Program()
    for _ in range(5):
        program.model(modules=modules)
    assert program.steps() == ("repetition", {"step": [143, 140, 140, 140, 140]})


@pytest.mark.parametrize("modules", [False, True])
def test_one_pass_has_no_steps_however_many_layers(modules):
    program = Program()
    program.model(32, modules=modules)
    assert program.steps() == (None, {})


@pytest.mark.parametrize("set_up_launches", [5, 100, 2000])
def test_a_short_loop_of_graphs_is_found_after_any_number_of_launches_of_set_up(set_up_launches):
    program = Program()
    graph = program.graph("fit", ["model"])
    for number in range(set_up_launches):
        program.kernel(f"initialise {number}", US)
    for _ in range(10):
        program.launch(graph, 1000 * US)
    assert program.counts() == ("repetition", {"step": 10})


@pytest.mark.parametrize(("name", "found_by"), [("batch {}", "marks"), ("sample_{}", "marks"), ("layer {}", None)])
def test_ranges_that_count_the_passes_are_steps(name, found_by):
    program = Program()
    for scope in map(name.format, range(4)):
        program.within(scope, lambda scope=scope: [program.kernel(kernel, path=scope) for kernel in "abc"])
    assert program.steps() == (found_by, {"step": [33, 30, 30, 30]} if found_by else {})


def test_the_work_between_the_captures_of_pieces_is_no_loop():
    program = Program()
    for _ in range(6):
        program.call("cudaStreamBeginCapture", program.now, 1)
        program.call("cudaStreamEndCapture", program.now + 1, 1)
        program.kernel("store"), program.kernel("attend")
    assert program.steps() == (None, {})


def test_layers_that_wait_for_the_gpu_are_no_steps_where_modules_are_known():
    program = Program()
    for _ in range(4):
        for layer in range(6):
            program.kernel("route", path=f"layers.{layer}", fields={"class": "Experts"})
            program.kernel("outside any module", 50 * US)
            program.download()
    assert len(program.labelled().steps) == 4


def test_pieces_with_the_same_labels_are_no_steps_where_other_modules_run_between_them():
    program = Program()
    pieces = [program.graph(f"piece {layer}", ["Linear"]) for layer in range(6)]
    for _ in range(5):
        for layer, piece in enumerate(pieces):
            program.launch(piece)
            program.kernel("attend", path=f"Attention#{layer}", fields={"class": "Attention"})
        program.download()
    assert len(program.labelled().steps) == 5


@pytest.mark.parametrize("seed", range(20))
def test_random_launches_have_no_steps(seed):
    program, rng = Program(), random.Random(seed)
    for _ in range(rng.choice([100, 400])):
        program.kernel(f"kernel{rng.randrange(12)}")
    assert program.steps() == (None, {})


def test_a_step_has_the_wait_for_its_input_and_the_first_whose_wait_is_unseen_is_not_whole():
    program = Program()
    for _ in range(4):
        program.now += 500 * US
        program.model()
        program.download()
    assert program.steps() == ("repetition", {"step": [644] * 3})


def test_each_graph_of_a_server_is_a_kind_of_step():
    program, rng = Program(), random.Random(0)
    graphs = [program.graph(name, [""]) for name in ("small", "medium", "large")]
    for _ in range(40):
        graph = rng.choice(graphs)
        program.launch(graph, (graph + 1) * 100 * US)
        program.kernel("sample")
        program.download()
    found_by, times = program.steps()
    assert (found_by, sum(map(len, times.values()))) == ("repetition", 40)
    assert {name: set(each) for name, each in times.items()} == {"small": {114}, "medium": {214}, "large": {314}}


def test_tokens_are_the_steps_of_several_generations_and_prefill_is_a_kind():
    program = Program()
    decode = program.graph("decode", ["model"])
    for _ in range(4):
        program.model()
        for token in range(9):
            if token:
                program.launch(decode, 200 * US)
            program.kernel("sample")
            program.download()
    assert program.steps() == ("repetition", {"eager": [154] * 4, "decode": [214] * 32})


@pytest.mark.parametrize("model", ["graph", "modules", "kernels"])
@pytest.mark.parametrize("check", [False, True], ids=["copies", "kernels"])
def test_the_small_waits_inside_a_step_are_no_steps(model, check):
    program = Program()
    graph = program.graph("decode", ["model"])
    for _ in range(10):
        program.launch(graph) if model == "graph" else program.model(modules=model == "modules")
        for _ in range(7):
            if check:
                program.kernel("equal", US)
            program.download()
    assert len(program.labelled().steps) == 10


@pytest.mark.parametrize("prefills", [0.2, 0.4])
def test_prefills_are_steps_although_their_sampler_runs_other_kernels(prefills):
    program, rng = Program(), random.Random(0)
    decode, kinds = program.graph("decode", ["model"]), [rng.random() < prefills for _ in range(100)]
    for is_prefill in kinds:
        program.model(modules=True) if is_prefill else program.launch(decode)
        program.kernel(f"sample {is_prefill}", path="Sampler", fields={"class": "Sampler"})
        program.download()
    found = {name: len(times) for name, times in program.steps()[1].items()}
    assert found == {"eager": sum(kinds), "decode": kinds.count(False)}


def test_eager_steps_of_other_sizes_are_other_kinds():
    program = Program()
    for size in "1", "8", "1", "1", "8", "1":
        program.within("step", lambda size=size: program.model(size=size))
    assert {name: len(times) for name, times in program.steps()[1].items()} == {"step #1": 4, "step #2": 2}


@pytest.mark.parametrize(
    ("passes", "expected"),
    [(1, ("optimizer", {"step": 4})), (3, ("repetition", {"accumulation": 8, "update": 4}))],
)
def test_the_optimizer_ends_a_step_and_accumulation_is_a_kind(passes, expected):
    program = Program()
    for _ in range(4):
        for _ in range(passes):
            program.model(modules=True)
        program.within("Optimizer.step#SGD.step", lambda: program.kernel("update"), RangeKind.OPTIMIZER)
    found_by, times = program.steps()
    assert (found_by, {name: len(each) for name, each in times.items()}) == expected


@pytest.mark.parametrize(
    ("name", "found_by"),
    [
        *[(name, "marks") for name in ("step", "train_step", "Iteration 5", "step_bs8", "TrainStep")],
        *[(name, None) for name in ("optimizer_step", "timestep_embedding", "iterate", "forward")],
    ],
)
def test_a_mark_is_a_step_if_its_name_says_so(name, found_by):
    program = Program()
    for _ in range(2):
        program.within(name, program.model)
    assert program.steps()[0] == found_by


def test_a_mark_named_step_around_a_small_part_is_no_step():
    program = Program()
    for _ in range(2):
        program.model()
        program.within("step", lambda: program.kernel("update"))
    assert program.steps()[0] is None


def test_steps_end_on_the_gpu_however_far_the_host_runs_ahead():
    program = Program()
    graph = program.graph("graph", ["model"])
    for number in range(4):
        program.within(f"ProfilerStep#{number}", lambda: program.launch(graph, 900 * US), RangeKind.STEP)
    assert program.steps() == ("ranges", {"step": [903, 900, 900, 900]})


def serve(steps):
    """A server whose steps have these names, each with a pause after it."""
    program = Program()
    for name, pause in steps:
        program.within(name, lambda: (program.model(), program.download()), RangeKind.STEP)
        program.now += pause * US
    return program


PREFILL, DECODE = "step[EXTEND bs=1]", "step[DECODE bs=1]"
VERIFY, CATCH_UP = "step[TARGET_VERIFY bs=1]", "step[DRAFT_EXTEND_V2 bs=1]"


def test_a_servers_wait_for_a_request_is_in_no_step_and_a_wait_while_it_decodes_is():
    steps = [(PREFILL, 0), (DECODE, 9000), (DECODE, 0), (DECODE, 9000), (PREFILL, 0), (DECODE, 0)]
    assert serve(steps).steps() == ("ranges", {"prefill": [144, 144], "decode": [9144, 144, 144, 144]})
    steps = [("execute_new_1_cached_0", 0), ("execute_new_0_cached_1", 9000)] * 2
    assert serve(steps).steps() == ("ranges", {"step": [144] * 4})


def test_the_time_between_step_ranges_is_in_the_steps_so_the_last_is_not_whole():
    assert serve([(f"ProfilerStep#{number}", 500) for number in range(4)]).steps() == ("ranges", {"step": [644] * 3})


@pytest.mark.parametrize("drafts", [0, 1, 3])
def test_a_pass_of_speculative_decoding_is_one_step(drafts):
    speculation = [DECODE] * drafts + [VERIFY, CATCH_UP]
    names = [PREFILL, CATCH_UP, *speculation * 3, *[DECODE] * 5 * bool(drafts), *speculation]
    expected = {"prefill": [288], "speculative": [144 * len(speculation)] * 4} | (
        {"decode": [144] * 5} if drafts else {}
    )
    assert serve([(name, 0) for name in names]).steps() == ("ranges", expected)


def test_a_loop_between_copies_is_found_to_its_first_and_last_turn():
    program = Program()
    for _ in range(3):
        program.kernel("Memcpy HtoD (Pageable -> Device)", type="memcpy")
    for _ in range(50):
        program.kernel("force"), program.kernel("integrate")
    program.download()
    assert program.steps() == ("repetition", {"step": [20] * 50})
    assert len(program.labelled().steps) == 50


def test_the_layers_of_a_pass_that_the_trace_opens_in_are_no_steps():
    program = Program()
    for name in [*"abc" * 10, *(f"other{number}" for number in range(25))]:
        program.kernel(name)
    assert program.steps() == (None, {})


@pytest.mark.parametrize("steps", [9, 10])
@pytest.mark.parametrize("modules", [False, True])
def test_a_job_that_comes_twice_in_a_step_does_not_halve_it(steps, modules):
    program = Program()
    for _ in range(steps):
        program.model(modules=modules)
        program.download()
        program.download()
    assert len(program.labelled().steps) == steps


@pytest.mark.parametrize("seed", range(40))
def test_any_stretch_of_a_loop_gives_its_period(seed):
    program, rng = Program(), random.Random(seed)
    layer = [f"kernel{rng.randrange(5)}" for _ in range(rng.randint(1, 4))]
    body = ["first", *layer * rng.randint(1, 6), "last"]
    durations = {name: rng.randint(5, 50) * US for name in body}
    launches = (body * rng.randint(5, 9))[rng.randrange(len(body)) : -rng.randint(1, len(body))]
    for name in launches:
        program.kernel(name, durations[name])
    labelled = program.labelled()
    steps, period = labelled.steps, sum(map(durations.get, body))
    assert set((steps.end - steps.start)[steps.whole].tolist()) <= {period, period + 3 * US}
    assert steps.whole.sum() >= len(launches) // len(body) - 1
    assert (steps.start[1:] == steps.end[:-1]).all()
    gpu = labelled.trace.gpu
    assert ((steps.start[labelled.step] <= gpu.start) & (gpu.start + gpu.duration <= steps.end[labelled.step])).all()


def test_a_saved_training_run_with_nothing_marked():
    steps = load(DATA / "steps" / "gpt.json.gz").steps
    assert (steps.found_by, len(steps), steps.whole.sum(), len(steps.kind_names)) == ("repetition", 10, 8, 1)
    assert np.median((steps.end - steps.start)[steps.whole]) == pytest.approx(24.6e6, rel=0.01)
