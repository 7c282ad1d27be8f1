"""What Gluon's blocks and losses keep in private attributes."""

from __future__ import annotations

from typing import Any

from . import Array, Block, mx


def traced_graph(block: Block) -> Any:
    """The symbol of a hybridized block that has run, or None."""
    graph = getattr(block, "_cached_graph", None)
    return graph[1] if graph else None


def static_statistics(block: Block) -> list[Array]:
    """The arrays that are not trained, such as BatchNorm's, in parts with `static_shape=True`."""
    if not getattr(block, "_active", False):
        children = getattr(block, "_children", {}).values()
        return [array for child in children for array in static_statistics(child)]
    if not dict(block._flags).get("static_shape"):
        return []
    if getattr(block, "_cached_op", None) is None:
        parameters = list(block.collect_params().values())
    else:  # which is much quicker
        parameters = [x[-1] for x in block._cached_op_args if not x[0]]
    return [array for x in parameters if x.grad_req == "null" for array in x._data or ()]


def softmax_settings(loss: Block) -> tuple[int, bool]:
    """The class axis of a softmax loss, and whether its labels are class indices."""
    return getattr(loss, "_axis", -1), getattr(loss, "_sparse_label", True)


def batch_axis_of(loss: Block) -> int | None:
    return getattr(loss, "_batch_axis", None)


def takes_probabilities(sigmoid_loss: Block) -> bool:
    return sigmoid_loss._from_sigmoid


def convolution_settings(block: Block) -> tuple[int, int, str] | None:
    """The output channels, groups and layout, or None for another kind of block."""
    if not isinstance(block, mx.gluon.nn.conv_layers._Conv):
        return None
    return block._channels, block._kwargs["num_group"], block._kwargs["layout"]
