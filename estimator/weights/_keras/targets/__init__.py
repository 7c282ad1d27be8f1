"""A net's layers, each with the arrays that its Keras twin has and how to convert them."""

from __future__ import annotations

from ...._mxnet import Block, Parameter, layers, mx
from .base import STATISTICS, Step, Target
from .kernels import Convolution, Dense, Embedding
from .norms import BatchNorm, Norm, PReLU
from .recurrent import recurrent_targets


def targets_in(net: Block) -> list[Target]:
    """The net's layers in the order that it declares them. A shared parameter counts once."""
    targets: list[Target] = []
    seen: set[Parameter] = set()

    def visit(block: Block, steps: tuple[Step, ...], direction: str) -> None:
        own = layers.attribute_parameters(block)
        fresh = {name: each for name, each in own.items() if each not in seen}
        seen.update(own.values())
        if fresh and fresh == own and layers.recurrent_mode(block):
            targets.extend(recurrent_targets(block, steps, own, direction))
        elif fresh:
            targets.append(_class_for(block, fresh)(block, steps, fresh))
        for key, child in layers.children_of(block).items():
            if isinstance(block, mx.gluon.rnn.BidirectionalCell):
                direction = "forward" if key == "l_cell" else "backward"
            visit(child, (*steps, Step(key, layers.chosen_name(child, block))), direction)

    visit(net, (), "recurrent")
    return targets


def _class_for(block: Block, own: dict[str, Parameter]) -> type[Target]:
    nn = mx.gluon.nn
    if {"gamma", "beta", *STATISTICS} == set(own) and "eps" in layers.options_of(block):
        return BatchNorm
    if isinstance(block, (nn.LayerNorm, nn.GroupNorm, nn.InstanceNorm)) and len(own) == 2:
        return Norm
    if layers.is_a(block, "_Conv") and "weight" in own:
        return Convolution
    classes = {nn.Dense: Dense, nn.Embedding: Embedding, nn.PReLU: PReLU}
    return next((ours for theirs, ours in classes.items() if isinstance(block, theirs)), Target)
