"""An inference server's steps: their kinds, the host's phases, what runs outside the graphs, and attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from kernelmark.analyse.serving.attention import AttentionTime
from kernelmark.analyse.serving.steps import BatchGroup, ServerSteps
from kernelmark.analyse.steps import StepSummary
from kernelmark.model.server import LAUNCHES, Phase
from kernelmark.model.text import counted
from kernelmark.model.units import percent, time
from kernelmark.render.blocks import Block, Grid, GridLine, Heading, Sentence
from kernelmark.render.columns import COUNT, ROUGH_SHARE, Column, Scale
from kernelmark.render.tables.scope_columns import bound_text

_NEGLIGIBLE = 0.01
"""A smaller share of the time gets no figure."""


def origin_of_steps(server: ServerSteps, steps: StepSummary) -> str:
    """Say what a step is, and which clock the figures are from."""
    sentences = [
        f"A step is one batch of {server.engine.name}. Its times are from {counted(server.whole.steps, 'step')} "
        f"with no profiler, in {time(server.span_ns)} before the window."
    ]
    if server.no_requests_ns >= _NEGLIGIBLE * server.span_ns:
        share = percent(server.no_requests_ns, server.span_ns)
        sentences.append(f"For {share} of that time the server had no request to run, which is in no step.")
    watched = counted(steps.count, "watched step")
    sentences.append(f"The kernels' times are from {watched} of {time(steps.watched_mean_ns)}.")
    if server.follows_a_profiler:
        sentences.append("An earlier profiler has left the launches a little slower.")
    return " ".join(sentences)


def server_blocks(server: ServerSteps) -> list[Block]:
    """Make the table of the kinds of step, sentences on what runs outside the graphs, and the table of the host."""
    scale = Scale.of_step(server.whole.mean_ns)
    return [*_kind_blocks(server, scale), *_sentences(server), *_host_blocks(server, scale)]


def _kind_blocks(server: ServerSteps, scale: Scale) -> list[Block]:
    """Make a line for each kind of step. One that is launched in several ways has a line below it for each way."""
    lines = []
    for kind in server.kinds:
        launches = server.launches_of(kind.kind)
        ways = [GridLine(LAUNCHES[group.launch], group, 1) for group in launches if group.launch]
        if len(ways) > 1:
            lines += [GridLine(kind.kind, kind), *ways]
        else:
            lines.append(GridLine(f"{kind.kind}, {ways[0].name}", kind))
    if len(server.kinds) > 1:
        lines.append(GridLine(server.whole.kind, server.whole, ruled=True))
    columns: list[Column[BatchGroup]] = [
        Column("steps", lambda group: group.steps, COUNT),
        Column("requests", lambda group: group.requests, COUNT, optional=1),
        Column("tokens", lambda group: group.tokens, COUNT),
        Column("padded", lambda group: group.padded_tokens, COUNT, optional=2),
        Column("median", lambda group: group.median_ns, scale.time),
        Column("99th", lambda group: group.p99_ns, scale.time),
        Column("mean", lambda group: group.mean_ns, scale.time, optional=3),
        Column("GPU", lambda group: group.gpu_ns, scale.time, optional=1),
    ]
    return [Heading(f"Kinds of step: {scale.unit}"), Grid("kind", lines, columns)]


def _sentences(server: ServerSteps) -> list[Block]:
    """Make a sentence for each reason why steps are not one graph, and one on padding."""
    told, whole = [], server.whole
    for row in server.outside_graphs:
        text = f"{counted(row.steps, 'step')} ran {LAUNCHES[row.launch]}, since {row.reason}."
        if row.gain_ns and row.gain_ns >= _NEGLIGIBLE * whole.mean_ns:
            amount = f"{'at most' if row.is_upper_bound else 'about'} {time(row.gain_ns)}"
            text += f" That adds {amount} to the mean step. To change it, {row.change}."
        elif row.gain_ns is not None:
            text += " That costs next to no time."
        told.append(text)
    if padding := whole.padded_tokens - whole.tokens:
        cost = "" if not server.padding_ns else f", and takes the GPU about {time(server.padding_ns)} a step"
        told.append(f"Padding is {percent(padding, whole.padded_tokens)} of the tokens{cost}.")
    return list(map(Sentence, told))


def _host_blocks(server: ServerSteps, scale: Scale) -> list[Block]:
    """Make the table of the host's time in each phase, with a column for each kind of step."""
    groups = [*server.kinds, server.whole] if len(server.kinds) > 1 else server.kinds
    lines = [GridLine[Phase | None](phase.title, phase) for phase in Phase if server.whole.host_ns[phase]]
    columns: list[Column[Phase | None]] = [Column(group.kind, partial(_host_ns, group), scale.time) for group in groups]
    return [
        Heading(f"The host: mean {scale.unit} per step"),
        Grid("phase", [*lines, GridLine("summed", None, ruled=True)], columns),
    ]


def _host_ns(group: BatchGroup, phase: Phase | None) -> int:
    return sum(group.host_ns.values()) if phase is None else group.host_ns[phase]


def attention_blocks(times: Sequence[AttentionTime]) -> list[Block]:
    """Make the table of attention's time and bound in each kind of step, if any is known."""
    if not times:
        return []
    scale = Scale.reaching(max(kind.mean_ns for kind in times))
    columns: list[Column[AttentionTime]] = [
        Column("context", lambda kind: round(kind.context_tokens), COUNT),
        Column("mean", lambda kind: kind.mean_ns, scale.time),
        Column("share", lambda kind: kind.share, ROUGH_SHARE),
        Column("bound", lambda kind: bound_text(kind.bound, kind.of_peak)),
    ]
    lines = [GridLine(kind.kind, kind) for kind in times]
    return [Heading(f"Attention in all layers: {scale.unit} per step"), Grid("kind", lines, columns)]
