"""A net's layers and parameters, by the names that the same architecture has in PyTorch."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..._checks import warn
from ..._mxnet import IS_MXNET_2, Block, Parameter
from ..._mxnet.blocks import convolution_settings
from ..._mxnet.layers import attribute_parameters, children_of, flattens, is_a

BATCH_NORMS = ("BatchNorm", "BatchNormReLU")
NORMS = (*BATCH_NORMS, "InstanceNorm", "LayerNorm", "GroupNorm")
RECURRENT = ("_RNNLayer", "RNNCell", "LSTMCell", "GRUCell")
SEQUENTIALS = ("Sequential", "HybridSequential")

Pairs = list[tuple[Parameter, str]]  # each parameter with its array's name in the file

_SIDE_BY_SIDE = ("Concurrent", "HybridConcurrent", "Concatenate", "HybridConcatenate")
_MATRICES = {"i2h": "ih", "h2h": "hh", "h2r": "hr"}


class Layer(NamedTuple):
    prefix: str  # such as "features.0."
    block: Block | None  # None for a layer that only PyTorch has
    parameters: dict[str, Parameter]  # by PyTorch's names, such as "weight"

    def is_a(self, *kinds: str) -> bool:
        return is_a(self.block, *kinds)

    @property
    def label(self) -> str:
        return f"the layer {self.prefix[:-1]}" if self.prefix else "the net"

    @property
    def has_channels_last(self) -> bool:
        settings = convolution_settings(self.block)
        return settings is not None and settings[2].endswith("C")

    @property
    def scales_by_group(self) -> bool:
        return self.is_a("GroupNorm") and not IS_MXNET_2 and self.parameters["weight"].shape[0] > 0


def layers_of(block: Block, renumber: bool = True, prefix: str = "") -> Iterator[Layer]:
    """The block and all inside it. One that is in several places comes once for each.

    Gluon's layers can flatten their input and activate their output. PyTorch needs a layer for
    each, so with `renumber` these take up an index in a `Sequential`.
    """
    own = attribute_parameters(block)
    yield Layer(prefix, block, {_name(block, key): each for key, each in own.items()})
    renumbers = renumber and is_a(block, *SEQUENTIALS) and not is_a(block, *_SIDE_BY_SIDE)
    added, is_image = 0, False
    for key, child in children_of(block).items():
        if not (renumbers and key.isdecimal()):
            yield from layers_of(child, renumber, f"{prefix}{key}.")
            continue
        if is_image and flattens(child):
            yield Layer(f"{prefix}{int(key) + added}.", None, {})
            added += 1
        yield from layers_of(child, renumber, f"{prefix}{int(key) + added}.")
        if is_a(child, "BatchNormReLU") or (
            is_a(child, "Dense", "_Conv") and child.act is not None
        ):
            added += 1
            yield Layer(f"{prefix}{int(key) + added}.", None, {})
        is_image = _gives_an_image(child, is_image)


def _name(block: Block, key: str) -> str:
    if is_a(block, *NORMS):
        return {"gamma": "weight", "beta": "bias"}.get(key, key)
    if is_a(block, "PReLU") and key == "alpha":
        return "weight"
    parts = re.fullmatch(r"(?:([lr])([0-9]+)_)?(i2h|h2h|h2r)_(weight|bias)", key)
    if not (parts and is_a(block, *RECURRENT)):
        return key
    direction, depth, matrix, role = parts.groups()
    place = {None: "", "l": f"_l{depth}", "r": f"_l{depth}_reverse"}[direction]
    return f"{role}_{_MATRICES[matrix]}{place}"


def _gives_an_image(block: Block, takes_one: bool) -> bool:
    """Whether the block's output is known to have spatial axes."""
    if is_a(block, "_Conv", "_Pooling"):
        return True
    if is_a(block, *SEQUENTIALS):
        for child in children_of(block).values():
            takes_one = _gives_an_image(child, takes_one)
        return takes_one
    return takes_one and keeps_shape(block)


def keeps_shape(block: Block) -> bool:
    activations = ("Activation", "LeakyReLU", "PReLU", "ELU", "SELU", "GELU", "Swish", "SiLU")
    return is_a(block, *NORMS, *activations, "Dropout")


def warn_of_flattened_images(layers: list[Layer]) -> None:
    """A channels-last image flattens in another order than PyTorch's, unless it is one pixel."""
    pools = [f"Global{kind}Pool{rank}D" for kind in ("Avg", "Max") for rank in (1, 2, 3)]
    chosen = [layer for layer in layers if layer.is_a("_Conv", "Dense", *pools)]
    for first, second in zip(chosen, chosen[1:]):
        if first.has_channels_last and second.is_a("Dense"):
            settings = convolution_settings(first.block)
            if settings and second.parameters["weight"].shape[1] != settings[0]:
                warn(
                    f"The inputs of {second.label} keep their order, though {first.label} has its "
                    "channels last and PyTorch has them first. If the image is flattened between "
                    "them, transpose it in one of the two nets, so that both flatten it alike."
                )
