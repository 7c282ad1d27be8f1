"""Pairs the layers of a Keras file with a net's: by name, then by nesting, then by order.

Keras lists a functional model's layers by their depth, and a Keras 3 file keeps an order only among
the layers of one class in one model. So order alone is not always enough, and a pair that rests on
a guess is recorded as a doubt.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations, permutations
from typing import TypeVar

from ..._mxnet import Parameter
from .._formats import naturally
from .alignment import align
from .dataflow import Dataflow
from .stored import StoredLayer, class_named, series
from .targets.base import Target
from .targets.kernels import Convolution, Separable

Pairs = dict[Target, StoredLayer]
Layer = TypeVar("Layer", Target, StoredLayer)

# Layers with kernels come first, as they tell apart the layers that directly follow them.
_FOLLOWERS = ("batch_norm", "norm", "prelu")
_KINDS = (
    *("separable", "convolution", "dense", "embedding", "recurrent", "forward", "backward"),
    *_FOLLOWERS,
    "custom",
)


class Pairing:
    """Collects the pairs. A pair's shapes may differ, if the layer has been resized."""

    def __init__(self, targets: list[Target], flow: Dataflow, skip: bool) -> None:
        self.pairs: Pairs = {}
        self.doubts: list[tuple[StoredLayer, StoredLayer]] = []  # they may have been swapped
        self.undecided: list[Target] = []  # left out, as they might have got another's arrays
        self._flow, self._skip = flow, skip
        self._declared = {target: index for index, target in enumerate(targets)}
        self._sources: dict[Parameter, StoredLayer] = {}

    def add(self, pairs: Pairs) -> None:
        self.pairs.update(pairs)
        self._sources.update({p: x for target, x in pairs.items() for p in target.parameters})

    def precedes(self, first: Target, second: Target) -> bool:
        """Whether a functional model must list the first before the second."""
        if first.block is second.block:  # the layers of one recurrent block
            return self._declared[first] < self._declared[second]
        a, b = first.parameters[0], second.parameters[0]
        if self._flow.feeds(a, b) or self._flow.feeds(b, a):
            return self._flow.feeds(a, b)
        if first.kind not in _FOLLOWERS or second.kind not in _FOLLOWERS:
            return False
        x, y = (self._sources.get(self._flow.leaders.get(each)) for each in (a, b))
        return x is not None and y is not None and x.is_before(y)

    def by_depth(self, targets: list[Target]) -> list[Target]:
        """Roughly as a functional model lists them: those furthest from the output first."""
        return sorted(targets, key=lambda each: -self._flow.depths.get(each.parameters[0], 0))

    def pair(self, targets: list[Target], stored: list[StoredLayer], match: str | None) -> None:
        """`match` is "name" or "order" to use nothing else, or None to use both."""
        named: Pairs = {}
        for namesakes in _namesakes(targets, stored) if match != "order" else ():
            inside, layers = self._free(*namesakes)
            # Some copies of a repeated block may have been paired already, by their own names.
            if (inside, layers) == namesakes or len(inside) == len(layers) > 0:
                self.pair(inside, layers, None)
                targets, stored = self._after(inside, layers, targets, stored)
                named.update({each: self.pairs[each] for each in inside if each in self.pairs})
        if match == "name":
            return
        if not self._pair_if_certain(*self._free(targets, stored)):
            for inside, layers in self._nested_alike(*self._free(targets, stored)):
                self.pair(inside, layers, match)
            self.pair_by_order(*self._free(targets, stored), named)

    def _free(
        self, targets: list[Target], stored: list[StoredLayer]
    ) -> tuple[list[Target], list[StoredLayer]]:
        taken = set(self.pairs.values())
        free = [each for each in targets if self._sources.keys().isdisjoint(each.parameters)]
        return free, [layer for layer in stored if layer not in taken]

    def _after(
        self,
        inside: list[Target],
        layers: list[StoredLayer],
        targets: list[Target],
        stored: list[StoredLayer],
    ) -> tuple[list[Target], list[StoredLayer]]:
        """What may still be paired outside two namesakes, whose bounds need not be the same."""
        if len(inside) == len(layers) == 1 and inside[0].accepts(layers[0]):
            self.add({inside[0]: layers[0]})
        if not self._skip:
            return targets, stored
        # Layers that were removed from such a block, or added to it, belong nowhere else.
        return (
            [x for x in targets if x not in inside or not any(map(x.accepts, layers))],
            [x for x in stored if x not in layers or not any(y.accepts(x) for y in inside)],
        )

    def _pair_if_certain(self, targets: list[Target], stored: list[StoredLayer]) -> bool:
        trial = Pairing(list(self._declared), self._flow, self._skip)
        trial.add(self.pairs)
        trial.pair_by_order(targets, stored, {})
        left = trial._free(targets, stored)
        if trial.doubts or any(left) or not all(x.fits(y) for x, y in trial.pairs.items()):
            return False
        self.add(trial.pairs)
        return True

    def _nested_alike(
        self, targets: list[Target], stored: list[StoredLayer]
    ) -> Iterator[tuple[list[Target], list[StoredLayer]]]:
        """Each nested model of a file that has no order, with the block that has its layers."""
        if any(layer.position is not None or layer.place is not None for layer in stored):
            return
        blocks = _groups((x.path[:depth], x) for x in targets for depth in range(len(x.path) + 1))
        models = _groups((x.path[:depth], x) for x in stored for depth in range(len(x.path)))
        models = [each for each in models if 1 < len(each) < len(stored)]
        alike = defaultdict(list)
        for model in models:
            fitting = (i for i, block in enumerate(blocks) if _has_same_layers(block, model))
            alike[tuple(fitting)].append(model)
        for indices, group in alike.items():
            matches = [(blocks[index], model) for index, model in zip(indices, group)]
            if len(indices) != len(group) or any(x != self._free(*x) for x in matches):
                continue
            for (a, first), (b, second) in combinations(matches, 2):
                if not (first[0].is_before(second[0]) and self.precedes(a[0], b[0])):
                    self.doubts.append((first[0], second[0]))
            yield from matches

    def pair_by_order(self, targets: list[Target], stored: list[StoredLayer], named: Pairs) -> None:
        """Pair each kind of layer by itself. `named` are neighbours that have their pairs."""
        whole = None
        for kind in _KINDS:
            ours, theirs = _of_kind(kind, *self._free(targets, stored))
            if not (ours and theirs):
                continue
            pairs = self._one_to_one(ours, theirs)
            if pairs is None:
                plain = [x for x in targets if x.kind != "separable" and x.forms[0]]
                if _is_in_order(stored) and not any(x.kind == "separable" for x in stored):
                    whole = whole or _aligned(plain, stored)  # the other kinds are landmarks
                    options = {x: y for x, y in whole.items() if x in ours}
                else:
                    options = _aligned_by_series(ours, theirs)
                pairs = self.decided(options, theirs)
            if self._skip:
                moved = [x for x in pairs if self._crosses({x: pairs[x]}, named)]
                self.undecided += moved
                pairs = {x: layer for x, layer in pairs.items() if x not in moved}
            taken = set(self.pairs.values())
            pairs = {target: layer for target, layer in pairs.items() if layer not in taken}
            self.add_checked(pairs)

    def decided(
        self, options: dict[Target, StoredLayer | None], stored: list[StoredLayer] | None = None
    ) -> Pairs:
        """The pairs that are certain. Of the others, note those for which the file had a layer."""
        for target in (target for target, layer in options.items() if layer is None):
            if stored is None or any(map(target.fits, stored)):
                self.undecided.append(target)
        return {target: layer for target, layer in options.items() if layer is not None}

    def _one_to_one(self, targets: list[Target], stored: list[StoredLayer]) -> Pairs | None:
        """A layer that fits for each target, with none left over; or None."""
        if len(targets) != len(stored):
            return None
        # Keras numbers layers as they are made, which is how a twin tends to declare them.
        by_name = sorted(stored, key=lambda layer: naturally(layer.name))
        is_one_series = len({series(layer.name) for layer in stored}) == 1
        is_plain = _is_in_order(stored) and _fit_in_turn(targets, stored)
        if is_one_series and by_name != stored and not is_plain and _fit_in_turn(targets, by_name):
            return dict(zip(targets, by_name))
        follows_calls = all(layer.is_in_call_order for layer in stored)
        if follows_calls and not _fit_in_turn(targets, stored):
            targets = self.by_depth(targets)
        fitting = {layer: [x for x in targets if x.fits(layer)] for layer in stored}
        pairs: Pairs = {}
        for layer in sorted(stored, key=lambda layer: len(fitting[layer])):
            if not (free := [each for each in fitting[layer] if each not in pairs]):
                return None
            earliest = (x for x in free if not any(self.precedes(other, x) for other in free))
            pairs[next(earliest, free[0]) if follows_calls else free[0]] = layer
        # Where layers were moved or resized, one may fit by chance in another's place.
        if self._skip and follows_calls:
            return None if self._crosses(pairs, {**self.pairs, **pairs}) else pairs
        is_moved = self._skip and not _fit_in_turn(targets, stored) and self._crosses(pairs, pairs)
        return None if is_moved else pairs

    def _crosses(self, pairs: Pairs, others: Pairs) -> bool:
        """Whether any of these lies before one of the others in the file, but not in the net."""
        return any(
            (self.precedes(b, a) and x.is_before(y)) or (self.precedes(a, b) and y.is_before(x))
            for a, x in pairs.items()
            for b, y in others.items()
            if a.kind == b.kind or (x.is_in_call_order and y.is_in_call_order)
        )

    def add_checked(self, pairs: Pairs) -> None:
        """Add pairs, and note those that fit in each other's place if no order tells them apart."""
        unplaced: set[Target] = set()
        swaps = [(a, b) for a, b in combinations(pairs, 2) if a.fits(pairs[b]) and b.fits(pairs[a])]
        is_reliable = not (swaps and self._crosses(pairs, pairs))
        for swap in swaps:
            ordered = [(a, b) for a, b in permutations(swap) if pairs[a].is_before(pairs[b])]
            if self._skip and not ordered and not pairs[swap[0]].array_names:
                unplaced.update(swap)  # a Keras 3 file gives nothing to go by
            elif not (ordered and self.precedes(*ordered[0]) and is_reliable):
                self.doubts.append((pairs[swap[0]], pairs[swap[1]]))
        self.undecided += [target for target in pairs if target in unplaced]
        self.add({target: layer for target, layer in pairs.items() if target not in unplaced})


def _groups(members: Iterable[tuple[object, Layer]]) -> list[list[Layer]]:
    """The distinct groups of layers that share a key, larger ones first."""
    groups = defaultdict(list)
    for key, layer in members:
        groups[key].append(layer)
    return sorted({tuple(each): each for each in groups.values()}.values(), key=len, reverse=True)


def _members(keyed: Iterable[tuple[object, Layer]]) -> list[Layer]:
    return list(dict.fromkeys(layer for _, layer in keyed))


def _namesakes(
    targets: list[Target], stored: list[StoredLayer]
) -> Iterator[tuple[list[Target], list[StoredLayer]]]:
    """The layers under each name that the net and the file have equally often.

    A block that is repeated has the same names in each of its copies, which are taken together.
    """
    blocks: dict[str, list[tuple[object, Target]]] = defaultdict(list)
    models: dict[str, list[tuple[object, StoredLayer]]] = defaultdict(list)
    for target in targets:
        for depth, step in enumerate(target.steps, 1):
            for name in set(filter(None, step)):
                blocks[name].append((target.path[:depth], target))
    for layer in stored:
        for depth, names in enumerate(layer.names, 1):
            for name in set(names):
                models[name].append((layer.path[:depth], layer))
    only_ours = {series(name) for name in blocks if name not in models}
    only_theirs = {series(name) for name in models if name not in blocks}
    found = []
    for name in (name for name in models if name in blocks):
        # "conv1" is another layer if one side counts from 0, and the other from 1.
        if series(name) in only_theirs and (series(name) in only_ours or class_named(name)):
            continue
        ours, theirs = _groups(blocks[name]), _groups(models[name])
        inside, layers = _members(blocks[name]), _members(models[name])
        if len(ours) == len(theirs) and (inside, layers) != (targets, stored):
            found.append((-len(theirs[0]), len(theirs), inside, layers))
    # A block comes before its parts, and a name that is unique before one that is repeated.
    yield from (each[2:] for each in sorted(found, key=lambda each: each[:2]))


def _has_same_layers(block: list[Target], model: list[StoredLayer]) -> bool:
    size = len(model) + sum(layer.kind == "separable" for layer in model)
    if sum(not isinstance(each, Separable) for each in block) != size:
        return False
    # The halves of a separable convolution fit no layer by themselves.
    whole = [each for each in block if each.kind not in ("convolution", "separable")]
    return all(any(map(target.fits, model)) for target in whole) and all(
        any(target.fits(layer) for target in block) for layer in model
    )


def _of_kind(
    kind: str, targets: list[Target], stored: list[StoredLayer]
) -> tuple[list[Target], list[StoredLayer]]:
    """A stored layer of unknown kind goes by what it fits, or else by its arrays' ranks."""
    ours = [target for target in targets if target.kind == kind]

    def belongs(layer: StoredLayer) -> bool:
        if layer.kind is not None and kind != "custom":
            return layer.kind == kind
        if any(target.fits(layer) for target in targets):
            return any(target.fits(layer) for target in ours)
        return layer.kind is None and any(target.has_ranks(layer) for target in ours)

    theirs = list(filter(belongs, stored)) if ours else []
    rivals = [x for x in targets if x.kind == "custom" != kind and any(map(x.fits, theirs))]
    if len(ours) > len(theirs) or rivals:
        ours = [x for x in ours if _needs_a_layer(x, theirs)]
    if rivals and len(ours) + len(rivals) == len(theirs):  # a user's blocks stand for some of them
        ours = [x for x in targets if x in ours or x in rivals]
    return ours, theirs


def _needs_a_layer(target: Target, stored: list[StoredLayer]) -> bool:
    if isinstance(target, Separable):  # two plain convolutions may only look like one
        depthwise: Convolution = target.parts[0]
        return depthwise.options["num_group"] > 1 or any(map(target.fits, stored))
    return bool(target.forms[0])


def _is_in_order(stored: list[StoredLayer]) -> bool:
    return all(first.is_before(second) for first, second in zip(stored, stored[1:]))


def _fit_in_turn(targets: list[Target], stored: list[StoredLayer]) -> bool:
    return all(target.fits(layer) for target, layer in zip(targets, stored))


def _aligned(targets: list[Target], stored: list[StoredLayer]) -> dict[Target, StoredLayer | None]:
    def pairings(index: int, start: int) -> Iterator[tuple[int, int]]:
        target, layer = targets[index], stored[start]
        if target.fits(layer):
            yield 1, 0
        elif layer.kind == target.kind or (layer.kind is None and target.has_ranks(layer)):
            yield 1, 1

    spans = align(len(targets), len(stored), pairings)
    return {targets[index]: stored[span[0]] if span else None for index, span in spans.items()}


def _aligned_by_series(
    targets: list[Target], stored: list[StoredLayer]
) -> dict[Target, StoredLayer | None]:
    """Align each run of layers that the file keeps in order with the targets that only it fits."""
    if _is_in_order(stored):
        return _aligned(targets, stored)
    runs: list[list[StoredLayer]] = []
    for layer in stored:
        if run := next((run for run in runs if run[-1].is_before(layer)), None):
            run.append(layer)
        else:
            runs.append([layer])
    homes = {x: [run for run in runs if any(map(x.fits, run))] for x in targets}
    options: dict[Target, StoredLayer | None] = dict.fromkeys(x for x in targets if homes[x])
    for run in runs:
        # A target that fits nothing may or may not be a resized layer of this run.
        without = _aligned([x for x in targets if homes[x] == [run]], run)
        with_others = _aligned([x for x in targets if homes[x] in ([run], [])], run)
        options.update({x: y for x, y in without.items() if y is with_others.get(x)})
    return options
