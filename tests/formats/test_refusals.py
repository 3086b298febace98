import gzip
import io
import pickle
import tarfile
import tracemalloc

import pytest

from kernelmark.formats.chrome import limits, reader
from kernelmark.formats.inputs import read_trace
from kernelmark.model.errors import KernelmarkError
from tests.formats.traces import document, event, recording, saved


def tar():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("trace.json"))
    return packed.getvalue()


NO_TRACES = [
    (b"", "is empty"),
    (b" \n" * 1000, "is empty"),
    (gzip.compress(b""), "is empty"),
    (b"\n<!DOCTYPE html><html>", "HTML"),
    (b'{\n "kernelmark_report": 1}', "the trace that it was made from"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
    (b"PK\x03\x04rest", "zip archive"),
    (gzip.compress(gzip.compress(b"{}")), "compressed twice"),
    (b'{"rocprofiler-sdk-tool":[{"metadata":{}}]}', "rocprofv3"),
    (b"U3w[END]NVIDIA Nsight Systems Stream 2025.3", "QdstrmImporter"),
    (b"NVR\0rest", "Nsight Compute"),
    (b'{"schema": "1.1.1", "pid": 1, "nodes": []}', "execution trace"),
    (tar(), "tar archive"),
    (pickle.dumps({1: []}), "pickle"),
    (b"name,dur\nk,1\n", "is not JSON"),
    (b"[INFO] started\n", "not of trace events"),
    (b"[1, 2]", "not of trace events"),
    (b'[{"a": 1}]', "not of trace events"),
    (b'{"a": 1}', "traceEvents"),
    (b'{"traceEvents": {}}', "traceEvents"),
    (b'{"schemaVersion": 1, "devicePro', "before its first event"),
    (gzip.compress(document([event()]))[:14], "gzip data is cut short"),
    (recording("branches_12")[1].read_bytes(), "is a label file"),
]


@pytest.mark.parametrize(("content", "cause"), NO_TRACES, ids=[cause for _, cause in NO_TRACES])
def test_what_is_no_trace_is_refused_with_its_cause(cli, tmp_path, content, cause):
    path = saved(tmp_path, content)
    done = cli("annotate", path, "-o", tmp_path / "out.json")
    assert done.status == 2
    assert str(path) in done.err
    assert cause in done.err
    assert list(tmp_path.iterdir()) == [path]


def test_a_perfetto_trace_is_refused(cli, tmp_path):
    assert cli("annotate", recording("branches_12")[0], "-o", tmp_path / "t.pftrace").status == 0
    with pytest.raises(KernelmarkError, match="is a Perfetto trace"):
        read_trace(tmp_path / "t.pftrace")


def test_a_folder_and_a_missing_file_are_refused(tmp_path):
    with pytest.raises(KernelmarkError, match="is a folder"):
        read_trace(tmp_path)
    with pytest.raises(KernelmarkError, match="does not exist"):
        read_trace(tmp_path / "none.json")


@pytest.mark.parametrize(
    ("category", "cause"),
    [
        (b"cpu_op", "only the host was recorded. Give torch.profiler the activity"),
        (b"cuda_runtime", "launched nothing"),
        (b"v8", "nothing in it is a kernel"),
    ],
)
def test_a_trace_with_no_gpu_events_says_why(cli, tmp_path, category, cause):
    assert cause in cli("report", saved(tmp_path, document([event(cat=category)]))).err


def nested(depth, extra=b"", key=b"x", cat=b"kernel"):
    return event(args=b'%s"%s": %s1%s, ' % (extra, key, b'{"a":' * depth, b"}" * depth), cat=cat)


@pytest.mark.parametrize("extra", [b"", b'"y": inf, ', b'"y": "%s", ' % (b"]" * 50), b'"y": 1, "y": 2, '])
@pytest.mark.parametrize("output", ["out.json", "out.pftrace"])
def test_nesting_is_read_up_to_the_limit_and_never_overflows_the_stack(cli, tmp_path, extra, output):
    def annotate(depth):
        path = saved(tmp_path, document([nested(depth, extra), *[event()] * 10]))
        return cli("annotate", path, "-o", tmp_path / output, "--force")

    assert "11 GPU events" in annotate(limits.MAX_DEPTH - 2).err
    assert "more than 128 deep" in annotate(100_000).err
    for depth in 200, 600, 900:
        done = annotate(depth)
        assert ("11 GPU events" if done.status == 0 else "more than 128 deep") in done.err


def test_a_value_that_is_kept_may_not_nest_past_the_limit(tmp_path):
    with pytest.raises(KernelmarkError, match="more than 128 deep"):
        read_trace(saved(tmp_path, document([nested(limits.MAX_DEPTH + 1, key=b"Input Dims", cat=b"cpu_op")])))


def test_brackets_in_names_are_no_nesting(tmp_path):
    assert len(read_trace(saved(tmp_path, document([event(b"[{" * 200)] * 3))).gpu) == 3


def test_deep_nesting_in_the_header_is_refused(tmp_path):
    with pytest.raises(KernelmarkError, match="deep"):
        read_trace(saved(tmp_path, b'{"a": ' + b"[" * 100_000))


@pytest.mark.parametrize(
    ("opening", "filler", "cause"),
    [
        (b'{"traceEvents": [{"ph": "X", "name": "', b"a", "an event"),
        (b'{"traceEvents": [{"ph": "X", "args": [', b"1,", "an event"),
        (b'{"traceEvents": [', b"\0", "an event"),
        (b'{"a": "', b"a", 'no "traceEvents"'),
        (b'{"traceEvents": [], "a": [', b"1,", "a header"),
    ],
)
def test_an_endless_value_is_refused_in_bounded_memory(tmp_path, monkeypatch, opening, filler, cause):
    monkeypatch.setattr(limits, "MAX_EVENT_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 1 << 20)
    path = saved(tmp_path, gzip.compress(opening) + gzip.compress(filler * (1 << 20)) * 200)
    tracemalloc.start()
    try:
        with pytest.raises(KernelmarkError, match=f"has {cause} .* 1 MiB"):
            reader.read_trace(path, block_bytes=1 << 17)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("values", [b'"a": [%s1], ' % (b"1," * 2000), b'"a": 1, ' * 2000, b'"a": 1%s' % (b"," * 2000)])
def test_repairing_has_a_limit_of_its_own(tmp_path, monkeypatch, values):
    monkeypatch.setattr(limits, "MAX_REPAIRED_VALUES", 1000)
    with pytest.raises(KernelmarkError, match="damage in an event of more than 1,000 values"):
        read_trace(saved(tmp_path, document([event(args=b'"x": inf, ' + values)])))


def test_an_event_of_several_megabytes_is_read(tmp_path):
    trace = read_trace(saved(tmp_path, document([event(b"a" * (5 << 20)), event(at=1)])))
    assert (len(trace.gpu), trace.warnings) == (2, [])
