"""Pairs the arrays of a file with the parameters of a net."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from .._checks import warn
from .._mxnet import Block
from .._mxnet.parameters import distinct_parameters, structural_names
from ._formats import Listing

_TENSORFLOW_NAMES = {
    "kernel": "weight",
    "depthwise_kernel": "weight",
    "embeddings": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# Other libraries call a normalisation layer's scale and shift as they do a dense layer's arrays.
_NORMALISING = {"weight": "gamma", "scale": "gamma", "bias": "beta"}
COUNTER = "num_batches_tracked"


class Matched(NamedTuple):
    listing: Listing  # the file's arrays, as the net needs them
    pairs: dict[str, str]  # from the net's structural names to the listing's names
    spare: set[str]  # the parameters that need no array


def matched(net: Block, listing: Listing, match: str | None) -> Matched:
    """Pair arrays that are in MXNet's layout already."""
    listing = weights_among(listing, net)
    if not (match == "order" or (match is None and is_positional(listing))):
        return Matched(listing, by_name(net, list(listing)), set())
    pairs = _by_order(list(distinct_parameters(net)), list(listing))
    shapes = {key: stored.shape for key, stored in listing.items()}
    is_sorted = any(stored.is_sorted for stored in listing.values())
    if is_sorted and (alike := _order_is_a_guess(pairs, shapes)):
        warn(
            f"The file records no order, so its arrays are taken by their sorted names, and "
            f"{' and '.join(alike)} would fit in each other's place. If that is not the net's "
            "order, name the net's layers as the file does, and match by name."
        )
    return Matched(listing, pairs, set())


def weights_among(stored: Listing, net: Block) -> Listing:
    """The arrays, without the count of batches that PyTorch keeps in each BatchNorm."""
    own = structural_names(net)
    return {k: x for k, x in stored.items() if k in own or split_name(k)[1] != COUNTER}


def split_name(name: str) -> tuple[str, str]:
    """Split "body.0.weight" into "body.0." and "weight". TensorFlow's names are split alike."""
    layer, dot, last = name.removesuffix(":0").replace("/", ".").rpartition(".")
    return layer + dot, last


def role_of(name: str) -> str:
    """One word for what an array does in its layer, whichever library named it."""
    last = _TENSORFLOW_NAMES.get(split_name(name)[1], split_name(name)[1])
    return _NORMALISING.get(last, last)


def _by_order(own: list[str], stored: list[str]) -> dict[str, str]:
    """Pair by position, but within a layer by name where the names fit.

    A file that is sorted by name has a layer's "bias" before its "weight".
    """
    pairs = dict(zip(own, stored))
    for _, group in groupby(list(pairs), lambda name: split_name(name)[0]):
        names = list(group)
        by_role = {role_of(pairs[name]): pairs[name] for name in names}
        is_one_layer = len({split_name(key)[0] for key in by_role.values()}) == 1
        if is_one_layer and sorted(by_role) == sorted(map(role_of, names)):
            pairs.update({name: by_role[role_of(name)] for name in names})
    return pairs


def _order_is_a_guess(pairs: dict[str, str], shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """Two arrays that sorting by name may have swapped unnoticed, or an empty list."""
    kinds: dict[tuple[tuple[int, ...], str], str] = {}
    for name, key in pairs.items():
        other = kinds.setdefault((shapes[key], role_of(key)), key)
        if name != key and without_numbers(other) != without_numbers(key):
            return [other, key]
    return []


def without_numbers(name: str) -> str:
    """Names that differ only in their numbers are sorted by those, which is no guess."""
    return re.sub("[0-9]+", "", name)


def is_only_in_torch(name: str) -> bool:
    """Whether no layer of Gluon's, and some layer of PyTorch's, has an array of this name."""
    pattern = rf"{COUNTER}|(weight|bias)_(ih|hh|hr)(_l[0-9]+(_reverse)?)?"
    return re.fullmatch(pattern, name.rpartition(".")[2]) is not None


def is_positional(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"(arr_)?[0-9]+", name) for name in names)


def _without_counters(names: Iterable[str]) -> dict[str, str]:
    """Renumber the layers from 0, so that "dense7_bias" of one process is "dense0_bias"."""
    tokens = {name: name.split("_") for name in names}
    for depth in range(max(map(len, tokens.values()), default=0)):
        families = defaultdict(list)
        for parts in tokens.values():
            if match := re.fullmatch(r"([a-z].*?)([0-9]+)", "".join(parts[depth : depth + 1])):
                families[(*parts[:depth], match[1])].append((int(match[2]), parts))
        for family, members in families.items():
            places = {x: i for i, x in enumerate(sorted({number for number, _ in members}))}
            for number, parts in members:
                parts[depth] = f"{family[-1]}{places[number]}"
    return {name: "_".join(parts) for name, parts in tokens.items()}


def by_name(net: Block, stored: list[str], *, tensorflow: bool = False) -> dict[str, str]:
    """Pair each parameter with the array that has its structural name, or MXNet's name for it."""
    own = {parameter: name for name, parameter in distinct_parameters(net).items()}
    if stored and all(name.startswith(("arg:", "aux:")) for name in stored):  # from `export`
        plain = _without_counters(name[4:] for name in stored)
        in_file = {plain[name[4:]]: name for name in stored}
        ours = _without_counters(parameter.name for parameter in own)
        return {own[p]: in_file[ours[p.name]] for p in own if ours[p.name] in in_file}
    aliases = {parameter.name: parameter for parameter in own}
    aliases.update({p.name.removeprefix(getattr(net, "prefix", "")): p for p in own})
    aliases.update(structural_names(net))
    pairs: dict[str, str] = {}
    for name in stored:
        layer, last = split_name(name)
        candidates = [name]
        if tensorflow and last:
            candidates.append(layer + _TENSORFLOW_NAMES.get(last, last))
        if last in _NORMALISING:
            candidates.append(layer + _NORMALISING[last])
        if key := next((each for each in candidates if each in aliases), None):
            pairs.setdefault(own[aliases[key]], name)
    return pairs
