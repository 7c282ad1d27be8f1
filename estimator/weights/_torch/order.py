"""Pairs PyTorch's layers with a net's by their order, among the layers of each kind.

A `.safetensors` file is sorted by name, so "bn1" comes before "conv1". Within a kind, such as the
convolutions, sorting mostly keeps the order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..._checks import warn
from ..._mxnet import Parameter
from .._formats import Listing
from .._matching import COUNTER, without_numbers
from .layers import Layer, Pairs

Fits = Callable[[Parameter, str], bool]

_ROLES = {"gamma": "weight", "scale": "weight", "beta": "bias"}


class _Group(NamedTuple):
    """Arrays that are paired together: a layer's, or a single one of a layer of unknown kind."""

    name: str
    members: dict[str, Any]  # parameters, or the file's keys, by what they do in the layer


def _by_kind(
    layers: Iterable[tuple[str, dict[str, Any]]], rank: Callable[[Any], int]
) -> dict[object, list[_Group]]:
    kinds: dict[object, list[_Group]] = defaultdict(list)
    for prefix, members in layers:
        roles = members
        if "weight" not in members:
            roles = {_ROLES.get(key, key): each for key, each in members.items()}
        mark = next((x for x in ("running_mean", "weight_ih", "weight_ih_l0") if x in roles), None)
        if mark or "weight" in roles:
            kinds[mark or ("weight", rank(roles["weight"]))].append(_Group(prefix[:-1], roles))
        else:
            for key, each in members.items():
                kinds[rank(each)].append(_Group(prefix + key, {"": each}))
    return kinds


def by_order(layers: list[Layer], listing: Listing, fits: Fits, optional: set[Parameter]) -> Pairs:
    """Pair the parameters with the file's keys. The file need not have those in `optional`."""
    in_file: dict[str, dict[str, str]] = defaultdict(dict)
    for key in listing:
        prefix, dot, last = key.rpartition(".")
        if last != COUNTER:
            in_file[prefix + dot][last] = key
    stored = _by_kind(in_file.items(), lambda key: len(listing[key].shape) or 1)
    own = _by_kind(((x.prefix, x.parameters) for x in layers), lambda x: len(x.shape or ()))
    is_sorted = any(each.is_sorted for each in listing.values())

    def suits(ours: _Group, theirs: _Group) -> bool:
        return all(fits(*pair) for pair in _members(ours, theirs))

    pairs: Pairs = []
    doubts = []
    for kind, groups in own.items():
        others = stored[kind]
        if len(groups) > len(others):
            groups = _needed(groups, optional)
        couples = (_first_that_suit if is_sorted else _in_step)(groups, others, suits)
        doubts += _doubts(couples, groups, others, suits, is_sorted)
        pairs += [pair for couple in couples for pair in _members(*couple)]
        # The layers that are left get only the arrays that do not fit, for the report.
        left = zip(_without(groups, couples), _without(others, couples))
        pairs += [pair for couple in left for pair in _members(*couple) if not fits(*pair)]
    if doubts:
        sorting = "The file records no order, so its layers are taken by their sorted names. "
        warn(
            f"{sorting if is_sorted else ''}The order leaves a doubt: {doubts[0]}. If the layers "
            "were paired wrongly, name the net's layers as the file does, and match by name."
        )
    return pairs


_Couples = list[tuple[_Group, _Group]]
_Suits = Callable[[_Group, _Group], bool]


def _members(ours: _Group, theirs: _Group) -> Pairs:
    return [(x, theirs.members[role]) for role, x in ours.members.items() if role in theirs.members]


def _without(groups: list[_Group], couples: _Couples) -> list[_Group]:
    taken = {id(group) for couple in couples for group in couple}
    return [group for group in groups if id(group) not in taken]


def _needed(groups: list[_Group], optional: set[Parameter]) -> list[_Group]:
    """Without the layers that a file may lack: those that repeat others, or have no effect."""
    known, needed = set(optional), []
    for group in groups:
        if not known.issuperset(group.members.values()):
            needed.append(group)
        known.update(group.members.values())
    return needed


def _in_step(groups: list[_Group], others: list[_Group], suits: _Suits) -> _Couples:
    """If one side has more layers, a misfit may be one of those, so nothing after it is paired."""
    couples = []
    for couple in zip(groups, others):
        if len(groups) != len(others) and not suits(*couple):
            break
        couples.append(couple)
    return couples


def _first_that_suit(groups: list[_Group], others: list[_Group], suits: _Suits) -> _Couples:
    couples, free = [], list(others)
    for group in groups:
        if other := next((each for each in free if suits(group, each)), None):
            couples.append((group, other))
            free.remove(other)
    return couples


def _doubts(
    couples: _Couples, groups: list[_Group], others: list[_Group], suits: _Suits, is_sorted: bool
) -> list[str]:
    """Another way to pair the layers, in words, or an empty list."""
    unfilled, unused = _without(groups, couples), _without(others, couples)
    for ours, theirs in couples:
        if ours.name == theirs.name:
            continue
        stem = without_numbers(theirs.name)
        unlike = [x for x in others if is_sorted and without_numbers(x.name) != stem]
        if rival := next((x for x in (*unused, *unlike) if suits(ours, x)), None):
            return [f"the file's {theirs.name} and {rival.name} would fit in each other's place"]
        if rival := next((x for x in unfilled if suits(x, theirs)), None):
            return [f"{theirs.name} would fit the net's {rival.name} as well as its {ours.name}"]
    return []
