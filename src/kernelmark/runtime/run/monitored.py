"""`kernelmark run --monitor`, inside each process of the program."""

from __future__ import annotations

import contextlib
import os

from kernelmark.adapters import host
from kernelmark.model.errors import KernelmarkError, warn_on_failure, write_to_stderr
from kernelmark.runtime.capturing import enable
from kernelmark.runtime.monitor import Monitor, local_rank
from kernelmark.runtime.run import output
from kernelmark.runtime.run.exit_handler import ExitHandler
from kernelmark.runtime.run.settings import Settings

_PORTS_TRIED = 64
"""Workers that are not told their local rank, such as vLLM's, take the next free port."""


class JobMonitor(Monitor):
    """It serves from its first capture on, so that a launcher such as torchrun holds no port."""

    def __init__(self, settings: Settings, address: str, port: int) -> None:
        super().__init__(None, None, address, settings.fold)
        self._settings, self._first_port = settings, port
        self._process: int | None = None
        self._rank: int | None = None
        enable(modules=settings.modules, ops=settings.ops)
        self.__enter__()

    def _on_capture(self) -> None:
        if self._process == os.getpid():
            return
        self._process, self._rank = os.getpid(), host.distributed_info().get("rank")
        ExitHandler(self._save).register()
        first = self._first_port and self._first_port + local_rank()
        has_own = "LOCAL_RANK" in os.environ or self._process == self._settings.root_process or not first
        with warn_on_failure("Serving metrics"):
            for port in range(first, first if has_own else first + _PORTS_TRIED):
                with contextlib.suppress(KernelmarkError):
                    self._serve(port)
                    break
            else:
                self._serve(first)
            output.say(f"serving metrics on {self._host}, port {self.port}, at /metrics.")

    def _save(self) -> None:
        if self._process != os.getpid():
            return
        self._process = None
        with warn_on_failure("Saving the monitor's samples"):
            settings = self._settings
            # Windows that a signal opened have files of the same name.
            settings = settings._replace(overwrite=settings.overwrite and not settings.signal)
            path = output.path_for(settings, self._rank, [], os.getpid())
            self.export(path)
            if not self._rank:
                write_to_stderr(str(self.report(settings.by)))
            for warning in self.warnings:
                output.say(f"warning: {warning}")
            output.say(f"wrote the monitor's newest samples to {path}.")
