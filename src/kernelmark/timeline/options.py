"""What the user can choose about a timeline."""

from __future__ import annotations

from dataclasses import dataclass

from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labels import LARGEST_STREAM, is_stream_number

LANES = ("logical", "none")


@dataclass(frozen=True)
class TimelineOptions:
    """How a timeline is laid out, and what it keeps. Bad values raise `KernelmarkError`."""

    lanes: str = "logical"
    """"logical" moves graph work to the lanes that the program wrote; "none" keeps the hardware's streams."""
    default_stream: int | None = None
    """With logical lanes, the stream for graph work whose scopes ask for no lane."""
    replays: int | None = None
    """Keep only this many consecutive replays from the middle of the trace, and what happened around them. In a trace
    with no replays, it counts steps."""
    python_frames: bool = True
    pytorch_marks: bool = False
    """Also write what readers of PyTorch's export look for: `annotated_stream` and `cudaGraphInlineAnnotated`."""

    def __post_init__(self) -> None:
        if self.lanes not in LANES:
            raise KernelmarkError(f'lanes is {self.lanes!r}. Use "logical" or "none".')
        if self.default_stream is not None and not is_stream_number(self.default_stream):
            raise KernelmarkError(
                f"default_stream is {self.default_stream!r}. Use a whole number from 0 to {LARGEST_STREAM}."
            )
        if self.replays is not None and (type(self.replays) is not int or self.replays < 1):
            raise KernelmarkError(f"replays is {self.replays!r}. Use a whole number from 1 up, or None to keep all.")

    @classmethod
    def like_pytorch(cls, graph_lanes: str = "none", default_stream: int = 7) -> TimelineOptions:
        """Make the options that match these arguments of PyTorch's
        `export_chrome_trace(cuda_graph_annotations=...)`."""
        if graph_lanes not in ("none", "all"):
            raise KernelmarkError(f'graph_lanes is {graph_lanes!r}. Use "none" or "all".')
        lanes = "logical" if graph_lanes == "all" else "none"
        return cls(lanes=lanes, default_stream=default_stream, pytorch_marks=True)
