"""Labels that PyTorch put into a trace.

Its CUPTI collector writes them as JSON text under "annotation". Its joiner and its inline export splice them into the
args, every value as a string, where only that and a list of the profiler's own strings tell them apart.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from kernelmark.formats.chrome.repair import loads
from kernelmark.model.labelled import Label
from kernelmark.model.text import scope_name, whole_number

INLINE_FLAG = "cudaGraphInlineAnnotated"

_PROFILER_STRINGS = frozenset(
    {"kind", "copy kind", "src kind", "dst kind", "memory kind", "Trace name", "memory bandwidth (GB/s)"}
)
_STREAMS = ("stream", "original_stream", "annotated_stream")
_NAME_KEYS = ("name", "str")
_FIRST_LANE = 60
"""PyTorch numbers its lanes from here. The joiner leaves no other sign that a stream is a lane."""
_DEFAULT_STREAM = 7
"""Where PyTorch's export puts the graph work that asks for no lane."""
_MAX_BRACKETS = 64
"""Text with more brackets is not decoded, which bounds how deep an annotation can nest."""


class EventLabel(NamedTuple):
    """What PyTorch's args on one event say."""

    label: Label | None
    hardware_stream: int | None
    """Where the event ran, if PyTorch moved it and said so."""


def annotation_args(args: dict[str, msgspec.Raw]) -> bytes:
    """Pick those args of a graph's event that may be an annotation, as JSON. Eager work has none."""
    if bytes(args.get("graph node id", b"0")) == b"0" and bytes(args.get("graph id", b"0")) == b"0":
        return b""
    kept = {
        key: value
        for key, value in args.items()
        if key in _STREAMS or key == "annotation" or (memoryview(value)[0] == ord('"') and key not in _PROFILER_STRINGS)
    }
    return msgspec.json.encode(kept)


def interpret(text: bytes, *, inline: bool) -> EventLabel:
    """Make a label of the result of `annotation_args`. `inline` says that the header has INLINE_FLAG."""
    fields: dict[str, Any] = loads(text)
    stream, original, lane = (whole_number(fields.pop(key, None)) for key in _STREAMS)
    joined = not inline and "annotation" not in fields
    for annotation in _annotations(fields.pop("annotation", None)):
        fields.update(annotation if isinstance(annotation, dict) else {"name": annotation})
    if "stream" in fields:
        lane = whole_number(fields.pop("stream"))
    elif (original is not None and stream != _DEFAULT_STREAM) or (
        joined and fields and stream is not None and stream >= _FIRST_LANE
    ):
        lane = stream
    names = [fields.pop(key) for key in _NAME_KEYS if key in fields]
    path = (scope_name(str(names[0])),) if names and names[0] not in ("", None) else ()
    if not path and not fields and lane is None:
        return EventLabel(None, original)
    return EventLabel(Label(path, fields, lane, scopes=(-1,) * len(path)), original)


def _annotations(value: object) -> list[Any]:
    """Return the value of "annotation" as a list, whether it is one annotation, several, or their JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")) and value.count("[") + value.count("{") < _MAX_BRACKETS:
        try:
            value = msgspec.json.decode(value)
        except msgspec.DecodeError:
            return [value]
    return [] if value is None else value if isinstance(value, list) else [value]
