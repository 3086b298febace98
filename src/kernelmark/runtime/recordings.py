"""The two ways to record a window, behind one interface. Each starts when it is made, and neither analyses anything."""

from __future__ import annotations

import abc
import contextlib
import gc
import importlib.util
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kernelmark.adapters import host
from kernelmark.adapters.activities import ACTIVITIES
from kernelmark.adapters.adapter import Adapter, EagerLabelling, Hooks
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.profilers import SeenLaunch
from kernelmark.cuda import driver
from kernelmark.model.errors import KernelmarkError, warn_once
from kernelmark.model.kinds import STEP_PREFIX, RangeKind, annotation_kind
from kernelmark.model.labels import Fields
from kernelmark.record import interpreter, notes
from kernelmark.record.other_profilers import BusyError, refuse_if_busy
from kernelmark.record.recorder import Recorder
from kernelmark.runtime.session import Session

RECORDERS = ("cupti", "torch")


class Recording(abc.ABC):
    def __init__(self, session: Session, make_way: Callable[[], None]) -> None:
        """`make_way` must stop and finish this recording. It is called when another profiler is about to start."""
        self.make_way = make_way
        self.is_stopped = False
        self._session = session
        self._until_stopped = contextlib.ExitStack()
        self._until_finished = contextlib.ExitStack()

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        session = self._session
        profilers = session.torch.profilers if "torch" in sys.modules else None
        if isinstance(earlier := session.recording, Recording) and earlier.is_stopped:
            earlier.make_way()
        with session.lock, contextlib.ExitStack() as undo:
            undo.push(self._until_finished)
            undo.push(self._until_stopped)
            if session.recording is not None:
                raise BusyError("Another km.profile() is recording. End that one first.")
            if profilers is not None:
                self._until_finished.callback(profilers.hooks.hold())
                if profilers.holds_cupti():
                    raise BusyError(
                        "torch.profiler is active. Stop it first, or label its trace with km.export_chrome_trace."
                    )
            refuse_if_busy()
            yield
            session.recording, session.has_recorded = self, True
            self._until_finished.callback(setattr, session, "recording", None)
            undo.pop_all()
        self._until_finished.callback(when_imported("torch", self._hook_torch_profiler))

    def _hook_torch_profiler(self) -> None:
        profilers = self._session.torch.profilers
        self._until_finished.callback(profilers.hooks.hold())
        profilers.before_start.append(self._on_torch_profiler)
        self._until_finished.callback(profilers.before_start.remove, self._on_torch_profiler)

    def _on_torch_profiler(self) -> None:
        if not self.is_stopped:
            warn_once("torch.profiler is starting, and only one profiler can run at a time, so this profile ends here.")
        self.make_way()

    @property
    def can_stop_here(self) -> bool:
        return True

    @property
    def has_finished(self) -> bool:
        """Whether the profiler has let go of the GPU, so that `finish` will not wait."""
        return self.is_stopped

    @property
    def slows_later_calls(self) -> bool:
        """Whether every CUDA call stays slower afterwards. The launches of graphs always do."""
        return True

    def stop(self) -> None:
        """Record no later work. This does not wait."""
        self.is_stopped = True
        self._until_stopped.close()

    def finish(self) -> None:
        """After `stop`, wait for the last records. Another profiler may start once this has returned."""
        self._until_finished.close()

    @abc.abstractmethod
    def unhook_in_child(self) -> None:
        """After a fork. A DataLoader's worker would otherwise log its ops for as long as it lives."""


class CuptiRecording(Recording):
    """Writes a journal: CUPTI's records and stack samples from native code, and from here the ranges and launches."""

    def __init__(
        self,
        session: Session,
        make_way: Callable[[], None],
        folder: Path | None,
        max_events: int,
        *,
        samples_stacks: bool = True,
    ) -> None:
        super().__init__(session, make_way)
        self.eager: EagerLabelling | None = None
        self._room = max_events
        self._framework: str | None = None
        self._distributed = host.distributed_info()
        self._collection_start_ns = time.time_ns()
        profilers, held = session.profilers, self._until_stopped
        with self._starting():
            interpreter.prepare_stack_reading(ACTIVITIES)
            self.recorder = Recorder.start(folder, max_events)
            self._until_finished.callback(self.recorder.wait)
            held.callback(self._note_machine)
            held.callback(self.recorder.stop)
            held.callback(_listen(profilers.range_recorders, self._on_range))
            held.callback(_listen(profilers.launch_recorders, self._on_launch))
            held.callback(_listen(gc.callbacks, self._on_collection))
        if samples_stacks:
            self.recorder.sample_stacks()
        held.enter_context(session.hook_frameworks(self._hook_framework))
        self._note_machine()

    def _hook_framework(self, adapter: Adapter) -> Hooks:
        self._framework = self._framework or adapter.framework
        with contextlib.ExitStack() as held:
            held.enter_context(adapter.time_batches(self._on_batch))
            options = self._session.options()
            if options and (options.modules or options.ops) and (eager := adapter.label_eager(options)):
                self.eager = eager
                held.callback(eager.stop)
            return held.pop_all()

    def _note_machine(self) -> None:
        cuda, distributed = driver.load(), host.distributed_info() or self._distributed
        threads = self.recorder.has_system_thread_ids, threading.main_thread().ident or 0
        gpus = cuda.version, cuda.device_names()
        notes.write_note(notes.Machine(*gpus, distributed, self._framework, *threads, _cudnn_benchmark()))

    def _note(self, note: notes.Note) -> None:
        self._room -= 1
        if self._room >= 0:
            notes.write_note(note)

    def _note_range(self, start_ns: int, end_ns: int, kind: RangeKind, name: str, fields: Fields) -> None:
        self._note(notes.Range(start_ns, end_ns, threading.get_ident(), threading.get_native_id(), kind, name, fields))

    def _on_range(self, name: str, fields: Fields, start_ns: int, end_ns: int) -> None:
        # Eager labels have the marks already.
        if self.eager is None or name.startswith(STEP_PREFIX):
            self._note_range(start_ns, end_ns, annotation_kind(name), name, fields)

    def _on_batch(self, start_ns: int, end_ns: int) -> None:
        self._note_range(start_ns, end_ns, RangeKind.DATA_LOADER, "DataLoader", {})

    def _on_collection(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._collection_start_ns = time.time_ns()
        else:
            generation = {"generation": details["generation"]}
            self._note_range(self._collection_start_ns, time.time_ns(), RangeKind.GC, "garbage collection", generation)

    def _on_launch(self, launch: SeenLaunch) -> None:
        self._note(launch_note(launch))

    @property
    def has_finished(self) -> bool:
        return self.recorder.has_finished

    @property
    def slows_later_calls(self) -> bool:
        return self.recorder.traces_every_call

    def unhook_in_child(self) -> None:
        self.stop()


def _listen(listeners: list[Any], listener: object) -> Callable[[], None]:
    """Add a listener to a list, and return the function that removes it."""
    listeners.append(listener)
    return lambda: listeners.remove(listener) if listener in listeners else None


def launch_note(launch: SeenLaunch) -> notes.Launch:
    return notes.Launch(launch.start_ns, launch.end_ns, None if launch.captured is None else launch.captured.number)


class TorchRecording(Recording):
    def __init__(self, session: Session, make_way: Callable[[], None]) -> None:
        if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
            raise KernelmarkError("Recording with torch.profiler needs PyTorch. Install it, or use the CUPTI recorder.")
        from kernelmark.adapters.torch import profiler as torch_profiler

        super().__init__(session, make_way)
        self._thread = threading.get_ident()
        with self._starting():
            self.profiler = torch_profiler.start()
            self._until_stopped.callback(self.profiler.stop)

    @property
    def can_stop_here(self) -> bool:
        """torch.profiler belongs to its thread, and backward graphs are replayed on another."""
        return threading.get_ident() == self._thread

    def unhook_in_child(self) -> None:
        """Stopping torch.profiler would wait for the parent's GPU."""


class InjectedRecording(Recording):
    """Stands for the recording that the injected library has been making since the process first used the GPU."""

    def __init__(self, session: Session) -> None:
        super().__init__(session, lambda: None)
        self.recorder = Recorder()
        self.recorder.sample_stacks()
        self._until_stopped.callback(self.recorder.stop)

    @property
    def has_finished(self) -> bool:
        return self.recorder.has_finished

    @property
    def slows_later_calls(self) -> bool:
        return False

    def unhook_in_child(self) -> None:
        pass


def start(
    session: Session,
    recorder: str,
    make_way: Callable[[], None],
    folder: Path | None,
    max_events: int,
    *,
    samples_stacks: bool = True,
) -> CuptiRecording | TorchRecording:
    """Start a recording. With CUPTI, its journal goes into `folder`, or else stays in memory."""
    if recorder == "torch":
        return TorchRecording(session, make_way)
    try:
        return CuptiRecording(session, make_way, folder, max_events, samples_stacks=samples_stacks)
    except BusyError:
        raise
    except KernelmarkError as error:
        if "torch" not in sys.modules or (folder is not None and any(folder.iterdir())):
            raise
        warn_once(f"{error} Recording with torch.profiler instead.")
        return TorchRecording(session, make_way)


def _cudnn_benchmark() -> bool | None:
    """Tell whether PyTorch has cuDNN time its kernels, which no kernel shows. It is None without PyTorch."""
    setting = getattr(sys.modules.get("torch.backends.cudnn"), "benchmark", None)
    return None if setting is None else bool(setting)
