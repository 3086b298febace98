"""Tells `kernelmark run` of vLLM's batches. Only this module knows its engine, and `torch/vllm_compiler` its compiler.

vLLM has two model runners. The older one, which 0.26 uses for some models, is gone in 0.35.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

from kernelmark.adapters.adapter import Hooks
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.server import BatchListener, StartServing
from kernelmark.model.errors import log_debug, warn_once
from kernelmark.model.server import AttentionLayer, Engine, Launch, Load, Phase, Setting

KNOWN_RELEASES = (0, 26), (0, 35)
"""The first and the last release whose engine these hooks were written for."""

WORKER = "vllm.v1.worker.gpu_worker"
NEW_RUNNER, OLD_RUNNER = "vllm.v1.worker.gpu.model_runner", "vllm.v1.worker.gpu_model_runner"
SCHEDULER = "vllm.v1.core.sched.scheduler"

PHASES: dict[str, dict[str, Phase]] = {
    WORKER: {"Worker.sample_tokens": Phase.SAMPLING},
    SCHEDULER: {"Scheduler.schedule": Phase.SCHEDULING, "Scheduler.update_from_output": Phase.OUTPUT},
    NEW_RUNNER: {
        "AsyncOutput.get_output": Phase.WAITING_FOR_THE_GPU,
        "AsyncPoolingOutput.get_output": Phase.WAITING_FOR_THE_GPU,
    },
    OLD_RUNNER: {
        "AsyncGPUModelRunnerOutput.get_output": Phase.WAITING_FOR_THE_GPU,
        "AsyncGPUPoolingModelRunnerOutput.get_output": Phase.WAITING_FOR_THE_GPU,
        "GPUModelRunner._to_list": Phase.WAITING_FOR_THE_GPU,
    },
}
"""The methods that are one phase each, by a module in which their classes can be found."""

_LAUNCHES: dict[str, Launch] = {"FULL": "graph", "PIECEWISE": "pieces", "NONE": "eager"}
_ATTENTION_OP = "vllm.unified_attention_with_output"
_EXECUTORS_WITH_THE_SCHEDULER = "uni", "external_launcher"
_SETTINGS: dict[Setting, str] = {
    "largest_graph": "pass --max-cudagraph-capture-size {}",
    "graph_sizes": "pass --cudagraph-capture-sizes with {} beside the present sizes",
    "graph_and_pieces": "pass -cc.cudagraph_mode=FULL_AND_PIECEWISE",
    "overlap": "pass --async-scheduling",
    "requests": "raise --max-num-seqs",
}


def watch_engine(start_serving: StartServing) -> Hooks:
    """Call `start_serving` when a worker of vLLM has warmed up, and tell the listener that it gives of each batch."""
    patches = Patches()

    def serving_afterwards(warm_up: Function) -> Function:
        def warm_up_and_serve(worker: Any, *args: object, **kwargs: object) -> object:
            result = warm_up(worker, *args, **kwargs)
            # A worker warms up again when it is given more ranks.
            if not hooked_workers:
                hooked_workers.append(type(worker))
                with _leaving_the_general_report():
                    _hook_engine(patches, worker, start_serving)
            return result

        return warm_up_and_serve

    def hook_worker() -> None:
        with _leaving_the_general_report():
            numbers = tuple(map(int, re.findall(r"\d+", _release())[:2]))
            if not KNOWN_RELEASES[0] <= numbers <= KNOWN_RELEASES[1]:
                raise LookupError(_release())
            patches.wrap(*_locate(WORKER, "Worker.compile_or_warm_up_model"), serving_afterwards)

    hooked_workers: list[type] = []
    patches.callback(when_imported(WORKER, hook_worker))
    return patches


def _release() -> str:
    return str(getattr(sys.modules["vllm"], "__version__", "of an unknown release"))


@contextlib.contextmanager
def _leaving_the_general_report() -> Iterator[None]:
    """Turn anything unexpected in vLLM into one warning."""
    try:
        yield
    except Exception as error:
        log_debug("Hooking into vLLM's engine failed.", error)
        first, last = (".".join(map(str, release)) for release in KNOWN_RELEASES)
        warn_once(
            f"the engine of vLLM {_release()} is not one that kernelmark knows, so you get the general report, with no "
            f"requests, tokens or settings. It knows the GPU workers of vLLM {first} to {last}."
        )


def _locate(module: str, attribute: str) -> tuple[object, str]:
    """Find what holds an attribute such as `Class.method`, and its last name. Raises if it is missing."""
    *path, name = attribute.split(".")
    owner = functools.reduce(getattr, path, sys.modules[module])
    getattr(owner, name)
    return owner, name


def _hook_engine(patches: Patches, worker: Any, start_serving: StartServing) -> None:
    """Hook the phases and launches of a worker. All is looked up first, so that a failure leaves nothing half
    hooked."""
    runner = NEW_RUNNER if getattr(worker, "use_v2_model_runner", True) else OLD_RUNNER
    phases = {_locate(module, name): phase for module in (WORKER, runner) for name, phase in PHASES[module].items()}
    execute, set_context = _locate(WORKER, "Worker.execute_model"), _locate(runner, "set_forward_context")
    # The new runner replays a whole graph with no forward context.
    replay = _locate(runner, "ModelCudaGraphManager.run_fullgraph") if runner == NEW_RUNNER else None
    has_scheduler = worker.vllm_config.parallel_config.distributed_executor_backend in _EXECUTORS_WITH_THE_SCHEDULER

    _introduce(worker.get_model())
    listener = start_serving(_engine_of(worker), Phase.OTHER if has_scheduler else Phase.WAITING_FOR_THE_SCHEDULER)
    if listener is None:
        return

    def hook_scheduler() -> None:
        for name, phase in PHASES[SCHEDULER].items():
            patches.wrap(*_locate(SCHEDULER, name), functools.partial(_in_phase, listener, phase))

    for method, phase in phases.items():
        patches.wrap(*method, functools.partial(_in_phase, listener, phase))
    patches.wrap(*execute, functools.partial(_executing, listener))
    patches.wrap(*set_context, functools.partial(_launching, listener, _launch_in_context))
    if replay is not None:
        patches.wrap(*replay, functools.partial(_launching, listener, _launch_of_graph))
    patches.callback(when_imported(SCHEDULER, hook_scheduler))


def _introduce(model: object) -> None:
    """Tell the naming of modules of the served model. The import is late because it loads torch."""
    from kernelmark.adapters.torch.modules import served_models

    served_models.add(model)


def _in_phase(listener: BatchListener, phase: Phase, method: Function) -> Function:
    """Wrap a method, so that its time counts for one phase of the batch."""

    def call_in_phase(*args: object, **kwargs: object) -> object:
        outer = listener.enter(phase)
        try:
            return method(*args, **kwargs)
        finally:
            listener.enter(outer)

    return call_in_phase


def _executing(listener: BatchListener, execute: Function) -> Function:
    """Wrap `Worker.execute_model`, so that each call begins a batch."""

    def execute_batch(worker: object, scheduler_output: Any, *args: object, **kwargs: object) -> object:
        listener.begin_batch(lambda: _load_of(scheduler_output), lambda: _lengths_of(scheduler_output))
        try:
            return execute(worker, scheduler_output, *args, **kwargs)
        finally:
            listener.enter(None)

    return execute_batch


def _launching(listener: BatchListener, describe: Function, launch: Function) -> Function:
    """Wrap a function that precedes the model's launch. `describe` reads the kind of launch from its arguments."""

    def tell_and_launch(*args: object, **kwargs: object) -> object:
        listener.launch(lambda: describe(*args, **kwargs))
        return launch(*args, **kwargs)

    return tell_and_launch


def _launch_in_context(*_: object, **context: Any) -> tuple[Launch, int]:
    return _LAUNCHES[context["cudagraph_runtime_mode"].name], int(context["num_tokens"])


def _launch_of_graph(_manager: object, desc: Any) -> tuple[Launch, int]:
    return "graph", int(desc.num_tokens)


def _load_of(scheduled: Any) -> Load | None:
    """Count a batch's requests and tokens as vLLM's own log does: a request is in prefill if it is new, or has no
    output yet."""
    if not (all_tokens := scheduled.total_num_scheduled_tokens):
        return None
    tokens, cached = scheduled.num_scheduled_tokens, scheduled.scheduled_cached_reqs
    prefills = [request.req_id for request in scheduled.scheduled_new_reqs]
    if 0 in cached.num_output_tokens:
        prefills += [name for name, made in zip(cached.req_ids, cached.num_output_tokens, strict=True) if not made]
    prefill_tokens = sum(tokens[name] for name in prefills)
    return Load(len(prefills), int(prefill_tokens), len(tokens) - len(prefills), int(all_tokens - prefill_tokens))


def _lengths_of(scheduled: Any) -> list[tuple[int, int]]:
    """List, for each request of a batch, its new tokens and those already in the cache."""
    cached = scheduled.scheduled_cached_reqs
    computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    computed.update((request.req_id, request.num_computed_tokens) for request in scheduled.scheduled_new_reqs)
    return [(int(tokens), int(computed[name])) for name, tokens in scheduled.num_scheduled_tokens.items()]


def _engine_of(worker: Any) -> Engine:
    """Describe a worker's settings, and the flags that change them, in the terms of `model/server.py`."""
    config = worker.vllm_config
    compilation, settings = config.compilation_config, dict(_SETTINGS)
    mode = compilation.cudagraph_mode
    settings["graphs"] = (
        "leave out --enforce-eager" if config.model_config.enforce_eager else settings["graph_and_pieces"]
    )
    if _can_capture_any_attention(worker):
        settings["graph_for_all"] = "pass -cc.cudagraph_mode=FULL"
    return Engine(
        name=f"vLLM {_release()}",
        graph_sizes=sorted(compilation.cudagraph_capture_sizes or []) if mode else [],
        launches_decode=_LAUNCHES[mode.decode_mode().name],
        launches_prefill=_LAUNCHES[mode.mixed_mode().name],
        most_requests=config.scheduler_config.max_num_seqs,
        overlaps_steps=bool(config.scheduler_config.async_scheduling),
        attention_op=_ATTENTION_OP,
        attention=[
            AttentionLayer(
                name,
                layer.num_heads,
                layer.num_kv_heads,
                layer.head_size + layer.head_size_v,
                layer.kv_cache_torch_dtype.itemsize,
                layer.sliding_window,
            )
            for name, layer in compilation.static_forward_context.items()
            # Its subclasses and latent attention read other parts of the cache.
            if type(layer).__name__ == "Attention" and layer.attn_type == "decoder"
        ],
        settings=settings,
    )


def _can_capture_any_attention(worker: Any) -> bool:
    """Whether every attention backend in use can run a batch with prefill inside a graph."""
    groups = [group for of_one_cache in worker.model_runner.attn_groups for group in of_one_cache]
    return all(
        group.get_metadata_builder(0).get_cudagraph_support(worker.vllm_config, group.kv_cache_spec).name == "ALWAYS"
        for group in groups
    )
