"""The parts of a trace event that are read, in each spelling that profilers have used."""

from __future__ import annotations

import enum
from typing import TypeVar

import msgspec

from kernelmark.formats.kineto import ACTIVITY
from kernelmark.model.fields import COLLECTIVE

OWN_ARG = "kernelmark"
"""In the args of each event that kernelmark changed or added."""
ADDED_ARG = "kernelmark_args"
"""The keys that kernelmark added to an event, where the event's own made them differ from its entry's."""
OWN_CATEGORY = "kernelmark"
"""The categories of the spans that kernelmark draws begin with this."""

GPU_TYPES = {
    "kernel": "kernel",
    "gpu_memcpy": "memcpy",
    "memcpy": "memcpy",
    "gpu_memset": "memset",
    "memset": "memset",
}
"""By category, in lower case."""
RANGE_CATEGORIES = {"cpu_op", "operator", "user_annotation", "python_function", ACTIVITY}


class Role(enum.IntEnum):
    """What an event of the file is to kernelmark. Readers keep one byte of this for each event."""

    OTHER = 0
    GPU = 1
    CALL = 2
    RANGE = 3
    FRAME = 4
    """A Python frame."""
    SLICE = 5
    """Any other event with a duration."""
    ARROW = 6
    """An end of a flow arrow, at the time and on the track of the event just before it."""
    LOOSE_ARROW = 7
    """An end of a flow arrow that lies elsewhere in the file."""
    METADATA = 8
    OWN = 9
    """A span or a title from an earlier labelling, which no output repeats."""


def role_of(phase: str, category: str) -> Role:
    """Tell an event's role from its phase and category."""
    category = category.lower()
    if phase == "M":
        # An event that has no time is written as metadata, which viewers do not draw.
        role = role_of("X", category)
        return role if role in (Role.GPU, Role.CALL, Role.RANGE) else Role.METADATA
    if phase in ("s", "t", "f"):
        return Role.ARROW
    if phase != "X":
        return Role.OWN if phase == "C" and category.startswith(OWN_CATEGORY) else Role.OTHER
    if category in GPU_TYPES:
        return Role.GPU
    if category.endswith(("runtime", "driver")):
        return Role.CALL
    if category in RANGE_CATEGORIES:
        return Role.FRAME if category == "python_function" else Role.RANGE
    return Role.OWN if category.startswith(OWN_CATEGORY) else Role.SLICE


Scalar = int | float | str | None
Dims = tuple[int | float, ...] | str | int | None
NULL = msgspec.Raw(b"null")
ABSENT = msgspec.Raw()
"""Has no length, and so is false."""


class Args(msgspec.Struct, gc=False, frozen=True):
    """The args that are read. msgspec skips all others without decoding them."""

    external_id: Scalar = msgspec.field(default=None, name="External id")
    device: Scalar = None
    stream: Scalar = None
    correlation: Scalar = -1
    grid: Dims = None
    block: Dims = None
    bytes: Scalar = None
    graph_id: Scalar = msgspec.field(default=-1, name="graph id")
    node_id: Scalar = msgspec.field(default=-1, name="graph node id")
    sequence: Scalar = msgspec.field(default=-1, name="Sequence number")
    input_type: msgspec.Raw = msgspec.field(default=NULL, name="Input type")
    input_dims: msgspec.Raw = msgspec.field(default=NULL, name="Input Dims")
    old_input_dims: msgspec.Raw = msgspec.field(default=NULL, name="Input dims")
    input_strides: msgspec.Raw = msgspec.field(default=NULL, name="Input Strides")
    input_values: msgspec.Raw = msgspec.field(default=NULL, name="Concrete Inputs")
    kernel: Scalar = None
    size: Scalar = None
    own: Scalar = msgspec.field(default=-1, name=OWN_ARG)
    # Any of these is a reason to read all of a GPU event's args.
    collective: msgspec.Raw = msgspec.field(default=ABSENT, name=COLLECTIVE)
    annotation: msgspec.Raw = ABSENT
    name: msgspec.Raw = ABSENT
    old_name: msgspec.Raw = msgspec.field(default=ABSENT, name="str")


class Head(msgspec.Struct, gc=False):
    """The keys of an event besides its args. Times stay text, so that no float rounds them."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: Scalar = 0
    tid: Scalar = 0
    ts: msgspec.Raw = NULL
    dur: msgspec.Raw = NULL


class Event(Head, gc=False):
    """The keys of an event that the reader looks at. The decoder skips the others."""

    args: Args = Args()


decode_events = msgspec.json.Decoder(list[Event]).decode
split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_event = msgspec.json.Decoder(Event).decode
_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def decode_odd_event(text: bytes) -> Event:
    """Decode one event leniently: a value of a type that no profiler writes there counts as absent."""
    try:
        return _decode_event(text)
    except msgspec.ValidationError:
        members = split_object(text)
        args = members.pop("args", NULL)
        event = what_fits(members, Event)
        if bytes(args).startswith(b"{"):
            event.args = what_fits(split_object(args), Args)
        return event


def what_fits(members: dict[str, msgspec.Raw], struct: type[_Struct]) -> _Struct:
    """Decode a struct from those members whose values have the right type."""
    fitting = {}
    for key in members.keys() & set(struct.__struct_encode_fields__):
        try:
            msgspec.json.decode(msgspec.json.encode({key: members[key]}), type=struct)
        except msgspec.ValidationError:
            continue
        fitting[key] = members[key]
    return msgspec.json.decode(msgspec.json.encode(fitting), type=struct)
