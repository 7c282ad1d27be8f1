"""Turns the arrays of a file from Keras or TensorFlow into a net's. It is imported on use."""

from __future__ import annotations

import logging
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from ..._checks import warn
from ..._io.params_file import misfit
from ..._mxnet import Block, Parameter
from ..._mxnet.layers import is_a
from ..._mxnet.parameters import distinct_parameters
from .. import _matching
from .._formats import Listing, Stored, reading
from .dataflow import Dataflow
from .notes import notes_of
from .pairing import Pairing
from .reordering import reorder
from .stored import StoredLayer, is_keras_3, layers_in
from .targets import targets_in
from .targets.base import SCALE, SHIFT, Target
from .targets.kernels import Dense, separable_pairs
from .unnamed import ArrayList

_NAME_THEM = "To be sure, give the net's layers the names that they have in Keras."


class Conversion:
    """The arrays for a net's parameters, and what the user must be told if they are loaded."""

    def __init__(
        self, net: Block, path: Path, listing: Listing, match: str | None, skip: bool
    ) -> None:
        self._names = {parameter: name for name, parameter in distinct_parameters(net).items()}
        self._listing, self._skip = listing, skip
        with reading(path):
            self._notes = notes_of(path)
        self._targets, self._flow = targets_in(net), Dataflow(net)
        if any(is_a(target.block, "SymbolBlock") for target in self._targets):
            warn(
                "A SymbolBlock has no layers to convert Keras's to, so its arrays are taken as "
                "they are. Load the file into the net that it was exported from."
            )
        self._arrays: dict[Parameter, Stored] = {}
        self._used: set[str] = set()
        self._spare: set[str] = set()
        self._differences: dict[str, list[str]] = defaultdict(list)
        self._warnings: list[str] = []
        self._reordered: list[str] = []
        self._convert(self._pairing(net, match))
        self._reorder()

    def result(self) -> _matching.Matched:
        pairs = {self._names[each]: f"{self._names[each]}, converted" for each in self._arrays}
        left = {key: array for key, array in self._listing.items() if key not in self._used}
        converted = dict(zip(pairs.values(), self._arrays.values()))
        return _matching.Matched({**converted, **left}, pairs, self._spare)

    def tell(self) -> None:
        for message in self._warnings:
            warn(message)
        if self._reordered:  # the result is right, unless a script goes on to do this again
            logging.getLogger("estimator.weights").warning(
                "Reordered the features of %s from Keras's channels last to the net's channels "
                "first. If your script does that too, remove that step.",
                _some(self._reordered),
            )

    def _pairing(self, net: Block, match: str | None) -> Pairing:
        listing, targets = self._listing, self._targets
        is_numbered = is_keras_3(listing)
        if match != "name" and _matching.is_positional(listing):
            return self._pair_unnamed()
        stored = layers_in(listing, self._notes)
        has_no_layers = not is_numbered and not all(layer.path for layer in stored)
        if match == "order" and has_no_layers and len(targets) > 1:
            return self._pair_unnamed()
        self._used = set(listing) - {key for layer in stored for key in layer.keys}
        if is_numbered:  # its attributes' names are all the order that a subclassed model has
            is_flat = all(len(x.path) == 2 and x.path[0] == "layers" for x in stored)
            match = "order" if match == "order" and is_flat else None
        elif match != "order":
            by_name = _matching.by_name(net, list(listing), tensorflow=True)
            is_whole = len(by_name) == len(self._names) or len(by_name) == len(listing)
            if match == "name" or is_whole or (by_name and self._skip):
                match = "name"
                targets, stored = self._take_named(by_name, stored)
        if any(layer.kind == "separable" for layer in stored):
            targets = [*targets, *separable_pairs(targets)]
        attempts = []
        for each in [None, "order"] if match is None and not self._skip else [match]:
            attempts.append(pairing := Pairing(targets, self._flow, self._skip))
            pairing.pair(targets, stored, each)
            if sum(x.fits(y) for x, y in pairing.pairs.items()) == len(stored):
                return pairing
        return attempts[0]

    def _pair_unnamed(self) -> Pairing:
        # Keras 2 lists the total and the count of a model's own metrics among its weights.
        weights = {key: array for key, array in self._listing.items() if array.shape or array.fault}
        self._used = set(self._listing) - set(weights)
        targets, arrays = self._targets, ArrayList(weights)
        pairing = Pairing(targets, self._flow, self._skip)
        if stored := arrays.cut(targets) or arrays.cut(pairing.by_depth(targets), pairing.precedes):
            pairing.pair_by_order(targets, stored, {})
        else:
            pairing.add_checked(pairing.decided(arrays.aligned(targets)))
        for target, layer in pairing.pairs.items():
            variance = self._listing[layer.keys[-1]]
            is_read = target.kind == "batch_norm" and target.fits(layer) and not variance.fault
            if is_read and (variance.read() < 0).any():
                self._warnings.append(
                    f"{target.name} got negative variances, from {layer.keys[-1]}. Keras 2 lists a "
                    "subclassed layer's statistics after its other arrays: load an .h5 file."
                )
        return pairing

    def _take_named(
        self, by_name: dict[str, str], stored: list[StoredLayer]
    ) -> tuple[list[Target], list[StoredLayer]]:
        """Convert the arrays that have their parameters' names, and return the other layers."""
        homes = {key: layer for layer in stored for key in layer.keys}
        left = []
        for target in self._targets:
            names = {role: self._names[each] for role, each in target.roles.items()}
            keys = {role: by_name[name] for role, name in names.items() if name in by_name}
            if not keys:
                left.append(target)
                continue
            arrays = {role: self._listing[key] for role, key in keys.items()}
            layer = homes.get(next(iter(keys.values())))
            if layer and set(layer.keys) == set(keys.values()) and target.fits(layer):
                self._convert_layer(target, layer)
            else:
                given = {target.roles[role] for role in keys}
                self._arrays.update({p: x for p, x in target.convert(arrays).items() if p in given})
                self._used.update(keys.values())
        return left, [layer for layer in stored if self._used.isdisjoint(layer.keys)]

    def _convert(self, pairing: Pairing) -> None:
        for target, layer in pairing.pairs.items():
            self._convert_layer(target, layer)
        for target in self._targets:  # with neither a scale nor a shift, Keras stores nothing
            if not target.forms[0] and target.parameters[0] not in self._arrays:
                self._spare.update(self._names[each] for each in target.parameters)
        if pairing.doubts:
            swaps = [f"{first.name} and {second.name}" for first, second in pairing.doubts]
            self._warnings.append(
                f"Some of the file's layers would fit in each other's place, and their order does "
                f"not tell which is which: {_some(swaps, '; ')}. They may have been swapped, so "
                f"compare the net's outputs with Keras's. {_NAME_THEM}"
            )
        if undecided := [each.name for each in pairing.undecided if each not in pairing.pairs]:
            self._warnings.append(
                f"Nothing was loaded into {_some(undecided)}: the file and the net differ in their "
                f"layers, and the shapes do not tell which is which. {_NAME_THEM}"
            )
        for difference, names in self._differences.items():
            self._warnings.append(
                f"{_some(names)} will not give Keras's results, with {difference}. "
                "Build the net with the file's setting."
            )

    def _convert_layer(self, target: Target, layer: StoredLayer) -> None:
        roles = target.roles_in(layer)
        if not roles and isinstance(target, Dense) and len(layer.keys) <= 2:
            roles = SCALE, SHIFT  # only one of the two has a bias
        keys = dict(zip(roles, layer.keys))
        arrays = {role: self._listing[key] for role, key in keys.items()}
        converted = target.convert(arrays) if arrays else {}
        fault = next((array.fault for array in arrays.values() if array.fault), None)
        if not roles:
            fault = (
                f"is one of {len(target.forms[0])} arrays in its layer, and {layer.name} has "
                f"{len(layer.keys)} in the file: check the layer's scale, center and use_bias"
            )
        elif not fault and not any(misfit(p, array.shape) for p, array in converted.items()):
            fault = target.fault(arrays, layer)
        if fault:
            converted = dict.fromkeys(target.parameters, Stored((), partial(np.empty, 0), fault))
        known = {role for form in target.forms for role in form}
        self._used.update(key for role, key in keys.items() if role in known)
        self._arrays.update(converted)
        for difference in target.differences(layer) if target.fits(layer) and not fault else ():
            self._differences[difference].append(target.name)

    def _reorder(self) -> None:
        arrays = {p: x for p, x in self._arrays.items() if not (x.fault or misfit(p, x.shape))}
        is_usual = not self._notes.may_flatten_otherwise
        changed, unknown = reorder(arrays, self._targets, self._flow, is_usual)
        self._arrays.update(changed)
        self._reordered = [self._names[each] for each in changed]
        if unknown:
            self._warnings.append(
                f"The features of {_some([self._names[each] for each in unknown])} were left in "
                "Keras's order, as the right one could not be told. Keras flattens and reshapes a "
                "map with its channels last. Unless the net does too, transpose the map there; or "
                "if `forward` reads x.shape to flatten the map, call x.flatten() instead."
            )


def _some(names: list[str], separator: str = ", ") -> str:
    names = list(dict.fromkeys(names))
    more = f", and {len(names) - 3} more" if len(names) > 3 else ""
    return separator.join(names[:3]) + more
