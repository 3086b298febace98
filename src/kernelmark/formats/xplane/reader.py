"""An .xplane.pb: a plane of events for each device and for the host, and the compiled modules."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

from kernelmark.formats.inputs import Input
from kernelmark.formats.stream import read_bytes
from kernelmark.formats.xplane.events import Program, XlaProfile
from kernelmark.formats.xplane.hlo import HloModule
from kernelmark.formats.xplane.messages import DecodeError, parse, text
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.progress import Progress, silent
from kernelmark.model.trace import SourceFile, Trace

_MAX_BYTES = 2 << 30
"""No protocol buffer is larger."""
_GPU_PLANE = re.compile(r"/device:GPU:(\d{1,6})")
_DEVICE_PROPERTIES = {
    "gpu_device_name": "name",
    "memory_size": "totalGlobalMem",
    "core_count": "numSms",
    "compute_cap_major": "computeMajor",
    "compute_cap_minor": "computeMinor",
}


def read_trace(file: Input, *, progress: Progress = silent) -> Trace:
    """Read an .xplane.pb. Raises `KernelmarkError` if it is damaged."""
    try:
        return _read(file, parse("XSpace", read_bytes(file, _MAX_BYTES)), progress)
    except (DecodeError, RecursionError):
        raise KernelmarkError(f"{file} is an XLA profile that is damaged or cut short. Copy it again.") from None


def _read(file: Input, space: Any, progress: Progress) -> Trace:
    """Make a trace of a decoded `XSpace` message."""
    planes = list(map(_Plane, space.planes))
    modules = {
        name: stats["Hlo Proto"] for source in planes for name, stats in source.kinds.values() if "Hlo Proto" in stats
    }

    def module_of(program: Program) -> HloModule | None:
        proto = modules.get(f"{program.name}({program.id})")
        return HloModule(parse("HloProto", proto).hlo_module) if isinstance(proto, bytes) else None

    profile, stage = XlaProfile(file.name, module_of), f"Reading {os.path.basename(file.name)}"
    lines = [(plane, line) for plane in planes for line in plane.lines]
    for done, (plane, line) in enumerate(lines):
        progress(stage, done, len(lines))
        if add := profile.line(plane.name, line.id):
            zero = line.timestamp_ns
            for event in line.events:
                name, shared = plane.kinds.get(event.metadata_id, ("", {}))
                add(name, zero + event.offset_ps // 1000, event.duration_ps // 1000, shared | plane.stats(event.stats))
    progress(stage, len(lines), len(lines))
    trace = profile.trace()
    trace.source, trace.header = SourceFile(file), _header(planes)
    if said := " ".join(dict.fromkeys(map(text, [*space.errors, *space.warnings]))):
        trace.warnings.append(f"{file} holds a warning from the profiler: {said[:500]}")
    return trace


class _Plane:
    """One plane, with the names and the stats that its events refer to by number."""

    def __init__(self, plane: Any) -> None:
        self.name, self.lines = text(plane.name), plane.lines
        self._words = {entry.key: text(entry.value.name) for entry in plane.stat_metadata}
        self.kinds = {kind.key: (text(kind.value.name), self.stats(kind.value.stats)) for kind in plane.event_metadata}
        """The name, and the stats that all events of this kind have."""
        self.about = self.stats(plane.stats)

    def stats(self, stats: Iterable[Any]) -> dict[str, Any]:
        """Decode some stats by name. A stat's name is an index, and so is its value where that is text that repeats."""
        words = self._words
        return {
            words.get(stat.metadata_id, ""): words.get(stat.ref, "")
            if stat.ref
            else stat.signed or stat.unsigned or text(stat.text) or stat.data or 0
            for stat in stats
        }


def _header(planes: list[_Plane]) -> dict[str, Any]:
    """Make a header with the GPUs and the wall time, spelled as torch.profiler spells it."""
    header: dict[str, Any] = {"displayTimeUnit": "ms", "deviceProperties": []}
    for plane in planes:
        about = {key: value for key, value in plane.about.items() if not isinstance(value, bytes)}
        if gpu := _GPU_PLANE.fullmatch(plane.name):
            known = {ours: about[key] for key, ours in _DEVICE_PROPERTIES.items() if key in about}
            header["deviceProperties"].append({"id": int(gpu[1]), **known})
        if isinstance(began := about.get("profile_start_time"), int):
            header["baseTimeNanoseconds"] = began
    return header
