"""A server's batches that are padded up to the next captured size, where the GPU's time on that padding shows.

With graphs for 32 and 64 tokens, a batch of 33 does the work of 64. That costs nothing where the host bounds the step.
"""

from dataclasses import replace

import numpy as np

from kernelmark.advise.finding import WORTH_A_WORD, Finding
from kernelmark.advise.serving import shortening
from kernelmark.advise.subject import Subject
from kernelmark.model.units import percent, time

_MOST_SIZES = 4
"""Each further captured size costs the server memory and start-up time."""


def check(subject: Subject) -> Finding | None:
    server = subject.analysis.server_steps
    if server is None or (wasted_ns := server.gpu.padding_ns) is None or "graph_sizes" not in server.engine.settings:
        return None
    tokens, whole, pipeline = server.timed.tokens, server.whole, server.pipeline
    distinct, size_of_batch = np.unique(tokens, return_inverse=True)
    by_size = np.bincount(size_of_batch, wasted_ns)
    sizes = sorted(int(distinct[at]) for at in np.argsort(-by_size)[:_MOST_SIZES] if by_size[at])
    saved_ns = np.where(np.isin(tokens, sizes), wasted_ns, 0)[~server.is_stall]
    gain_ns = pipeline.gain_ns(replace(pipeline, gpu_ns=np.maximum(pipeline.gpu_ns - saved_ns, 0))) / whole.steps
    if gain_ns < WORTH_A_WORD * whole.mean_ns:
        return None
    change = server.engine.change("graph_sizes", " ".join(map(str, sizes)))
    text = (
        f"Padding up to the next captured size is {percent(whole.padded_tokens - whole.tokens, whole.padded_tokens)} "
        f"of the tokens, and takes the GPU about {time(wasted_ns.mean())} a step. {shortening(server, change, gain_ns)}"
    )
    return Finding("padding", text, None, round(gain_ns * subject.samples))
