"""Capture and recording through the bare driver API. A kernel's grid size gives away its identity."""

import contextlib
import json
import random
import threading

import numpy as np
import pytest

import kernelmark as km
from kernelmark.capture import boundaries
from kernelmark.cuda import driver
from kernelmark.model.labelled import Match
from kernelmark.record import locate
from kernelmark.runtime.session import session
from tests.support.live import events_of, signatures_of_last_graph
from tests.support.raw_cuda import KERNEL_NAME


@contextlib.contextmanager
def capture(cuda, stream, **options):
    cuda.begin(stream)
    with km.watch(stream, **options) as watched:
        yield watched
    watched.graph = cuda.end(stream)
    watched.executable = cuda.instantiate(watched.graph)


def profile(cuda, *captures, **options):
    stream = cuda.stream()
    with km.profile(**options) as result:
        for watched in captures:
            with watched.replaying():
                cuda.replay(watched.executable, stream)
    return result


def labels(result):
    return [(event.size, event.label) for event in events_of(result)]


def test_scopes_nest_and_carry_typed_fields(cuda):
    stream = cuda.stream()
    with km.mark("step", batch=8), capture(cuda, stream) as watched:
        cuda.launch(stream, 1)
        with km.mark("block/mlp", lane="compute", layer=3, shape=(2, np.int64(4)), batch=9.5):
            cuda.launch(stream, 2)
            with km.mark({"name": "move", "lane": 61, "ok": True}):
                cuda.copy(stream, 4096)
            with km.mark(layer=None):
                cuda.fill(stream, 8192)
    events = events_of(profile(cuda, watched))
    inner = {"batch": 9.5, "layer": 3, "shape": [2, 4]}
    assert [(event.label, event.lane, event.fields) for event in events] == [
        ("step", None, {"batch": 8}),
        ("step/block/mlp", "compute", inner),
        ("step/block/mlp/move", 61, inner | {"ok": True}),
        ("step/block/mlp", "compute", inner | {"layer": None}),
    ]
    assert {event.match for event in events} == {Match.NODE_ID}
    kernels = [("kernel", KERNEL_NAME, (size, 1, 1), (32, 1, 1), None) for size in (1, 2)]
    transfers = [("memcpy", None, None, None, 4096), ("memset", None, None, None, 8192)]
    assert signatures_of_last_graph() == (kernels + transfers, [(0, 1), (1, 2), (2, 3)])


def random_program(cuda, seed, size):
    """Captures random launches, waits and scopes. Returns the capture and each kernel's true label."""
    chance, truth = random.Random(seed), {}
    streams = [cuda.stream() for _ in range(chance.randint(1, 5))]
    joined, path, scopes = streams[:1], [], []
    with capture(cuda, streams[0]) as watched:
        while len(truth) < size:
            roll = chance.random()
            if roll < 0.45:
                truth[len(truth) + 1] = "/".join(path)
                cuda.launch(chance.choice(joined), len(truth), chance.randrange(3000))
            elif roll < 0.6:
                waiter, other = chance.choice(streams), chance.choice(joined)
                if waiter != other:
                    cuda.wait(waiter, other)
                    joined = list(dict.fromkeys([*joined, waiter]))
            elif roll < 0.8 and len(path) < 5:
                path.append(f"s{chance.randrange(1000)}")
                scopes.append(km.mark(path[-1]))
                scopes[-1].__enter__()
            elif path:
                path.pop()
                scopes.pop().__exit__()
        for scope in reversed(scopes):
            scope.__exit__()
        for other in joined[1:]:
            cuda.wait(streams[0], other)
    return watched, truth


@pytest.mark.parametrize("seed", range(6))
def test_every_label_is_right_on_random_multi_stream_graphs(cuda, seed):
    watched, truth = random_program(cuda, seed, 20 * 2**seed)
    assert labels(profile(cuda, watched, watched)) == [*truth.items()] * 2


@pytest.mark.filterwarnings("ignore:.*could not see")
def test_without_counting_labels_say_less_but_are_never_wrong(cuda, monkeypatch):
    monkeypatch.setattr(boundaries, "COUNT_WHILE_FORKS_UNSEEN", 0)
    shortened = 0
    for seed in range(150):
        _, truth = random_program(cuda, seed, 12)
        known, (captured,) = session.captures.registry.snapshot()
        km.clear_labels()
        paths = ["/".join(known.scopes[at].name for at in known.chain(node.scope)) for node in captured.graph.nodes]
        assert all(
            f"{true}/".startswith(f"{path}/") or not path for true, path in zip(truth.values(), paths, strict=True)
        )
        if paths != list(truth.values()):
            assert "could not see" in captured.graph.notes[0]
            shortened += 1
    assert 0 < shortened < 75


def test_work_on_a_side_stream_that_joins_late_is_labelled(cuda, monkeypatch):
    monkeypatch.setattr(boundaries, "COUNT_WHILE_FORKS_UNSEEN", 0)
    main, side = cuda.stream(), cuda.stream()
    with capture(cuda, main) as watched:
        with km.mark("first"):
            cuda.launch(main, 1)
        with km.mark("asynchronous"):
            cuda.wait(side, main)
            cuda.launch(side, 2)
        with km.mark("overlapped"):
            cuda.launch(main, 3)
        cuda.wait(main, side)
    events = events_of(profile(cuda, watched))
    assert [(event.label, event.stream) for event in events] == [
        ("first", 0),
        ("asynchronous", None),
        ("overlapped", 0),
    ]


@pytest.mark.parametrize("nodes_for_one_call", [0, 100])
@pytest.mark.parametrize("width", [3, 4, 9])
def test_both_ways_of_reading_edges_find_a_fork_and_its_join(cuda, monkeypatch, nodes_for_one_call, width):
    monkeypatch.setattr(driver, "NODES_FOR_ONE_EDGE_CALL", nodes_for_one_call)
    main, sides = cuda.stream(), [cuda.stream() for _ in range(width - 1)]
    with capture(cuda, main):
        cuda.launch(main, 1)
        for side in sides:
            cuda.wait(side, main)
        for stream in main, *sides:
            cuda.launch(stream, 2)
        for side in sides:
            cuda.wait(main, side)
        cuda.launch(main, 3)
    middle = range(1, width + 1)
    assert sorted(signatures_of_last_graph()[1]) == [*((0, n) for n in middle), *((n, width + 1) for n in middle)]


def test_a_single_stream_is_not_counted_at_every_scope(cuda, monkeypatch):
    counted, node_count = [], driver.Driver.node_count
    monkeypatch.setattr(driver.Driver, "node_count", lambda *args: counted.append(node_count(*args)) or counted[-1])
    monkeypatch.setattr(locate, "open_library", None)
    monkeypatch.setattr(boundaries, "COUNT_WHILE_FORKS_UNSEEN", 20)
    stream, size = cuda.stream(), 2000
    with capture(cuda, stream):
        for _ in range(size):
            with km.mark("one"):
                cuda.launch(stream, 1)
    assert sum(counted) < 5 * size
    assert len({node.scope for node in session.captures.registry.captured()[0].graph.nodes}) == size


def test_an_exception_keeps_the_labels_and_a_reused_dict_changes_none(cuda):
    stream, annotation = cuda.stream(), {"name": "a", "dims": [1]}
    with capture(cuda, stream) as watched:
        with contextlib.suppress(KeyError), km.mark(annotation):
            cuda.launch(stream, 1)
            raise KeyError
        annotation["name"] = "b"
        annotation["dims"].append(2)
        with km.mark(annotation):
            cuda.launch(stream, 2)
        cuda.launch(stream, 3)
    found = [(event.label, event.fields) for event in events_of(profile(cuda, watched))]
    assert found == [("a", {"dims": [1]}), ("b", {"dims": [1, 2]}), ("", {})]


def test_scopes_may_close_out_of_order(cuda):
    stream, outer, inner = cuda.stream(), km.mark("outer"), km.mark("inner")
    with capture(cuda, stream) as watched:
        outer.__enter__()
        inner.__enter__()
        cuda.launch(stream, 1)
        outer.__exit__()
        cuda.launch(stream, 2)
        inner.__exit__()
    assert labels(profile(cuda, watched)) == [(1, "outer/inner"), (2, "inner")]


def test_a_failed_capture_leaves_nothing_and_spoils_no_later_one(cuda):
    stream = cuda.stream()
    cuda.begin(stream)

    def spoil():
        with km.watch(stream), km.mark("lost"):
            cuda.launch(stream, 1)
            cuda.spoil(stream)
            with km.mark("after"):
                pass

    with pytest.warns(km.KernelmarkWarning, match="the capture failed"):
        spoil()
    with pytest.raises(km.KernelmarkError, match="cuStreamEndCapture"):
        cuda.end(stream)
    assert not session.captures.registry.captured()
    with capture(cuda, stream) as watched, km.mark("good"):
        cuda.launch(stream, 1)
    assert labels(profile(cuda, watched)) == [(1, "good")]


def test_graphs_that_look_the_same_are_told_apart_even_once_destroyed(cuda, tmp_path):
    stream, captures = cuda.stream(), []
    for number in range(3):
        with capture(cuda, stream, name=f"piece {number}") as watched, km.mark(f"layer{number}"):
            cuda.launch(stream, 5)
        captures.append(watched)
    with km.profile() as result:
        for watched in (captures[2], captures[0], captures[1]):
            for executable in watched.executable, cuda.instantiate(watched.graph):
                with watched.replaying():
                    cuda.replay(executable, stream)
            cuda.destroy(watched.graph, watched.executable)
    assert [label for _, label in labels(result)] == ["layer2"] * 2 + ["layer0"] * 2 + ["layer1"] * 2
    km.save_labels(tmp_path / "labels.json")
    saved = json.loads((tmp_path / "labels.json").read_text())["graphs"]
    assert [(graph["name"], len(graph["exec_ids"])) for graph in saved] == [(f"piece {n}", 2) for n in range(3)]


def test_child_graphs_get_the_scope_around_them(cuda):
    stream = cuda.stream()
    with cuda.unwatched(stream) as leaf:
        cuda.launch(stream, 11)
        cuda.launch(stream, 12)
    with cuda.unwatched(stream) as middle:
        cuda.launch(stream, 21)
        cuda.add_child(stream, leaf[0])
        cuda.launch(stream, 22)
    with capture(cuda, stream) as watched:
        with km.mark("deep"):
            cuda.add_child(stream, middle[0])
        with km.mark("own"):
            cuda.launch(stream, 1)
        with km.mark("flat"):
            cuda.add_child(stream, leaf[0])
    expected = [(1, "own"), *((size, "deep") for size in (21, 22, 11, 12)), (11, "flat"), (12, "flat")]
    result = profile(cuda, watched)
    assert labels(result) == expected
    assert {event.match for event in events_of(result)} == {Match.NODE_ID}


def test_captures_on_several_threads_keep_their_own_scopes(cuda):
    captures, together = {}, threading.Barrier(3, timeout=30)

    def work(number):
        cuda.bind_thread()
        stream = cuda.stream()
        with capture(cuda, stream) as captures[number]:
            for step in range(1, 4):
                with km.mark(f"thread{number}/step{step}"):
                    together.wait()
                    cuda.launch(stream, 10 * number + step)
                    together.wait()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    found = labels(profile(cuda, *(captures[number] for number in range(3))))
    assert found == [(10 * n + step, f"thread{n}/step{step}") for n in range(3) for step in range(1, 4)]


def test_a_profile_learns_the_record_order_which_holds_for_every_executable(cuda):
    watched, truth = random_program(cuda, 5, 60)
    orders = []
    for _ in range(2):
        result = profile(cuda, watched)
        orders.append(session.captures.registry.captured()[0].graph.record_order)
        watched.executable = cuda.instantiate(watched.graph)
    assert orders[0] == orders[1] == result._labelled.trace.gpu.node_id.tolist() != sorted(orders[0])
    assert len(orders[0]) == len(truth)


def test_watch_refuses_what_is_not_a_capturing_stream(cuda):
    with pytest.raises(km.KernelmarkError, match="not capturing"), km.watch(cuda.stream()):
        pass
    with pytest.raises(km.KernelmarkError, match="A str is no stream"):
        km.watch("stream")


@pytest.mark.gpu
def test_a_conditional_body_is_reported_and_shifts_no_label():
    from tests.support.raw_cuda import Cuda

    km.clear_labels()
    cuda = Cuda()
    stream = cuda.stream()
    with cuda.unwatched(stream) as child:
        cuda.launch(stream, 11)

    def build():
        with capture(cuda, stream) as watched:
            with km.mark("before"):
                cuda.launch(stream, 1)
            with km.mark("maybe"), cuda.conditional(stream) as body:
                cuda.launch(body, 51)
                cuda.launch(body, 2)
            with km.mark("after"):
                cuda.launch(stream, 2)
            with km.mark("child"):
                cuda.add_child(stream, child[0])
        return watched

    with pytest.warns(km.KernelmarkWarning, match="conditional node"):
        watched = build()
    found = sorted(labels(profile(cuda, watched)))
    assert found == [(1, "before"), (2, "after"), (2, "maybe"), (11, "child"), (51, "maybe")]
