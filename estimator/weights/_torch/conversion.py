"""Gives PyTorch's arrays the shapes of their parameters, and supplies those that it leaves out."""

from __future__ import annotations

import numpy as np

from ..._checks import warn
from ..._io.params_file import misfit
from ..._mxnet import Block, Parameter
from ..._mxnet.arrays import as_type
from ..._mxnet.layers import scales_and_centres
from ..._mxnet.parameters import arrays_of, distinct_parameters
from .._formats import Listing, Stored, filled
from .._matching import Matched
from .layers import BATCH_NORMS, NORMS, RECURRENT, Layer, Pairs, warn_of_flattened_images


def converted(
    net: Block,
    layers: list[Layer],
    listing: Listing,
    pairs: Pairs,
    ignored: set[str],
    is_told: bool,
) -> Matched:
    names = {parameter: name for name, parameter in distinct_parameters(net).items()}
    keys: dict[Parameter, str] = {}
    for parameter, key in pairs:
        if keys.setdefault(parameter, key) != key:
            _warn_if_untied(keys[parameter], key, listing)
            ignored = ignored | {key}
    arrays = {key: stored for key, stored in listing.items() if key not in ignored}
    spare = set()
    for layer in layers:
        for parameter in (each for each in layer.parameters.values() if each in keys):
            if stored := listing.get(keys[parameter]):
                arrays[keys[parameter]] = reshaped(layer, parameter, stored, is_told)
        _warn_if_scale_is_lost(layer, keys, arrays)
        for parameter, stored in _left_out(layer, keys, arrays).items():
            if stored is None:
                spare.add(names[parameter])
            else:
                keys[parameter] = f"the neutral value of {names[parameter]}"
                arrays[keys[parameter]] = stored
    warn_of_flattened_images(layers)
    return Matched(arrays, {names[p]: key for p, key in keys.items() if p in names}, spare)


def reshaped(layer: Layer, parameter: Parameter, stored: Stored, is_told: bool) -> Stored:
    """PyTorch's array in the shape of Gluon's parameter."""
    shape, read = stored.shape, stored.read
    if stored.fault:
        return stored
    if shape == () and parameter.shape == (1,):
        return stored._replace(shape=(1,), read=lambda: read().reshape(1))
    if layer.has_channels_last and len(shape) > 2:
        moved = (shape[0], *shape[2:], shape[1])
        # A file that was only taken for PyTorch's may have been converted already.
        if is_told or misfit(parameter, shape) or not misfit(parameter, moved):
            return stored._replace(shape=moved, read=lambda: np.moveaxis(read(), 1, -1))
    if layer.scales_by_group and len(shape) == 1 and shape[0] and not shape[0] % parameter.shape[0]:
        by_group = as_type(read(), np.float64).reshape(parameter.shape[0], -1)
        fault = None
        if (by_group != by_group[:, :1]).any():
            fault = "differs within a group, and MXNet's GroupNorm has one value for each group"
        return stored._replace(shape=parameter.shape, read=by_group[:, 0].copy, fault=fault)
    return stored


def _neutral_values(layer: Layer) -> dict[str, int]:
    """The arrays that PyTorch's layer may lack, each with the value that has no effect."""
    if layer.is_a(*RECURRENT):
        return {key: 0 for key in layer.parameters if key.startswith("bias")}
    if not layer.is_a(*NORMS):
        return {}
    scales, centres = scales_and_centres(layer.block)
    neutral = {} if scales else {"weight": 1}
    # By default Gluon's InstanceNorm has only a shift, and PyTorch's has nothing.
    if not centres or (layer.is_a("InstanceNorm") and not scales):
        neutral["bias"] = 0
    return neutral


def optional(layers: list[Layer]) -> set[Parameter]:
    return {layer.parameters[key] for layer in layers for key in _neutral_values(layer)}


def _left_out(
    layer: Layer, keys: dict[Parameter, str], listing: Listing
) -> dict[Parameter, Stored | None]:
    """Arrays for what PyTorch's layer does without. None stands for one of unknown shape."""
    neutral = {layer.parameters[key]: value for key, value in _neutral_values(layer).items()}
    absent = [each for each in layer.parameters.values() if each not in keys]
    present = [listing[keys[each]] for each in layer.parameters.values() if each in keys]
    if not set(absent) <= set(neutral) or (layer.is_a(*RECURRENT) and len(absent) < len(neutral)):
        return {}
    if not present and any((x.asnumpy() != neutral[p]).any() for p in absent for x in arrays_of(p)):
        return {}  # the file may be for a part of the net, and this layer has learned something
    arrays: dict[Parameter, Stored | None] = {}
    for parameter in absent:
        shape = parameter.shape if min(parameter.shape) > 0 else present and present[0].shape
        arrays[parameter] = filled(shape, neutral[parameter]) if shape else None
    return arrays


def _readable(parameter: Parameter, stored: Stored) -> bool:
    return not (stored.fault or misfit(parameter, stored.shape))


def _warn_if_scale_is_lost(layer: Layer, keys: dict[Parameter, str], listing: Listing) -> None:
    if not layer.is_a(*BATCH_NORMS) or scales_and_centres(layer.block)[0]:
        return
    gamma = layer.parameters["weight"]
    stored = listing[keys[gamma]] if gamma in keys else None
    if stored and _readable(gamma, stored) and (as_type(stored.read(), np.float64) != 1).any():
        warn(
            f"{keys[gamma]} has no effect, because {layer.label} has scale=False. "
            "To get PyTorch's outputs, make that layer with scale=True."
        )


def _warn_if_untied(first: str, second: str, listing: Listing) -> None:
    one, other = listing[first], listing[second]
    if one.fault or other.fault:
        return
    if one.shape == other.shape and one.read().tobytes() == other.read().tobytes():
        return
    warn(
        f"{first} and {second} differ in the file, but are one parameter in the net, which gets "
        f"{first}. To get PyTorch's outputs, give each layer a parameter of its own."
    )
