"""What kind of work an op does, whichever framework named it.

Analyses and rules ask for the kind, and only this file knows the names. Names are spelled as `fields.op_name` does.
"""

from __future__ import annotations

import enum
import functools
import re

from kernelmark.model.fields import op_name


class OpKind(enum.Enum):
    """The kinds of work that rules tell apart."""

    PRODUCT = "product"
    """A matrix product, or a batch of them."""
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    """All of attention in one op."""
    SOFTMAX = "softmax"
    CAST = "cast"
    """Makes a copy in another dtype, or on another device."""
    COPY = "copy"
    """Makes a copy in the same dtype, usually for another layout."""
    OTHER = "other"


# The whole name must fit, and the first kind that fits wins. JAX's names are those with no namespace.
_NAMES = {
    OpKind.PRODUCT: r"aten\.(mm|bmm|mv|dot|addmm|baddbmm|addmv|_addmm_activation|_int_mm|_weight_int8pack_mm"
    r"|_(scaled_|grouped_|scaled_grouped_)mm(_v2)?)|dot_general",
    OpKind.CONVOLUTION: r".*convolution.*|conv_general_dilated",
    OpKind.ATTENTION: r"aten\._?(scaled_dot_product|flash|efficient|cudnn)\w*_attention\w*|dot_product_attention\w*",
    OpKind.SOFTMAX: r".*softmax.*",
    OpKind.CAST: r"aten\._to_copy|convert_element_type",
    OpKind.COPY: r"aten\.(clone|contiguous)",
}

_CHANNELS_FIRST = (
    r"aten\.(native_group_norm|(reflection|replication)_pad[23]d|(_adaptive_)?avg_pool3d|adaptive_max_pool[23]d"
    r"|fractional_max_pool[23]d|upsample_nearest3d|pixel_(un)?shuffle|im2col)(_backward)?"
    r"|torchvision\._?((ps_)?roi_(align|pool)|deform_conv2d)(_backward)?"
)
_AS_CALLED = {"aten._local_scalar_dense": "aten::item"}


@functools.lru_cache(4096)
def kind_of_op(op: str) -> OpKind:
    """Return the kind of an op, such as `OpKind.PRODUCT` for `aten.mm` or `dot_general`."""
    return next((kind for kind, names in _NAMES.items() if re.fullmatch(names, op)), OpKind.OTHER)


def is_plain_transfer(op: str) -> bool:
    """Tell whether an op only hands data to the program, as `.item()` and `.cpu()` do."""
    return op in ("aten._local_scalar_dense", "aten.item", "aten.equal", "aten._to_copy", "aten.to", "aten.copy_")


def is_grouped_product(op: str) -> bool:
    """Tell whether an op makes one matrix product for each of some groups, such as a mixture's experts."""
    return "grouped_mm" in op


def is_lookup(op: str) -> bool:
    """Tell whether an op picks entries from a table, so that its result may be far larger than its inputs."""
    return op in ("aten.index", "aten.index_select", "aten.gather", "aten.embedding")


def needs_channels_first(op: str) -> bool:
    """Tell whether an op's CUDA kernel takes only NCHW, so that PyTorch copies any other input and returns NCHW."""
    return bool(re.fullmatch(_CHANNELS_FIRST, op))


def plans_for_each_shape(op: str) -> bool:
    """Tell whether an op's library works on the host for long whenever it meets a new shape."""
    return "cudnn_attention" in op


def is_pytorch_op(name: str) -> bool:
    """Tell whether a name is that of one of PyTorch's own ops, in either of its spellings."""
    return name.startswith(("aten::", "aten."))


def short_op(op: str) -> str:
    """Drop the namespace that all of a framework's own ops share: `add` for `aten.add`."""
    return op.removeprefix("aten.")


def as_called(range_name: str) -> str:
    """Return the name by which users know an op.

    Our own recordings hold no composite ops, and nobody knows `item` by the op inside it."""
    return _AS_CALLED.get(op_name(range_name), range_name)
