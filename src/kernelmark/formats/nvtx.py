"""What the text of an NVTX range means. PyTorch and XLA pack an op's details into it."""

from __future__ import annotations

import contextlib
import re
from typing import NamedTuple

import msgspec

from kernelmark.formats.kineto import op_kind
from kernelmark.model import fields, xla
from kernelmark.model.kinds import RangeKind, annotation_kind, step_kind
from kernelmark.model.labels import Fields

_TORCH_DETAILS = re.compile(r", (?:(?:stashed )?seq|op_id|sizes) = ")
_TORCH_SEQUENCE = re.compile(r"seq = (\d{1,18})\b")
_TORCH_SIZES = re.compile(r"sizes = (\[(?:[\d, ]|\[(?:[\d, ]|\[[\d, ]*\])*\])*\])")
_XLA = re.compile(r"(Thunk|Xla\w+):#(.*)#", re.DOTALL)
_XLA_KEY = re.compile(r"(?:^|,)(\w+)=")


class NvtxRange(NamedTuple):
    """What the text of one range says. `sequence` is autograd's number, or -1."""

    kind: RangeKind
    name: str
    fields: Fields
    sequence: int = -1


def parse_range(text: str) -> NvtxRange:
    """Read a range's kind, name and fields from its text, as XLA or `emit_nvtx` writes it, or else as a plain name."""
    if match := _XLA.fullmatch(text):
        pieces = _XLA_KEY.split(match[2])
        return _from_xla(match[1], dict(zip(pieces[1::2], pieces[2::2], strict=True)))
    if match := _TORCH_DETAILS.search(text):
        return _from_torch(text[: match.start()], text[match.start() :])
    return _annotation(text)


def _annotation(name: str) -> NvtxRange:
    step = step_kind(name)
    return NvtxRange(annotation_kind(name), name, {fields.STEP_KIND: step} if step else {})


def _from_xla(title: str, details: dict[str, str]) -> NvtxRange:
    if title == "XlaModule":
        return NvtxRange(RangeKind.ANNOTATION, xla.function_name(details.get("hlo_module", title)), {})
    if title != "Thunk":
        return NvtxRange(RangeKind.INTERNAL, title, {})
    instruction = details.get("hlo_op", title)
    known = xla.op_fields(details.get("name", ""), whole=False)
    return NvtxRange(RangeKind.FUNCTION, xla.instruction_kind(instruction), known | {xla.HLO_OP: instruction})


def _from_torch(name: str, details: str) -> NvtxRange:
    """Read a range of `emit_nvtx`, which spells ops and `record_function` alike.

    Only autograd's ranges have sequence numbers."""
    kind, sequence = op_kind(name), _TORCH_SEQUENCE.search(details)
    if kind == RangeKind.STEP or (kind == RangeKind.FUNCTION and not sequence and not name.startswith("triton")):
        return _annotation(name)
    known = {}
    if sizes := _TORCH_SIZES.search(details):
        with contextlib.suppress(msgspec.DecodeError):
            known[fields.SHAPES] = msgspec.json.decode(sizes[1])
    return NvtxRange(kind, name, known, int(sequence[1]) if sequence else -1)
