"""What Gluon's blocks and losses keep in private attributes."""

from __future__ import annotations

from typing import Any

from . import Block, mx


def traced_graph(block: Block) -> Any:
    """The symbol of a hybridized block that has run, or None."""
    graph = getattr(block, "_cached_graph", None)
    return graph[1] if graph else None


def softmax_settings(loss: Block) -> tuple[int, bool]:
    """The class axis of a softmax loss, and whether its labels are class indices."""
    return getattr(loss, "_axis", -1), getattr(loss, "_sparse_label", True)


def takes_probabilities(sigmoid_loss: Block) -> bool:
    return sigmoid_loss._from_sigmoid


def convolution_settings(block: Block) -> tuple[int, int, str] | None:
    """The output channels, groups and layout, or None for another kind of block."""
    if not isinstance(block, mx.gluon.nn.conv_layers._Conv):
        return None
    return block._channels, block._kwargs["num_group"], block._kwargs["layout"]
