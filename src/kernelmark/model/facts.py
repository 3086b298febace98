"""What a trace says of the run as a whole: its clock, its place in a job, its GPUs and its framework.

Every reader and recorder writes these into the trace's header under torch.profiler's keys, so that they go into our
timelines as they are. This is the one place that reads them. A header is outside input, so any value can be anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelmark.model import fields, ops, xla
from kernelmark.model.failure import Check, check_in
from kernelmark.model.labels import Fields
from kernelmark.model.text import whole_number

BASE_TIME = "baseTimeNanoseconds"
SAMPLED_LAUNCHES = "kernelmark_monitored_launches"
"""In the header of a monitor's samples, how many launches they are from. Each event is the time between two timers."""
FRAMEWORK = "kernelmark_framework"
"""The header key under which a recorder may name the framework that ran, such as "cupy"."""
CUDNN_BENCHMARK = "kernelmark_cudnn_benchmark"
"""The header key under which a recorder may say whether `torch.backends.cudnn.benchmark` was on."""

PYTORCH = "pytorch"
JAX = "jax"
CUPY = "cupy"
NUMBA = "numba"


@dataclass(frozen=True)
class DeviceFacts:
    """What a trace says of one GPU."""

    name: str | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Facts:
    """What a trace's header says. None stands for "the trace does not say"."""

    base_time_ns: int = 0
    """What to add to a time in the file to get the host's wall time."""
    rank: int | None = None
    world_size: int | None = None
    devices: Mapping[int, DeviceFacts] = field(default_factory=dict)
    """By each GPU's number within its process."""
    framework: str | None = None
    """Only if the header names it. `Trace.framework` goes by the ops too."""
    sampled_launches: int | None = None
    """See `SAMPLED_LAUNCHES`."""
    check: Check | None = None
    """What `kernelmark run --check` found."""
    cudnn_benchmark: bool | None = None


def facts_in(header: Mapping[str, Any]) -> Facts:
    """Read the facts in a trace's header, and leave out those that are missing or malformed."""
    job = header.get("distributedInfo")
    if not isinstance(job, dict):
        job = {}
    launches = header.get(SAMPLED_LAUNCHES)
    return Facts(
        base_time_ns=whole_number(header.get(BASE_TIME)) or 0,
        rank=_at_least(0, job.get("rank")),
        world_size=_at_least(1, job.get("world_size")),
        devices=_devices(header.get("deviceProperties")),
        framework=_text(header.get(FRAMEWORK)),
        sampled_launches=launches if type(launches) is int else None,
        check=check_in(header),
        cudnn_benchmark=benchmark if type(benchmark := header.get(CUDNN_BENCHMARK)) is bool else None,
    )


def framework_shown_by(names: Iterable[str], field_sets: Iterable[Fields]) -> str | None:
    """Tell the framework by the names of some host ranges, or by the fields of some ranges or labels."""
    if any(map(ops.is_pytorch_op, names)):
        return PYTORCH
    for known in field_sets:
        if xla.HLO_OP in known:
            return JAX
        if ops.is_pytorch_op(str(known.get(fields.OP))):
            return PYTORCH
    return None


def _devices(described: object) -> dict[int, DeviceFacts]:
    devices: dict[int, DeviceFacts] = {}
    for device in described if isinstance(described, list) else ():
        if isinstance(device, dict) and (number := whole_number(device.get("id"))) is not None:
            devices.setdefault(
                number, DeviceFacts(_text(device.get("name")), _at_least(1, device.get("totalGlobalMem")))
            )
    return devices


def _at_least(least: int, value: object) -> int | None:
    number = whole_number(value)
    return number if number is not None and number >= least else None


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None
