"""Writes traces and labels of many similar graphs, as servers have them."""

import json
import random

NODES, REPLAYS = 20, 3
CASES = {
    "damaged": "similar graphs, a record lost in each replay",
    "stale": "similar graphs, none of which fits",
    "alike": "look-alike graphs, with ids",
}


def write_graphs(case, count, trace_path, labels_path):
    rng, graphs, events = random.Random(0), [], []
    for graph in range(count):
        grids = [graph + 1 if at % 10 == 0 and case != "alike" else 1 for at in range(NODES)]
        kernels = [{"name": f"kernel{at}", "grid": [grid, 1, 1]} for at, grid in enumerate(grids)]
        nodes = [{"type": "kernel", "scope": at, **kernel} for at, kernel in enumerate(kernels)]
        if case == "stale":
            nodes[-1]["name"] = "renamed"
        edges = [[at - 1, at] for at in range(1, NODES)]
        graphs.append({"name": f"g{graph}", "nodes": nodes, "edges": edges, "exec_ids": [graph + 1]})
        for replay in range(graph * REPLAYS + 1, (graph + 1) * REPLAYS + 1):
            lost = rng.randrange(NODES) if case == "damaged" else None
            events.append(_event("cuda_runtime", "cudaGraphLaunch", 9, 100 * replay, {"correlation": replay}))
            for at, kernel in enumerate(kernels):
                args = {"correlation": replay, "grid": kernel["grid"]}
                args |= {"graph id": graph + 1, "graph node id": at} if case == "alike" else {}
                if at != lost:
                    events.append(_event("kernel", kernel["name"], 0, 100 * replay + 10 + 3 * at, args))
    scopes = [{"name": f"layer{at}", "parent": None} for at in range(NODES)]
    labels_path.write_text(json.dumps({"kernelmark": 1, "scopes": scopes, "graphs": graphs}))
    trace_path.write_text(json.dumps({"traceEvents": events}))


def _event(category, name, pid, start, args):
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": 7, "ts": start, "dur": 2, "args": args}
