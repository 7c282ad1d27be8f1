"""Embeddings, dense layers and convolutions."""

from __future__ import annotations

import math

import numpy as np

from ...._mxnet import Block, Parameter, layers
from ..._formats import Listing, Stored
from ..stored import StoredLayer
from .base import SCALE, SHIFT, Step, Target, viewed


class Embedding(Target):
    kind = "embedding"

    @property
    def widths(self) -> tuple[int, ...]:
        return self.parameters[0].shape[1:]


class Dense(Target):
    kind = "dense"

    @property
    def widths(self) -> tuple[int, ...]:
        return self.parameters[0].shape[:1]

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        kernel = {SCALE: viewed(arrays[SCALE], self._kernel)} if SCALE in arrays else {}
        return super().convert({**arrays, **kernel})

    def _kernel(self, kernel: np.ndarray) -> np.ndarray:
        return kernel.T


class Convolution(Dense):
    kind = "convolution"

    def __init__(self, block: Block, steps: tuple[Step, ...], own: dict[str, Parameter]) -> None:
        super().__init__(block, steps, own)
        self.options = layers.options_of(block)
        self.is_transposed = layers.is_transposed(block)
        self.is_channels_first = not self.options["layout"].endswith("C")

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.options["num_filter"],)

    def accepts(self, layer: StoredLayer) -> bool:
        if layer.variant == "depthwise" and self.options["num_group"] == 1:
            return layer.kind == self.kind and layer.shapes[0][-2:-1] == (1,)
        is_same_way = layer.variant is None or (layer.variant == "transposed") == self.is_transposed
        return super().accepts(layer) and is_same_way

    def _kernel(self, kernel: np.ndarray) -> np.ndarray:
        """From (..., in, out) to (out, in, ...). A transposed kernel has both the other way."""
        if kernel.ndim < 3:
            return kernel
        groups, channels = self.options["num_group"], self.options["num_filter"]
        is_depthwise = 1 < groups == kernel.shape[-2] and kernel.shape[-1] * groups == channels
        if is_depthwise and not self.is_transposed:
            kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
        if not self.is_channels_first:
            return np.moveaxis(kernel, -1, 0)
        return np.moveaxis(kernel, (-1, -2), (0, 1))


class Separable(Target):
    """A depthwise convolution and the pointwise one after it, which are one layer in Keras."""

    kind = "separable"

    def __init__(self, depthwise: Convolution, pointwise: Convolution) -> None:
        steps = tuple(a for a, b in zip(depthwise.steps, pointwise.steps) if a == b)
        own = {"weight": depthwise.roles[SCALE], "pointwise_kernel": pointwise.roles[SCALE]}
        own.update({role: each for role, each in pointwise.roles.items() if role == SHIFT})
        super().__init__(depthwise.block, steps, own)
        self.parts = depthwise, pointwise

    @property
    def name(self) -> str:
        return self.parts[0].name

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        first = {role: array for role, array in arrays.items() if role == SCALE}
        second = {
            SCALE if r == "pointwise_kernel" else r: x for r, x in arrays.items() if r != SCALE
        }
        return {**self.parts[0].convert(first), **self.parts[1].convert(second)}


def separable_pairs(targets: list[Target]) -> list[Separable]:
    """Each two neighbours that could be the halves of one of Keras's separable convolutions."""
    return [
        Separable(first, second)
        for first, second in zip(targets, targets[1:])
        if isinstance(first, Convolution) and SHIFT not in first.roles
        if isinstance(second, Convolution) and math.prod(second.options["kernel"]) == 1
    ]
