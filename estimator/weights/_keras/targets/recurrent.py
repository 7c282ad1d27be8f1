"""Recurrent layers and cells."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from ...._mxnet import Block, Parameter, layers
from ..._formats import Listing, Stored, filled
from ..stored import StoredLayer
from .base import SCALE, SHIFT, Step, Target, viewed


class Recurrent(Target):
    """A cell, or one direction of one layer of a recurrent block."""

    def __init__(
        self, block: Block, steps: tuple[Step, ...], own: dict[str, Parameter], kind: str
    ) -> None:
        super().__init__(block, steps, own)
        self.kind, self.mode = kind, layers.recurrent_mode(block) or ""
        # The last form is Gluon's own, for arrays that a script has converted already.
        self.forms = [(SCALE, "recurrent_kernel", SHIFT), (SCALE, "recurrent_kernel"), *self.forms]

    @property
    def widths(self) -> tuple[int, ...]:
        size = self.roles["h2h_weight"].shape[1]
        return size, 2 * size

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        if not {SCALE, "recurrent_kernel"} <= set(arrays):
            return super().convert(arrays)
        bias = arrays.get(SHIFT, filled(self.roles["i2h_bias"].shape, 0))
        if len(bias.shape) == 2 and bias.shape[0] == 2:  # a GRU has one for each kernel
            biases = viewed(bias, lambda x: x[0]), viewed(bias, lambda x: x[1])
        else:
            biases = bias, filled(bias.shape, 0)
        kernels = (viewed(arrays[role], np.transpose) for role in (SCALE, "recurrent_kernel"))
        return {
            parameter: array._replace(read=partial(self._in_gate_order, array))
            for parameter, array in zip(self.parameters, (*kernels, *biases))
        }

    def _in_gate_order(self, array: Stored) -> np.ndarray:
        if self.mode != "gru":
            return array.read()
        update, reset, new = np.split(array.read(), 3)
        return np.concatenate([reset, update, new])

    def fault(self, arrays: Listing, layer: StoredLayer) -> str | None:
        has_one_bias = SHIFT in arrays and len(arrays[SHIFT].shape) == 1
        if self.mode == "gru" and (has_one_bias or layer.settings.get("reset_after") is False):
            return (
                "cannot take a GRU with reset_after=False, whose formula MXNet lacks: "
                "train the Keras model with reset_after=True"
            )
        return None

    def differences(self, layer: StoredLayer) -> Iterator[str]:
        yield from self._differs(layer, "activation", self.mode.partition("_")[2] or "tanh")
        yield from self._differs(layer, "recurrent_activation", "sigmoid")
        yield from self._differs(layer, "go_backwards", False)


def recurrent_targets(
    block: Block, steps: tuple[Step, ...], own: dict[str, Parameter], direction: str
) -> Iterator[Target]:
    """A layer's parameters are called "l0_i2h_weight" and so on, and a cell's "i2h_weight"."""
    parts: dict[str, dict[str, Parameter]] = {}
    for name, parameter in own.items():
        part, role = re.fullmatch("([lr][0-9]+_)?(.*)", name).groups("")  # type: ignore[union-attr]
        parts.setdefault(part, {})[role] = parameter
    for part, parameters in parts.items():
        if "r0_" in parts:
            direction = "forward" if part.startswith("l") else "backward"
        yield Recurrent(block, steps, parameters, direction)
