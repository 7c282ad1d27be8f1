"""What any layer of the net can tell of a stored one: whether it fits, and how it converts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ...._io.params_file import misfit
from ...._mxnet import Block, Parameter
from ..._formats import Listing, Stored
from ..._matching import role_of
from ..stored import StoredLayer

# The roles of a Keras layer's arrays, in Keras's order. A kernel's role is that of a scale.
Form = tuple[str, ...]
SCALE, SHIFT, STATISTICS = "gamma", "beta", ("running_mean", "running_var")
_KNOWN_ROLES = {SCALE, SHIFT, *STATISTICS, "recurrent_kernel", "pointwise_kernel", "alpha"}


class Step(NamedTuple):
    """A block on the way from the net to a layer."""

    key: str
    chosen_name: str | None


class Target:
    """A layer of the net. This base class serves a user's own, whose arrays go in as they are."""

    kind = "custom"

    def __init__(self, block: Block, steps: tuple[Step, ...], own: dict[str, Parameter]) -> None:
        self.block, self.steps = block, steps
        self.path = tuple(step.key for step in steps)
        self.parameters = list(own.values())
        self.roles = dict(zip(_roles(own), self.parameters))
        self.forms: list[Form] = [tuple(self.roles)]
        self._fits: dict[object, bool] = {}

    @property
    def name(self) -> str:
        return ".".join(self.path) or "the net"

    @property
    def widths(self) -> tuple[int, ...]:
        """How many features or channels it may put out. Empty if it keeps its input's."""
        return ()

    def accepts(self, layer: StoredLayer) -> bool:
        """Whether the stored layer may be of this kind, whatever its sizes."""
        return self.kind == "custom" or layer.kind in (None, self.kind)

    def roles_in(self, layer: StoredLayer) -> Form:
        """What each of the stored layer's arrays is for. Empty if that cannot be told."""
        named = _roles(layer.array_names)
        if named and set(named) <= (set() if self.kind == "custom" else _KNOWN_ROLES):
            return named
        if any(sorted(named) == sorted(form) for form in self.forms if form):
            return named
        return next((form for form in self.forms if len(form) == len(layer.keys)), ())

    def fits(self, layer: StoredLayer) -> bool:
        """Whether the stored layer has just the arrays that this one needs, in their shapes."""
        if layer.signature not in self._fits:
            self._fits[layer.signature] = self.accepts(layer) and self._has_shapes(layer)
        return self._fits[layer.signature]

    def has_ranks(self, layer: StoredLayer) -> bool:
        """Whether the stored layer could be this one at another size."""
        ranks = [len(shape) for shape in layer.shapes]
        return ranks == [len(each.shape or ()) for each in self.parameters[: len(ranks)]]

    def _has_shapes(self, layer: StoredLayer) -> bool:
        roles = self.roles_in(layer)
        if not (roles and any(sorted(roles) == sorted(form) for form in self._named_forms(layer))):
            return False
        headers = {
            role: Stored(shape, partial(np.empty, 0)) for role, shape in zip(roles, layer.shapes)
        }
        return not any(misfit(p, array.shape) for p, array in self.convert(headers).items())

    def _named_forms(self, layer: StoredLayer) -> list[Form]:
        return self.forms

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        """Each parameter's value, from Keras's arrays by their roles. Nothing is read yet."""
        return {self.roles[role]: array for role, array in arrays.items() if role in self.roles}

    def fault(self, arrays: Listing, layer: StoredLayer) -> str | None:
        """Why arrays that fit still cannot give Keras's results. This may read them."""
        return None

    def differences(self, layer: StoredLayer) -> Iterator[str]:
        """The settings that the file records, and that this layer does not share."""
        return iter(())

    def _differs(self, layer: StoredLayer, setting: str, ours: object) -> Iterator[str]:
        theirs = layer.settings.get(setting, ours)
        if (
            isinstance(theirs, float)
            and isinstance(ours, float)
            and math.isclose(theirs, ours, rel_tol=1e-4)
        ):
            return
        if theirs != ours:
            yield f"{setting}={theirs!r} in the file and {ours!r} in the net"


def _roles(names: Iterable[str]) -> Form:
    """A layer may have both a kernel and a scale, so a role that is taken gets a mark."""
    roles: list[str] = []
    for role in map(role_of, names):
        roles.append(f"{role}{len(roles)}" if role in roles else role)
    return tuple(roles)


def viewed(array: Stored, view: Callable[[np.ndarray], np.ndarray]) -> Stored:
    # A view of one zero has the shape that the header claims, and takes no memory.
    shape = array.shape if array.fault else view(np.broadcast_to(np.int8(0), array.shape)).shape
    return array._replace(shape=shape, read=lambda: view(array.read()))
