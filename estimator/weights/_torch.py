"""Pairs the arrays of a PyTorch `state_dict` with the parameters of a net, and converts them."""

from __future__ import annotations

import re
from functools import partial
from typing import NamedTuple

import numpy as np

from .._checks import warn
from .._io.params_file import misfit
from .._mxnet import Block, Parameter
from .._mxnet.arrays import as_type
from .._mxnet.layer_parts import attribute_parameters, scales_and_centres
from .._mxnet.parameters import arrays_of, distinct_parameters, structural_names
from ._formats import Listing, Stored
from ._torch_layers import (
    BATCH_NORMS,
    COUNTER,
    NORMS,
    RECURRENT,
    Layer,
    layers_of,
    warn_of_flattened_images,
)
from ._torch_order import by_order

# What DataParallel and torch.compile add to the names of the module that they wrap.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_ONLY_IN_TORCH = re.compile(rf"{COUNTER}|(weight|bias)_(ih|hh|hr)(_l[0-9]+(_reverse)?)?")
_OTHER_NAMES = {"gamma": ("weight", "scale"), "beta": ("bias",)}

_Pairs = list[tuple[Parameter, str]]


class Pairing(NamedTuple):
    listing: Listing  # the file's arrays, as the net needs them
    pairs: dict[str, str]  # from the net's structural names to the listing's names
    spare: set[str]  # the parameters that need no array


def paired(net: Block, listing: Listing, match: str | None, layout: str) -> Pairing | None:
    """Pair the arrays as PyTorch's, or return None if the file is not to be read as PyTorch's."""
    if layout == "tensorflow":
        return None
    is_told, own = layout == "torch", structural_names(net)
    is_torch = is_told or any(_shows_torch(key, x, key in own) for key, x in listing.items())
    if match != "name" and all(re.fullmatch(r"(arr_)?[0-9]+", key) for key in listing):
        if not is_told:
            return None
        layers = list(layers_of(net))
        return _converted(net, layers, listing, *_by_position(layers, listing), is_told)
    counters = {key for key in listing if key.rpartition(".")[2] == COUNTER and key not in own}
    weights = {key: stored for key, stored in listing.items() if key not in counters}
    if match != "order":
        layers, pairs = _by_name(net, weights, is_torch)
        if not (is_told or (pairs and (is_torch or _fits_better(layers, pairs, own)))):
            return None
    elif is_torch:
        layers = list(layers_of(net))
        pairs = _by_order(layers, weights, is_told)
        # Layers that divide their arrays in another way may still have them in the same order.
        if not is_told and not _is_whole(weights, pairs, len(distinct_parameters(net))):
            return None
    else:
        return None
    return _converted(net, layers, listing, pairs, counters, is_told)


def _shows_torch(key: str, stored: Stored, is_own: bool) -> bool:
    last = key.rpartition(".")[2]
    is_scale = last == "weight" and len(stored.shape) == 1
    is_typical = is_scale or bool(_ONLY_IN_TORCH.fullmatch(last) or _WRAPPERS.match(key))
    return stored.is_torch or (is_typical and not is_own)


def _fits_better(layers: list[Layer], pairs: _Pairs, own: dict[str, Parameter]) -> bool:
    """Whether a file that could be from either library gains by PyTorch's rules, at no risk."""
    if any(layer.has_channels_last for layer in layers):
        return False
    found = {parameter for parameter, _ in pairs}
    absent = set(own.values()) - found
    return (
        any(own.get(key) is not parameter for parameter, key in pairs)
        or len(found) < len(pairs)
        or bool(absent and absent <= _optional(layers))
    )


def _by_name(net: Block, listing: Listing, is_torch: bool) -> tuple[list[Layer], _Pairs]:
    """Pair by PyTorch's indices in each `Sequential`, or by Gluon's if the file has those."""
    keys = {**{_WRAPPERS.sub("", key): key for key in listing}, **{key: key for key in listing}}
    plain, renumbered = list(layers_of(net, renumber=False)), list(layers_of(net))
    by_gluons, by_torchs = _named(plain, keys), _named(renumbered, keys)
    taken = {key for _, key in by_gluons}
    left = ((p, keys.get(name)) for name, p in structural_names(net).items())
    by_gluons += [(parameter, key) for parameter, key in left if key and key not in taken]
    added = tuple(layer.prefix for layer in renumbered if layer.block is None)
    if added and not any(key.startswith(added) for key in keys):
        # Gluon's own files have gaps in their indices too, so they must fit in full.
        is_whole = len(by_torchs) == len(listing) > len(by_gluons)
        if is_whole or (is_torch and len(by_torchs) >= len(by_gluons)):
            return renumbered, by_torchs
    return plain, by_gluons


def _named(layers: list[Layer], keys: dict[str, str]) -> _Pairs:
    pairs = []
    for layer in (each for each in layers if each.parameters):
        attributes = attribute_parameters(layer.block)
        for (last, parameter), attribute in zip(layer.parameters.items(), attributes):
            others = [x for x in _OTHER_NAMES.get(attribute, ()) if x not in attributes]
            names = (layer.prefix + each for each in (last, attribute, *others))
            if key := next((keys[name] for name in names if name in keys), None):
                pairs.append((parameter, key))
    return pairs


def _by_order(layers: list[Layer], listing: Listing, is_told: bool) -> _Pairs:
    homes = {parameter: layer for layer in layers for parameter in layer.parameters.values()}

    def fits(parameter: Parameter, key: str) -> bool:
        stored = _reshaped(homes[parameter], parameter, listing[key], is_told)
        return misfit(parameter, stored.shape) is None

    return by_order(layers, listing, fits, _optional(layers))


def _is_whole(listing: Listing, pairs: _Pairs, count: int) -> bool:
    """False if the file has an array for each parameter, and some of them found no partner."""
    if len(listing) != count or len(pairs) == count:
        return True
    warn(
        "The file's layers are not of the net's kinds, so its arrays are paired by their positions "
        "alone. Check the net's outputs, or name its parameters as the file does."
    )
    return False


def _by_position(layers: list[Layer], listing: Listing) -> tuple[_Pairs, set[str]]:
    """Pair the unnamed values of a `state_dict`. Also returns those that count batches."""
    pairs: _Pairs = []
    keys, counters = list(listing), set()
    for layer in layers:
        own = list(layer.parameters.values())
        pairs += zip(own, keys)
        del keys[: len(own)]
        if layer.is_a(*BATCH_NORMS) and keys and listing[keys[0]].shape == ():
            counters.add(keys.pop(0))
    return pairs, counters


def _converted(
    net: Block,
    layers: list[Layer],
    listing: Listing,
    pairs: _Pairs,
    ignored: set[str],
    is_told: bool,
) -> Pairing:
    names = {parameter: name for name, parameter in distinct_parameters(net).items()}
    keys: dict[Parameter, str] = {}
    for parameter, key in pairs:
        if keys.setdefault(parameter, key) != key:
            _warn_if_untied(keys[parameter], key, listing)
            ignored = ignored | {key}
    converted = {key: stored for key, stored in listing.items() if key not in ignored}
    spare = set()
    for layer in layers:
        for parameter in (each for each in layer.parameters.values() if each in keys):
            if stored := listing.get(keys[parameter]):
                converted[keys[parameter]] = _reshaped(layer, parameter, stored, is_told)
        _warn_if_scale_is_lost(layer, keys, converted)
        for parameter, stored in _left_out(layer, keys, converted).items():
            if stored is None:
                spare.add(names[parameter])
            else:
                keys[parameter] = f"the neutral value of {names[parameter]}"
                converted[keys[parameter]] = stored
    warn_of_flattened_images(layers)
    return Pairing(converted, {names[p]: key for p, key in keys.items() if p in names}, spare)


def _reshaped(layer: Layer, parameter: Parameter, stored: Stored, is_told: bool) -> Stored:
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


def _optional(layers: list[Layer]) -> set[Parameter]:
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
        arrays[parameter] = (
            Stored(shape, partial(np.full, shape, neutral[parameter])) if shape else None
        )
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
