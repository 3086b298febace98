"""Which work is the forward pass and which is the backward pass. The optimizer's is neither."""

from __future__ import annotations

import numpy as np

from kernelmark.model.arrays import Bools
from kernelmark.model.fields import CLASS
from kernelmark.model.kinds import is_optimizers_scope
from kernelmark.model.labelled import Label


def passes(table: list[Label]) -> tuple[Bools, Bools]:
    """Tell, for each label and last for events with none, whether it is of the forward and of the backward pass.

    Nothing is a forward pass in a trace with no backward pass."""
    labels = [*table, Label(())]
    trained_roots = {label.path[:1] for label in labels if label.is_backward}

    def is_forward(label: Label) -> bool:
        if not trained_roots or label.is_backward or any(map(is_optimizers_scope, label.path)):
            return False
        # Where backward work has its scopes, one that has none is beside the model, as loading data or clipping is.
        return label.path[:1] in trained_roots or CLASS in label.fields or trained_roots == {()}

    return np.array(list(map(is_forward, labels))), np.array([label.is_backward for label in labels])
