"""Runs edited copies of a program, which take short turns on the GPU so that the host's drift affects all alike.

A program imports its frameworks once, and forks for each variant. It knows nothing of kernelmark.
"""

import ast
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from itertools import repeat, takewhile
from multiprocessing.util import register_after_fork
from pathlib import Path

UNEDITED = "unedited"
_OWN_CODE = ast.FunctionDef, ast.ClassDef, ast.For, ast.While
_LONGEST_TURN_S = 40
_FORK = multiprocessing.get_context("fork")


@dataclass
class Variant:
    """One change to a program. Its name is the kinds of finding that it follows, with spaces between them."""

    edits: dict[str, str]
    """Each text of the program, with what replaces it."""
    says: str = ""
    """A pattern in the text of the finding, where a kind of finding can name several changes."""
    work: int = 1
    """How many of the unedited steps one of its steps stands for."""
    is_about_run: bool = False
    """Only the long turn shows what it saves."""
    skip: int | None = None


@dataclass
class Plan:
    """A program's variants, and how its steps are spent."""

    variants: dict[str, Variant] = field(default_factory=dict)
    warm_up: int = 5
    turns: int = 5
    skip: int = 1
    """Steps at the start of each turn that are not timed. They must use up what a DataLoader has fetched meanwhile."""
    steps: int = 8
    long_turn: int = 0
    """The steps of a last turn, which is long enough to hold an evaluation or a recompilation."""
    forks: bool = True
    """False where an import starts CUDA, which a forked process could not use."""
    edits: dict[str, str] = field(default_factory=dict)
    """Made in every run after the variant's own, such as a longer loop for more turns."""
    gigabytes: float = 15
    """The GPU memory that all its runs need together."""


def edited(source, variant, plan=None):
    """Make a variant's edits, and then those of its plan whose text is still there."""
    common = plan.edits if plan else {}
    if missing := [old for old in common if old not in source]:
        raise ValueError(f"The program has no {missing[0]!r}.")
    for old, new in variant.edits.items():
        if old not in source:
            raise ValueError(f"The program has no {old!r}.")
        source = source.replace(old, new)
    for old, new in common.items():
        source = source.replace(old, new)
    return source


class Run:
    """The process of one variant. After a failure it has an `error`, and does nothing."""

    def __init__(self, name, variant, connection):
        self.name, self.variant, self.connection = name, variant, connection
        self.error, self.turns_ms, self.long_turn_ms = None, [], None

    def tell(self, message):
        with contextlib.suppress(OSError):
            self.connection.send(message)

    def answer(self):
        if self.error:
            return None
        try:
            answer = self.connection.recv() if self.connection.poll(_LONGEST_TURN_S) else "The process hung."
        except (EOFError, OSError):
            answer = "The process died."
        if isinstance(answer, str):
            self.error = answer
        return None if self.error else answer

    def take_turn(self, skip, steps):
        """Return the milliseconds for the work of one unedited step."""
        self.tell((skip if self.variant.skip is None else self.variant.skip, steps))
        seconds = self.answer()
        return seconds and 1e3 * seconds / steps / self.variant.work


class Program:
    """The runs of one program, in a process group of their own. Its imports begin at once."""

    def __init__(self, file, plan, logs):
        variants = {UNEDITED: Variant({}, is_about_run=True), **plan.variants}
        pipes = {name: _FORK.Pipe() for name in variants}
        # A run ends when the benchmark does only if no other process has the benchmark's end of its pipe.
        for ours, _ in pipes.values():
            register_after_fork(ours, type(ours).close)
        self._leader = _FORK.Process(target=_import_and_fork, args=(file, plan, variants, pipes, logs))
        self._leader.start()
        os.setpgid(self._leader.pid, 0)
        for _, theirs in pipes.values():
            theirs.close()
        self.name, self.plan = file.stem, plan
        self.runs = [Run(name, variants[name], ours) for name, (ours, _) in pipes.items()]

    def warm_up(self):
        for run in self.runs:
            run.tell("start")

    def warm_runs(self):
        """List the runs that have finished their warm-up, or have failed in it."""
        return [run for run in self.runs if run.connection.poll()]

    def is_warm(self):
        return len(self.warm_runs()) == len(self.runs)

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._leader.pid, number)

    def end(self, patience_s=0):
        """End the runs, and wait a while for them to give their GPU memory back."""
        for run in self.runs:
            run.tell(None)
        self._leader.join(patience_s)
        if self._leader.is_alive():
            self.send_signal(signal.SIGKILL)


def _import_and_fork(program, plan, variants, pipes, logs):
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with (logs / f"{program.stem}.log").open("w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    sys.path.insert(0, str(program.parent))
    source = program.read_text()
    # Without this, asking whether there is a GPU starts CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if "init_process_group" in source:
        os.environ.update(WORLD_SIZE="1", RANK="0", MASTER_ADDR="127.0.0.1")
    if plan.forks:
        exec(_opening_imports(source), {})
        # Every optimizer imports it.
        __import__("torch._dynamo")
    for name, variant in variants.items():
        _FORK.Process(target=_run, args=(program, plan, variant, pipes[name][1], pipes)).start()
        pipes[name][1].close()


def _opening_imports(source):
    """The program up to its last import before any definition or loop. A later one may follow its steps."""
    opening = takewhile(lambda node: not isinstance(node, _OWN_CODE), ast.parse(source).body)
    last = max(node.end_lineno for node in opening if isinstance(node, ast.Import | ast.ImportFrom))
    return "\n".join(source.splitlines()[:last])


def _run(program, plan, variant, connection, pipes):
    for _, other in pipes.values():
        if other is not connection:
            other.close()
    if connection.recv() is None:
        return
    try:
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ["MASTER_PORT"] = str(free.getsockname()[1])
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            # Compilers read a function's source from its file.
            copy = Path(folder, program.name)
            copy.write_text(edited(program.read_text(), variant, plan))
            clock, turns = __import__("clock"), _turns(connection, plan.warm_up)
            clock.gate, clock.tick = lambda: None, lambda *_: next(turns)
            module = sys.modules["__main__"] = type(sys)("__main__")
            exec(compile(copy.read_text(), str(copy), "exec"), vars(module))
        connection.send("The program ended before its turns did.")
    except _StoppedError:
        pass
    except BaseException:
        connection.send(traceback.format_exc()[-3000:])
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)


class _StoppedError(BaseException):
    """No framework catches it."""


def _turns(connection, warm_up):
    """Time the turns. The program's clock advances this generator at the end of each step."""
    yield from repeat(None, warm_up - 1)
    seconds = 0.0
    # Other programs may need the memory while this one waits for its first turn.
    if cuda := _torch_cuda():
        cuda.synchronize()
        cuda.empty_cache()
    while True:
        connection.send(seconds)
        if (turn := connection.recv()) is None:
            raise _StoppedError
        yield from repeat(None, turn[0])
        start = _now()
        yield from repeat(None, turn[1])
        seconds = _now() - start


def _torch_cuda():
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda is not None and cuda.is_initialized() else None


def _now():
    """A program without PyTorch must wait for the GPU in each step."""
    if cuda := _torch_cuda():
        cuda.synchronize()
    return time.perf_counter()
