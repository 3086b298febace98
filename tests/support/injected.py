"""Checks on programs in which a kernel's grid is the number in its innermost range's name."""

from tests.support.live import events_of


def kernels_of(result):
    return [event for eager in (False, True) for event in events_of(result, eager=eager) if event.type == "kernel"]


def mislabelled(result):
    return [(each.size, each.label) for each in kernels_of(result) if each.label.split("/")[-1] != f"n{each.size}"]


UPDATED_BODIES = sorted((grid, "") for grid in [204, 205, 207, *[209, 210, 211, 212, 213] * 3] * 2)
"""In every_graph.cu. After an update CUPTI 13.0 still reports a body's old grids, which fit no node."""
