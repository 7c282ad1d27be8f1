"""Normalisation layers and PReLU, which have a value for each channel."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from ...._mxnet import Block, Parameter, layers, mx
from ..._formats import Listing, Stored, filled
from ..stored import StoredLayer
from .base import SCALE, SHIFT, Form, Step, Target, viewed


class PReLU(Target):
    """Keras has a slope for each element of a sample, unless `shared_axes` says otherwise."""

    kind = "prelu"

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        return super().convert({role: viewed(x, self._slopes) for role, x in arrays.items()})

    def _slopes(self, slopes: np.ndarray) -> np.ndarray:
        last_axis = np.atleast_1d(slopes[(0,) * (slopes.ndim - 1)])
        return last_axis[:1] if self.parameters[0].shape == (1,) else last_axis

    def fault(self, arrays: Listing, layer: StoredLayer) -> str | None:
        slopes = arrays["alpha"].read()
        if (slopes == self._slopes(slopes)).all():
            return None
        if (slopes == slopes[(0,) * (slopes.ndim - 1)]).all():
            return f"is one slope, and the file has {slopes.shape[-1]}: give PReLU in_channels"
        return (
            f"has a slope for each channel, and the file has one for each position too, "
            f"{slopes.shape}: that needs a block of your own, or shared_axes in Keras"
        )


class Norm(Target):
    """Keras leaves out a scale or a shift that is turned off, and Gluon keeps ones or zeros."""

    kind = "norm"

    def __init__(self, block: Block, steps: tuple[Step, ...], own: dict[str, Parameter]) -> None:
        super().__init__(block, steps, own)
        self.options = layers.options_of(block)
        is_on = dict(zip((SCALE, SHIFT), layers.scales_and_centres(block)))
        whole = self.forms[0]
        self.forms = list(dict.fromkeys([tuple(x for x in whole if is_on.get(x, True)), whole]))

    def accepts(self, layer: StoredLayer) -> bool:
        variant = "layer" if isinstance(self.block, mx.gluon.nn.LayerNorm) else "group"
        return super().accepts(layer) and layer.variant in (None, variant)

    def _named_forms(self, layer: StoredLayer) -> list[Form]:
        if not layer.array_names:
            return self.forms
        always = self.forms[-1][2:]
        return [(*x, *always) for size in range(3) for x in combinations((SCALE, SHIFT), size)]

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        shape = next(iter(arrays.values())).shape if arrays else self.parameters[0].shape
        complete = {SCALE: filled(shape, 1), SHIFT: filled(shape, 0), **arrays}
        return super().convert({role: viewed(x, self._by_group) for role, x in complete.items()})

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        """MXNet 1's GroupNorm has a scale and a shift for each group, not for each channel."""
        groups = self.options.get("num_groups")
        is_by_group = self.parameters[0].shape == (groups,) and values.ndim == 1
        if not (groups and is_by_group) or len(values) % groups:
            return values
        return values[:: len(values) // groups or 1]

    def fault(self, arrays: Listing, layer: StoredLayer) -> str | None:
        if self.options.get("fix_gamma") and SCALE in arrays and (arrays[SCALE].read() != 1).any():
            return "belongs to a BatchNorm that would ignore the file's scale: give it scale=True"
        for array in arrays.values() if "num_groups" in self.options else ():
            values = array.read()
            kept = self._by_group(values)
            if (values != np.repeat(kept, len(values) // len(kept))).any():
                return (
                    "has one value for each group, as GroupNorm has in MXNet 1, and the file's "
                    "differ within a group: use a block with a gamma and a beta for each channel"
                )
        return None

    def differences(self, layer: StoredLayer) -> Iterator[str]:
        yield from self._differs(layer, "epsilon", self.options.get("eps"))
        if "num_groups" in self.options and layer.settings.get("groups", -1) > 0:
            yield from self._differs(layer, "groups", self.options["num_groups"])


class BatchNorm(Norm):
    kind = "batch_norm"
