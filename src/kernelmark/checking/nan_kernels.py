"""The two kernels of the NaN check. `SCAN` looks through some tensors, and `VERDICT` judges the replay at its end.

A *check* is one tensor that is scanned. Its *code* is what the scan found: 0, `INFINITE`, or the bitwise complement of
the offset of its first NaN, so that an atomic maximum keeps the earliest. Its *streak* is the number of replays in a
row in which it had a NaN that counts. `record/nan_words.py` describes the *record*, which the collector reads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelmark.checking.accesses import Tensor
from kernelmark.probes.kernels import Place, Probe, ProbeKernel
from kernelmark.record.nan_words import ENTRY, INFINITE, CheckWord, Header

WORD = 8
EXPONENTS = {
    "float16": 0x7C00_7C00_7C00_7C00,
    "bfloat16": 0x7F80_7F80_7F80_7F80,
    "float32": 0x7F80_0000_7F80_0000,
    "float64": 0x7FF0_0000_0000_0000,
}
"""The exponent bits in a word of each type. They are all set in an infinity and in a NaN."""

MOST_TENSORS = 8
"""In one launch. They are passed as arguments, since a table in memory would cost each launch one more load."""
_THREADS, _LOADS, _LOAD_BYTES = 256, 4, 16
"""Each thread makes several of the widest loads before it looks at any, so that their latencies overlap."""
_BLOCK_BYTES = _THREADS * _LOADS * _LOAD_BYTES
_NO_BLOCK = 2**32 - 1
"""The first block of a tensor that is left out. No grid reaches it."""

STATE_WORDS, STATE_WORDS_PER_CHECK = 2, 2
"""In GPU memory a graph has its count of replays and whether one has failed. Each check has its code and its streak."""


class Rows(NamedTuple):
    """How a tensor's elements lie: `width` bytes at every `pitch` bytes. Both are 0 where there are no gaps."""

    pitch: int
    width: int


def rows_of(tensor: Tensor) -> Rows | None:
    """Describe the gaps in a tensor. None if the scan cannot read it, because of its type or of gaps at several
    levels."""
    if tensor.dtype not in EXPONENTS or tensor.end == tensor.address:
        return None
    rows, covered = Rows(0, 0), 1
    for stride, size in sorted(zip(tensor.strides, tensor.shape, strict=True)):
        if size == 1 or stride == 0:
            continue
        if stride < covered or (stride > covered and rows.pitch):
            return None
        if stride > covered:
            rows = Rows(stride * tensor.item_bytes, covered * tensor.item_bytes)
        covered = stride * size
    return rows


_TENSOR_PARAMETERS = "first_block", "start", "end", "item_bytes", "exponents", "pitch", "width", "code"


def _for_each(count: int, lines: str, joint: str = "") -> str:
    """Repeat some lines of PTX, with the number of each repeat in the place of "#"."""
    return joint.join(lines.replace("#", str(index)) for index in range(count))


def _scan_kernel(name: str, target: str, first_lines: str, overlapping: ProbeKernel | None = None) -> ProbeKernel:
    """Write the scan in PTX. It tests 64 bits at a time for a full exponent, and only then looks at single elements."""
    parameters = _for_each(MOST_TENSORS, ", ".join(f".param .u64 {each}_#" for each in _TENSOR_PARAMETERS), ",\n")
    choose_tensor = "  ld.param.u64 %x, [first_block_#];\n  setp.ge.u64 %p, %block, %x;\n" + "".join(
        f"  @%p ld.param.u64 %{each}, [{each}_#];\n" for each in _TENSOR_PARAMETERS
    )
    load = f"""
  mad.wide.u32 %at, #, {_THREADS * _LOAD_BYTES}, %mine;
  setp.lt.u64 %p, %at, %end;
  mov.u64 %low#, 0;
  mov.u64 %high#, 0;
  @%p ld.global.cg.v2.u64 {{%low#, %high#}}, [%at];"""
    test = """
  and.b64 %x, %low#, %exponents;
  add.u64 %x, %x, %one;
  or.b64 %carries, %carries, %x;
  and.b64 %x, %high#, %exponents;
  add.u64 %x, %x, %one;
  or.b64 %carries, %carries, %x;"""
    ptx = f"""
{target}
.address_size 64
.visible .entry {name}({parameters}) {{
  .reg .pred %p;
  .reg .u32 %r, %shift;
  .reg .u64 {", ".join(f"%{each}" for each in _TENSOR_PARAMETERS)}, %low<{_LOADS}>, %high<{_LOADS}>;
  .reg .u64 %block, %mine, %at, %x, %one, %carries, %magnitude, %infinity, %offset, %found;
{first_lines}
  // Each tensor has a range of blocks.
  cvt.u64.u32 %block, %ctaid.x;
{_for_each(MOST_TENSORS, choose_tensor)}
  // Loads are aligned, so they may take in a few bytes beside the tensor, but never another page.
  and.b64 %mine, %start, -{_LOAD_BYTES};
  sub.u64 %x, %block, %first_block;
  mad.lo.u64 %mine, %x, {_BLOCK_BYTES}, %mine;
  mov.u32 %r, %tid.x;
  mad.wide.u32 %mine, %r, {_LOAD_BYTES}, %mine;
{_for_each(_LOADS, load)}

  // Adding one to an exponent carries into the sign bit only if all its bits were set.
  shl.b64 %one, %exponents, 1;
  not.b64 %one, %one;
  and.b64 %one, %one, %exponents;
  mov.u64 %carries, 0;
{_for_each(_LOADS, test)}
  add.u64 %x, %exponents, %one;
  and.b64 %carries, %carries, %x;
  setp.eq.u64 %p, %carries, 0;
  @%p ret;

  // Something is not finite. Go through this thread's elements one by one, up to its first NaN.
  cvt.u32.u64 %r, %item_bytes;
  mad.lo.s32 %shift, %r, -8, 65;
  shr.u64 %magnitude, -1, %shift;
  and.b64 %infinity, %exponents, %magnitude;
  mov.u64 %found, 0;
  mov.u64 %at, %mine;
element:
  setp.ge.u64 %p, %at, %end;
  @%p bra report;
  setp.lt.u64 %p, %at, %start;
  @%p bra next;
  sub.u64 %offset, %at, %start;
  setp.eq.u64 %p, %pitch, 0;
  @%p bra examine;
  rem.u64 %x, %offset, %pitch;
  setp.ge.u64 %p, %x, %width;
  @%p bra next;
examine:
  and.b64 %x, %at, -8;
  ld.global.cg.u64 %x, [%x];
  cvt.u32.u64 %shift, %at;
  and.b32 %shift, %shift, 7;
  shl.b32 %shift, %shift, 3;
  shr.u64 %x, %x, %shift;
  and.b64 %x, %x, %magnitude;
  setp.eq.u64 %p, %x, %infinity;
  @%p mov.u64 %found, {INFINITE};
  setp.gt.u64 %p, %x, %infinity;
  @%p not.b64 %found, %offset;
  @%p bra report;
next:
  add.u64 %at, %at, %item_bytes;
  and.b64 %x, %at, {_LOAD_BYTES - 1};
  setp.eq.u64 %p, %x, 0;
  @%p add.u64 %at, %at, {(_THREADS - 1) * _LOAD_BYTES};
  sub.u64 %x, %at, %mine;
  setp.lt.u64 %p, %x, {_BLOCK_BYTES};
  @%p bra element;
report:
  // Most threads of a mask, or of a tensor that is all NaN, have nothing to add.
  ld.global.cg.u64 %x, [%code];
  setp.gt.u64 %p, %found, %x;
  @%p red.global.max.u64 [%code], %found;
  ret;
}}
"""
    return ProbeKernel(name.encode(), ptx.encode(), "Q" * len(_TENSOR_PARAMETERS) * MOST_TENSORS, overlapping)


SCAN = _scan_kernel(
    "kernelmark_nan_scan",
    ".version 7.0\n.target sm_60",
    "",
    _scan_kernel(
        "kernelmark_nan_scan_overlapping",
        ".version 7.8\n.target sm_90",
        # The next kernel may overwrite the tensors, so it is not let in before this one ends.
        "  griddepcontrol.wait;",
    ),
)


def code_address(state: int, check: int) -> int:
    """Return where a check's code lies, given the address of its graph's state in GPU memory."""
    return state + WORD * (STATE_WORDS + STATE_WORDS_PER_CHECK * check)


def scan(place: Place, tensors: Sequence[tuple[Tensor, int]]) -> Probe:
    """Make the probe that looks through some tensors. Each comes with the address of its code."""
    arguments: list[int] = []
    blocks = 0
    for tensor, code in tensors:
        rows = rows_of(tensor)
        assert rows is not None
        arguments += blocks, tensor.address, tensor.end, tensor.item_bytes, EXPONENTS[tensor.dtype], *rows, code
        blocks += math.ceil((tensor.end - tensor.address + tensor.address % _LOAD_BYTES) / _BLOCK_BYTES)
    arguments += [_NO_BLOCK] * (len(SCAN.parameters) - len(arguments))
    return Probe(SCAN, place, tuple(arguments), blocks, _THREADS)


def _for_each_check(label: str, body: str) -> str:
    """Write a loop in PTX in which the threads share out the checks. The body may jump to `{label}_next`."""
    return f"""
  mov.u32 %check, %tid.x;
{label}:
  setp.ge.u32 %p, %check, %count;
  @%p bra {label}_done;
  mad.wide.u32 %own, %check, {WORD * STATE_WORDS_PER_CHECK}, %state;
  add.u64 %own, %own, {WORD * STATE_WORDS};
  mad.wide.u32 %words, %check, {WORD * len(CheckWord)}, %record;
  add.u64 %words, %words, {WORD * len(Header)};
  ld.global.v2.u64 {{%code, %streak}}, [%own];
{body}
{label}_next:
  add.u32 %check, %check, {_THREADS};
  bra {label};
{label}_done:"""


_SURVEY = f"""
  or.b64 %x, %code, %streak;
  setp.ne.or.u64 %any, %x, 0, %any;
  setp.le.u64 %p, %code, {INFINITE};
  @%p bra survey_next;
  ld.volatile.u64 %x, [%words + {WORD * CheckWord.PATIENCE}];
  setp.eq.or.s64 %nan_input, %x, {ENTRY}, %nan_input;"""

_JUDGE = f"""
  add.u64 %streak, %streak, 1;
  st.global.u64 [%own + {WORD}], 0;
  setp.le.u64 %p, %code, {INFINITE};
  @%p bra judge_next;
  @!%nan_input ld.volatile.u64 %x, [%words + {WORD * CheckWord.REAL_BYTES}];
  @%nan_input ld.volatile.u64 %x, [%words + {WORD * CheckWord.REAL_BYTES_IF_NAN_INPUT}];
  not.b64 %code, %code;
  setp.ge.u64 %p, %code, %x;
  @%p bra judge_next;
  st.global.u64 [%own + {WORD}], %streak;
  ld.volatile.u64 %x, [%words + {WORD * CheckWord.PATIENCE}];
  setp.ge.or.u64 %failed, %streak, %x, %failed;"""

_SAVE = f"""
  @%failed st.volatile.u64 [%words + {WORD * CheckWord.CODE}], %code;
  @%failed st.volatile.u64 [%words + {WORD * CheckWord.STREAK}], %streak;
  st.global.u64 [%own], 0;"""

VERDICT = ProbeKernel(
    b"kernelmark_nan_verdict",
    f"""
.version 7.0
.target sm_60
.address_size 64
.visible .entry kernelmark_nan_verdict(.param .u64 state, .param .u64 record, .param .u32 count) {{
  .reg .pred %p, %is_first, %any, %nan_input, %failed;
  .reg .u32 %check, %count;
  .reg .u64 %state, %record, %replay, %has_failed, %own, %words, %code, %streak, %x;
  ld.param.u64 %state, [state];
  ld.param.u64 %record, [record];
  ld.param.u32 %count, [count];
  mov.u32 %check, %tid.x;
  setp.eq.u32 %is_first, %check, 0;
  mov.pred %any, 0;
  mov.pred %nan_input, 0;
  mov.pred %failed, 0;
  ld.global.v2.u64 {{%replay, %has_failed}}, [%state];

  // The record lies in host memory, so a clean replay must not touch it.
{_for_each_check("survey", _SURVEY)}
  bar.red.or.pred %any, 0, %any;
  add.u64 %replay, %replay, 1;
  @%is_first st.global.u64 [%state], %replay;
  setp.eq.and.u64 %any, %has_failed, 0, %any;
  @!%any ret;
  bar.red.or.pred %nan_input, 0, %nan_input;

  // An output that is no result has no real bytes.
{_for_each_check("judge", _JUDGE)}
  bar.red.or.pred %failed, 0, %failed;
{_for_each_check("save", _SAVE)}
  @!%failed ret;
  membar.sys;
  bar.sync 0;
  @!%is_first ret;
  st.global.u64 [%state + {WORD}], 1;
  st.volatile.u64 [%record + {WORD * Header.REPLAY}], %replay;
  selp.u64 %x, 1, 0, %nan_input;
  st.volatile.u64 [%record + {WORD * Header.HAD_NAN_INPUT}], %x;
  membar.sys;
  mov.u64 %x, %globaltimer;
  st.volatile.u64 [%record + {WORD * Header.FOUND_AT}], %x;
  ret;
}}
""".encode(),
    "QQI",
)


def verdict(place: Place, state: int, record: int, checks: int) -> Probe:
    """Make the probe that saves the codes of the first replay whose result has a NaN, and clears those of others."""
    return Probe(VERDICT, place, (state, record, checks), threads=_THREADS)
