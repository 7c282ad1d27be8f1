"""Cuts a bare list of arrays, as `get_weights()` returns, into layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .._formats import Listing
from .alignment import align
from .stored import StoredLayer
from .targets.base import Target


class ArrayList:
    """Only the net can tell where one layer's arrays end."""

    def __init__(self, listing: Listing) -> None:
        self._keys = list(listing)
        self._shapes = tuple(array.shape for array in listing.values())

    def cut(
        self, targets: list[Target], precedes: Callable[[Target, Target], bool] | None = None
    ) -> list[StoredLayer] | None:
        """A layer for each target, or None if the arrays do not fit in full.

        The targets take theirs in turn, or with `precedes` in any order that it allows.
        """
        waiting, found, start = [each for each in targets if each.forms[0]], [], 0
        while waiting:
            options = (
                (target, layer)
                for target in (waiting if precedes else waiting[:1])
                for layer in self._layers_for(target, start)
                if target.fits(layer)
                if not (precedes and any(precedes(other, target) for other in waiting))
            )
            if (option := next(options, None)) is None:
                return None
            target, layer = option
            layer.is_in_call_order = precedes is not None
            waiting.remove(target)
            found.append(layer)
            start += len(layer.keys)
        return found if start == len(self._keys) else None

    def aligned(self, targets: list[Target]) -> dict[Target, StoredLayer | None]:
        """For arrays that fit only in part: each target's layer, or None where that is in doubt."""

        def pairings(index: int, start: int) -> Iterator[tuple[int, int]]:
            target = targets[index]
            for layer in self._layers_for(target, start):
                if target.fits(layer):
                    yield len(layer.keys), 0
                elif target.has_ranks(layer):
                    yield len(layer.keys), 1

        def omissions(start: int) -> Iterator[int]:
            """A layer is any one array, and up to three vectors after it."""
            yield 1
            for count, shape in enumerate(self._shapes[start + 1 : start + 4], 2):
                if len(shape) > 1:
                    return
                yield count

        spans = align(len(targets), len(self._keys), pairings, omissions)
        return {
            targets[index]: self._layer(targets[index], span.start, span.stop) if span else None
            for index, span in spans.items()
        }

    def _layers_for(self, target: Target, start: int) -> Iterator[StoredLayer]:
        for form in filter(None, target.forms):
            if start + len(form) <= len(self._keys):
                yield self._layer(target, start, start + len(form))

    def _layer(self, target: Target, start: int, stop: int) -> StoredLayer:
        keys, shapes = self._keys[start:stop], self._shapes[start:stop]
        return StoredLayer((keys[0],), keys, shapes, kind=target.kind, position=start)
