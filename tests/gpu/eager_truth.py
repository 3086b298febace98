"""Each kernel's module and ops in an eager run, from torch.profiler's trace alone. It uses nothing of kernelmark."""

import json
from types import SimpleNamespace

import torch

_MODULE, _BACKWARD = "module:", "autograd::engine::evaluate_function"


def eager_kernels(model, step, path):
    """In launch order. `module` is "" for the root, and None where the trace does not tell."""
    ranges, handles = [], []
    for name, module in model.named_modules():

        def enter(*_, name=name):
            ranges.append(torch.profiler.record_function(_MODULE + name).__enter__())

        handles += module.register_forward_pre_hook(enter), module.register_forward_hook(lambda *_: _close(ranges))
    with torch.profiler.profile() as profiler:
        step()
        torch.cuda.synchronize()
    for handle in handles:
        handle.remove()
    profiler.export_chrome_trace(str(path))
    return _kernels([event for event in json.loads(path.read_text())["traceEvents"] if event.get("ph") == "X"])


def _close(ranges):
    ranges.pop().__exit__(None, None, None)


def _kernels(events):
    events.sort(key=lambda event: (event["ts"], -event["dur"]))
    host = [event for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
    calls = {e["args"]["correlation"]: e for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver")}

    def around(inner):
        middle = inner["ts"] + inner["dur"] / 2
        return [e for e in host if e["tid"] == inner["tid"] and e["ts"] <= inner["ts"] and middle <= e["ts"] + e["dur"]]

    def module_of(event):
        names = [e["name"].removeprefix(_MODULE) for e in around(event) if e["name"].startswith(_MODULE)]
        return names[-1] if names else None

    # Ops that make no autograd node share a number with the next op that does, so the last one counts.
    forward = {e["args"].get("Sequence number"): e for e in host if e["args"].get("Fwd thread id") == 0}
    found = []
    for kernel in sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["args"]["correlation"]):
        origin = calls[kernel["args"]["correlation"]]
        outer = around(origin)
        node = next((e for e in outer if e["name"].startswith(_BACKWARD)), None)
        origin = origin if node is None else forward.get(node["args"].get("Sequence number", -1))
        ops = {e["name"].replace("::", ".") for e in outer}
        found.append(
            SimpleNamespace(name=kernel["name"], module=origin and module_of(origin), ops=ops, backward=bool(node))
        )
    return found
