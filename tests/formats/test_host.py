"""What the Chrome reader makes of the host: its processes, its steps and its Python code."""

from kernelmark.api.loading import load
from kernelmark.formats.inputs import read_trace
from kernelmark.model.kinds import RangeKind
from tests.formats.traces import annotated, complete, saved


def rank(number, host, device):
    """Five replays of two kernels, with the same correlation ids in every rank."""
    events = []
    for step in range(5):
        at = 1000 * (step + 1) + number
        events.append(complete("cuda_runtime", "cudaGraphLaunch", at, 3, host, 1, correlation=11 + step))
        events += [
            complete("kernel", f"k{number}", at + 10 * n, 5, device, 7, correlation=11 + step, device=0) for n in (1, 2)
        ]
    return events


def test_processes_that_were_put_one_after_another_keep_their_own_launches(tmp_path):
    path = saved(tmp_path, rank(0, 100, 1) + rank(1, 101, 0))
    annotated(path, tmp_path / "out.json")
    for labelled in load(path), load(tmp_path / "out.json"):
        trace = labelled.trace
        pairs = zip(trace.gpu.signature, trace.gpu.track, strict=True)
        hosts = {track.process: track.pid for track in trace.tracks if track.device is None}
        assert {(trace.signatures[s].name, hosts[trace.tracks[t].process]) for s, t in pairs} == {
            ("k0", 100),
            ("k1", 101),
        }
        assert not labelled.warnings
        assert len(labelled.replays) == 10


STEPS = {
    "ProfilerStep#3": None,
    "execute_new_1_cached_7": None,
    "execute_context_1(512)_generation_0(0)": "prefill",
    "execute_context_0(0)_generation_10(10)": "decode",
    "execute_8192_context_9(sq8155sk8430sqsq7sqsk7)_generation_37(sq37sk34489sqsq37sqsk34489)": "mixed",
    "execute_context_0(0)_generation_0(0)": "idle",
    "step[DECODE bs=32]": "decode",
    "step[EXTEND bs=2 toks=64]": "prefill",
    "step[TARGET_VERIFY bs=4]": "target_verify",
    "[Executor] _forward_step 65: 1 ctx reqs, 0 gen reqs": "prefill",
    "[Executor] _forward_step 7: 0 ctx reqs, 0 ctx tokens, 32 gen reqs": "decode",
}


def test_step_ranges_have_their_kind(tmp_path):
    names = [*STEPS, "step[3]", "execute_context"]
    trace = read_trace(saved(tmp_path, [complete("user_annotation", name, 1 + n) for n, name in enumerate(names)]))
    assert trace.ranges.kind.tolist() == [RangeKind.STEP] * len(STEPS) + [RangeKind.ANNOTATION] * 2
    kinds = [trace.field_sets[index]["step_kind"] if index >= 0 else None for index in trace.ranges.fields]
    assert kinds == [*STEPS.values(), None, None]


def test_python_frames_give_the_users_innermost_function(tmp_path):
    frames = [
        ("train.py(1): <module>", 1000, 9000),
        ("torch/utils/data/dataloader.py(701): __next__", 2000, 3000),
        ("/home/me/data.py(12): __getitem__", 2500, 2000),
        ("/usr/lib/python3.12/json/decoder.py(3): decode", 2600, 500),
        ("<built-in function sleep>", 3200, 500),
        (f"/tmp/torchinductor_me/ab/cab{'x' * 49}.py(45): call", 5200, 500),
        ("train.py(30): brief", 6000, 10),
        ("train.py(40): log", 7000, 3000),
    ]
    events = [complete("python_function", name, ts, dur, 40, 40) for name, ts, dur in frames]
    events += [complete("python_function", "other.py(1): thread", 1000, 5000, 40, 41)]
    events += [complete("cuda_runtime", "cudaLaunchKernel", 6000, 5, 40, 40, correlation=1)]
    path = saved(tmp_path, [*events, complete("kernel", "k", 6010, correlation=1)])
    annotated(path, tmp_path / "out.json")
    for trace in read_trace(path), read_trace(tmp_path / "out.json"):
        ranges = trace.ranges
        assert set(ranges.kind.tolist()) == {RangeKind.PYTHON}
        rows = zip(ranges.start // 1000, ranges.duration // 1000, ranges.name, ranges.fields, strict=True)
        assert [(start, length, trace.names[n], trace.field_sets[f]["source"]) for start, length, n, f in rows] == [
            (1000, 1500, "<module>", "train.py:1"),
            (2500, 2000, "__getitem__", "/home/me/data.py:12"),
            (4500, 2500, "<module>", "train.py:1"),
            (7000, 3000, "log", "train.py:40"),
        ]
