import json
import random

import pytest

from kernelmark.formats.chrome.reader import read_trace
from tests.formats.traces import annotated, document, event, gpu_events, kernel_names, saved, totals
from tests.support.timelines import iter_events

NAMES = {
    rb"pkg\core\__main__.py(9): f": r"pkg\core\__main__.py(9): f",
    rb"C:\users\new\train.py": r"C:\users\new\train.py",
    b"C:\\code\\": "C:\\code\\",
    b"\xff(\xe2f": "\ufffd(\ufffdf",
    b"first\nsecond\tthird\x01": "first\nsecond\tthird\x01",
    b'{"mode": "fast"}(3): f': '{"mode": "fast"}(3): f',
    b'{"a": "b", "c": "d"}': '{"a": "b", "c": "d"}',
    b'{"a": {"name": "b"}, "c": ["d", "e"]} f': '{"a": {"name": "b"}, "c": ["d", "e"]} f',
    b'say "hi"': 'say "hi"',
    b'5" disk': '5" disk',
    b'"': '"',
    b'f("a", "b")': 'f("a", "b")',
    rb"half \ud83d pair": "half \ufffd pair",
    b'both \\" and " quotes': 'both " and " quotes',
}
ARGS = {
    b'"x": inf, ': "inf",
    b'"x": -nan, ': "-nan",
    b'"x": NaN, ': "NaN",
    b'"x": [1, -Infinity, -nan(ind)], ': [1, "-Infinity", "-nan(ind)"],
    b'"x": , ': None,
    b'"x": 0x1f, ': "0x1f",
    b'"x": [1, 2,], ': [1, 2],
    b'"x": 1,, ': 1,
    b'"x": 1 ': 1,
    b'"x": "["a", "b"]", ': '["a", "b"]',
    b'"x": ["no "id" set", "ok"], ': ['no "id" set', "ok"],
    b'"x": {"y": "a\\b\\c"}, ': {"y": "a\\b\\c"},
}
LOOKALIKE = b'"x": [{"ph": "X"}, {"ph": "X", "cat": "kernel"}], "y": "},{\\"ph\\": \\"X\\"}], \\"traceEvents\\": [", '


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("damaged", NAMES)
def test_a_pasted_name_is_recovered(tmp_path, damaged, position):
    names = [damaged if n == position else b"k" for n in range(3)]
    path = saved(tmp_path, document([event(name, n) for n, name in enumerate(names)]))
    for block_bytes in 1, 53, 1 << 20:
        trace = read_trace(path, block_bytes=block_bytes)
        assert kernel_names(trace) == [NAMES.get(name, "k") for name in names]
        assert (len(trace.warnings), trace.partial, totals(trace)["sum_ns"]) == (1, False, 7500)


@pytest.mark.parametrize("damaged", ARGS)
def test_a_damaged_arg_is_repaired_and_the_others_survive(tmp_path, damaged):
    path = saved(tmp_path, document([event(), event(at=1, args=damaged), event(at=2)]))
    sound, repaired, _ = gpu_events(annotated(path, tmp_path / "out.json"))
    assert repaired["args"] == {**sound["args"], "x": ARGS[damaged]}


def test_damage_anywhere_gives_one_result_at_any_piece_size(tmp_path):
    chance = random.Random(1)
    names = [chance.choice([*NAMES, *[b"k"] * 20]) for _ in range(120)]
    args = [chance.choice([*ARGS, LOOKALIKE, LOOKALIKE, *[b""] * 20]) for _ in names]
    path = saved(
        tmp_path, document([event(*pair[:1], n, pair[1]) for n, pair in enumerate(zip(names, args, strict=True))])
    )
    whole = read_trace(path)
    assert kernel_names(whole) == [NAMES.get(name, "k") for name in names]
    for block_bytes in 61, 199, 256, 1000, 4097:
        trace = read_trace(path, block_bytes=block_bytes)
        assert (totals(trace), trace.warnings, kernel_names(trace)) == (
            totals(whole),
            whole.warnings,
            kernel_names(whole),
        )
        assert [(e.name, json.loads(e.args)) for e in iter_events(trace)] == [
            (e.name, json.loads(e.args)) for e in iter_events(whole)
        ]


def test_repairs_are_counted_in_one_warning(tmp_path):
    events = [event(args=b'"a": inf, "b": nan, '), event(b"a\nb", 1), event(at=2, args=b'"a": , ')]
    path = saved(tmp_path, document(events, before=b' "note": "a "b" c",'))
    assert read_trace(path).warnings == [
        f"{path} is not valid JSON, and was read with 5 repairs: 1 string with unescaped quotes, "
        "1 string with control characters, 2 bare words such as inf or nan, 1 missing value."
    ]


@pytest.mark.parametrize("block_bytes", [50, 1 << 20])
def test_a_file_cut_at_any_byte_gives_its_whole_events(tmp_path, block_bytes):
    events = [event(), event(b'a "b"', 1, b'"x": inf, '), event(at=2)]
    content = document(events, after=b', "traceName": "t"')
    ends = [content.index(text) + len(text) for text in events]
    for size in range(content.index(b"[") + 1, len(content) - 1, 1 if block_bytes > 50 else 7):
        trace = read_trace(saved(tmp_path, content[:size]), block_bytes=block_bytes)
        assert len(trace.gpu) == sum(end <= size for end in ends), size
        assert trace.partial == (size <= content.rindex(b"]")), size
        assert trace.warnings, size


@pytest.mark.parametrize("junk", [b"null", b"\0" * 300, b'{"ph": "X", "cat": "kernel", "name": "lo', b"{{{", b"[1, 2]"])
@pytest.mark.parametrize("block_bytes", [40, 1 << 20])
def test_an_unreadable_stretch_costs_only_itself(tmp_path, junk, block_bytes):
    content = document([event(b"a"), junk, event(b"b", 1), event(b"c", 2)], after=b', "traceName": "t"')
    trace = read_trace(saved(tmp_path, content), block_bytes=block_bytes)
    assert (kernel_names(trace), trace.header["traceName"], trace.partial) == (["a", "b", "c"], "t", True)
    assert "1 unreadable stretch left out" in trace.warnings[0]


def test_an_unreadable_last_event_does_not_take_the_trailer_with_it(tmp_path):
    trace = read_trace(saved(tmp_path, document([event(b"a"), b'{"ph": "X", 12}'], after=b', "traceName": "t"')))
    assert (kernel_names(trace), trace.header["traceName"]) == (["a"], "t")


@pytest.mark.parametrize("between", [b"\n", b",,\n"])
def test_commas_between_events_may_be_wrong(tmp_path, between):
    trace = read_trace(saved(tmp_path, document([event(b"a") + between + event(b"b", 1) + b","])))
    assert (kernel_names(trace), trace.partial) == (["a", "b"], False)


@pytest.mark.parametrize(
    "header", [b'"a": {"b": [1, 2,', b'"a": unquoted words,', b'"a": ,', b'"a": "C:\\x",', b'"a": "open,', b"junk"]
)
def test_no_damage_to_the_header_hides_the_events(tmp_path, header):
    path = saved(tmp_path, document([event(b"a"), event(b"b", 1)], before=header, after=b', "traceName": "t"'))
    for block_bytes in 9, 1 << 20:
        trace = read_trace(path, block_bytes=block_bytes)
        assert (kernel_names(trace), trace.partial, len(trace.warnings)) == (["a", "b"], False, 1)
        assert (trace.header["schemaVersion"], trace.header["traceName"]) == (1, "t")


def test_lookalikes_in_the_header_and_trailer_are_no_events(tmp_path):
    decoy = b'{"traceEvents": [%s, %s]}' % (event(b"decoy"), event(b"decoy"))
    path = saved(tmp_path, document([event(b"a", args=LOOKALIKE)], b'"x": %s,' % decoy, b', "y": %s' % decoy))
    for block_bytes in 500, 1 << 20:
        trace = read_trace(path, block_bytes=block_bytes)
        assert (kernel_names(trace), trace.warnings) == (["a"], [])
        assert trace.header["x"] == trace.header["y"] == json.loads(decoy)
