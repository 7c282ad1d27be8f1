"""Pairs the arrays of a PyTorch `state_dict` with a net's parameters. It is imported on use."""

from __future__ import annotations

import re

from ..._checks import warn
from ..._io.params_file import misfit
from ..._mxnet import Block, Parameter
from ..._mxnet.layers import attribute_parameters
from ..._mxnet.parameters import distinct_parameters, structural_names
from .._formats import Listing, Stored
from .._matching import Matched, is_only_in_torch, is_positional, weights_among
from .conversion import converted, optional, reshaped
from .layers import BATCH_NORMS, Layer, Pairs, layers_of
from .order import by_order

# What DataParallel and torch.compile add to the names of the module that they wrap.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_OTHER_NAMES = {"gamma": ("weight", "scale"), "beta": ("bias",)}


def matched(net: Block, listing: Listing, match: str | None, is_told: bool) -> Matched | None:
    """Pair the arrays as PyTorch's, or return None if the file is not to be read as PyTorch's."""
    own = structural_names(net)
    is_torch = is_told or any(_shows_torch(key, x, key in own) for key, x in listing.items())
    if match != "name" and is_positional(listing):
        if not is_told:
            return None
        layers = list(layers_of(net))
        return converted(net, layers, listing, *_by_position(layers, listing), is_told)
    weights = weights_among(listing, net)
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
    return converted(net, layers, weights, pairs, set(), is_told)


def _shows_torch(key: str, stored: Stored, is_own: bool) -> bool:
    last = key.rpartition(".")[2]
    is_scale = last == "weight" and len(stored.shape) == 1
    is_typical = is_scale or is_only_in_torch(key) or bool(_WRAPPERS.match(key))
    return stored.is_torch or (is_typical and not is_own)


def _fits_better(layers: list[Layer], pairs: Pairs, own: dict[str, Parameter]) -> bool:
    """Whether a file that could be from either library gains by PyTorch's rules, at no risk."""
    if any(layer.has_channels_last for layer in layers):
        return False
    found = {parameter for parameter, _ in pairs}
    absent = set(own.values()) - found
    return (
        any(own.get(key) is not parameter for parameter, key in pairs)
        or len(found) < len(pairs)
        or bool(absent and absent <= optional(layers))
    )


def _by_name(net: Block, listing: Listing, is_torch: bool) -> tuple[list[Layer], Pairs]:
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


def _named(layers: list[Layer], keys: dict[str, str]) -> Pairs:
    pairs = []
    for layer in (each for each in layers if each.parameters):
        attributes = attribute_parameters(layer.block)
        for (last, parameter), attribute in zip(layer.parameters.items(), attributes):
            others = [x for x in _OTHER_NAMES.get(attribute, ()) if x not in attributes]
            names = (layer.prefix + each for each in (last, attribute, *others))
            if key := next((keys[name] for name in names if name in keys), None):
                pairs.append((parameter, key))
    return pairs


def _by_order(layers: list[Layer], listing: Listing, is_told: bool) -> Pairs:
    homes = {parameter: layer for layer in layers for parameter in layer.parameters.values()}

    def fits(parameter: Parameter, key: str) -> bool:
        stored = reshaped(homes[parameter], parameter, listing[key], is_told)
        return misfit(parameter, stored.shape) is None

    return by_order(layers, listing, fits, optional(layers))


def _is_whole(listing: Listing, pairs: Pairs, count: int) -> bool:
    """False if the file has an array for each parameter, and some of them found no partner."""
    if len(listing) != count or len(pairs) == count:
        return True
    warn(
        "The file's layers are not of the net's kinds, so its arrays are paired by their positions "
        "alone. Check the net's outputs, or name its parameters as the file does."
    )
    return False


def _by_position(layers: list[Layer], listing: Listing) -> tuple[Pairs, set[str]]:
    """Pair the unnamed values of a `state_dict`. Also returns those that count batches."""
    pairs: Pairs = []
    keys, counters = list(listing), set()
    for layer in layers:
        own = list(layer.parameters.values())
        pairs += zip(own, keys)
        del keys[: len(own)]
        if layer.is_a(*BATCH_NORMS) and keys and listing[keys[0]].shape == ():
            counters.add(keys.pop(0))
    return pairs, counters
