import codecs
import gzip
import os
import pickle
import struct
import subprocess
import sys

import pytest
import zstandard

from kernelmark.formats.chrome.reader import read_trace
from kernelmark.formats.stream import open_stream, read_bytes
from kernelmark.model.errors import KernelmarkError
from tests.formats.traces import annotated, document, event, recording, saved, strict

TEXT = '{"name": "größe 😀", "n": [%s]}' % ", ".join(map(str, range(200)))  # noqa: UP031
DATA = TEXT.encode()
SPELLINGS = {
    "plain": DATA,
    "bom": codecs.BOM_UTF8 + DATA,
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be with a mark": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16-le": TEXT.encode("utf-16-le"),
    "utf-16-be": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(DATA),
    "gzip members": gzip.compress(DATA[:12]) + gzip.compress(b"") + gzip.compress(DATA[12:]),
    "gzip padded": gzip.compress(DATA) + bytes(100),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    "zstd": zstandard.compress(DATA),
    "zstd frames": zstandard.compress(DATA[:12]) + zstandard.compress(DATA[12:]),
    "zstd after a skippable frame": struct.pack("<III", 0x184D2A50, 4, 0) + zstandard.compress(DATA),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("block_bytes", [1, 7, 1 << 20])
def test_content_decides_the_format(tmp_path, spelling, block_bytes):
    with open_stream(saved(tmp_path, SPELLINGS[spelling], "x.txt"), block_bytes) as stream:
        assert b"".join(stream) == DATA
    assert stream.fault is None


def test_binary_content_is_left_alone(tmp_path):
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        content = pickle.dumps({1 << 33: [{"name": "é"}]}, protocol)
        assert read_bytes(saved(tmp_path, gzip.compress(content))) == content


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_blocks_stay_small_however_well_the_file_packs(tmp_path, pack):
    path = saved(tmp_path, pack(b" " * (8 << 20)))
    with open_stream(path, 1 << 16) as stream:
        assert max(map(len, stream)) <= 1 << 16
    with pytest.raises(KernelmarkError, match="limit of 1 MiB"):
        read_bytes(path, limit=1 << 20)


def test_a_whole_file_must_unpack_whole(tmp_path):
    with pytest.raises(KernelmarkError, match="cut short"):
        read_bytes(saved(tmp_path, gzip.compress(DATA)[:-20]))


def test_a_wrong_checksum_is_reported(tmp_path):
    packed = bytearray(gzip.compress(document([event(at=n) for n in range(50)])))
    packed[-6] ^= 1
    trace = read_trace(saved(tmp_path, bytes(packed)), block_bytes=1000)
    assert trace.partial
    assert "gzip data is corrupt" in trace.warnings[0]


def test_a_cut_zstd_file_gives_its_whole_events(tmp_path):
    packed = zstandard.compress(document([event(os.urandom(40).hex().encode(), n) for n in range(2000)]))
    trace = read_trace(saved(tmp_path, packed[: len(packed) * 3 // 4]))
    assert trace.partial
    assert 1000 < len(trace.gpu) < 2000


@pytest.mark.parametrize("command", ["diff", "report -j 2"])
def test_one_pipe_of_labels_serves_several_traces(command):
    script = f'"$0" -m kernelmark {command} <(cat "$1") <(cat "$1") -a <(cat "$2") --format json'
    done = subprocess.run(["bash", "-c", script, sys.executable, *recording("twin_branches")], capture_output=True)
    assert (done.returncode, b"layer0" in done.stdout, b"empty" in done.stderr) == (0, True, False), done.stderr


def test_a_trace_and_its_labels_may_be_pipes(tmp_path):
    trace, labels = recording("branches_12")
    (temporary := tmp_path / "temporary").mkdir()
    script = '"$0" -m kernelmark annotate <(cat "$1") -a <(gunzip < "$2") -o "$3"'
    arguments = sys.executable, trace, labels, tmp_path / "piped.json"
    done = subprocess.run(["bash", "-c", script, *arguments], env=os.environ | {"TMPDIR": str(temporary)})
    assert done.returncode == 0
    assert strict(read_bytes(tmp_path / "piped.json")) == annotated(trace, tmp_path / "direct.json", labels)
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("damage", ["cut short", "corrupt"])
def test_a_large_damaged_gzip_file_gives_all_but_one_read(tmp_path, damage):
    content = os.urandom(5 << 20).hex().encode()
    packed = gzip.compress(content, 1)
    packed = packed[:-8] if damage == "cut short" else packed[:-8] + bytes(8)
    with open_stream(saved(tmp_path, packed)) as stream:
        found = b"".join(stream)
    assert content.startswith(found)
    assert (len(content) - len(found) <= 1 << 15, stream.fault) == (True, f"its gzip data is {damage}")
