"""The user's example: the model's inputs, their free axes, and other inputs made from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from numbers import Integral
from typing import Any

import numpy as np

from ..._mxnet import Array, NDArray, mx
from .graph import Arrays, Graph

# Each gives a free axis a new size, from its size and its place among its input's free axes.
Resizing = Callable[[int, int], int]
# These are tried in turn, as some nets take only square images, or multiples of their stride.
RESIZINGS: tuple[Resizing, ...] = (
    lambda size, place: size + 1 + 2 * place,
    lambda size, place: size + 1,
    lambda size, place: size + 32 * (1 + place),
    lambda size, place: 2 * size,
    lambda size, place: size - 1 if size > 2 else size,
    lambda size, place: size // 2 if size > 3 else size,
)
_MOST_CHOICES = 64  # of the inputs' batch axes, which are tried in turn


def as_arrays(example: Any, batch_axis: int) -> list[Array]:
    given = example if isinstance(example, (list, tuple)) else [example]
    shapes = [getattr(each, "shape", ()) for each in given]
    if not (given and all(shapes) and 0 <= batch_axis < len(shapes[0]) and shapes[0][batch_axis]):
        raise ValueError(
            f"example must be one batch of the net's input, with its samples along batch_axis "
            f"{batch_axis}, or a list with one for each input."
        )
    return [x if isinstance(x, NDArray) else mx.nd.array(x, dtype=_input_type(x)) for x in given]


def _input_type(array: Any) -> Any:
    """Keep an integer type, so that the model accepts the example. None stands for float32."""
    is_whole = getattr(array, "dtype", None) in (np.uint8, np.int8, np.int32, np.int64)
    return array.dtype if is_whole else None


class Example:
    """One batch of each of the model's inputs.

    Attributes:
        inputs: The batches, by the names of the inputs.
        batch_axes: The axis of the samples, for each input that has one.
        free_axes: The further axes that may have any size, for each input.
    """

    def __init__(self, graph: Graph, inputs: Arrays, batch_axis: int, dynamic_axes: Any) -> None:
        self.inputs = {name: _varied(array) for name, array in inputs.items()}
        self._whole = [name for name, x in inputs.items() if (x == np.floor(x)).all()]
        self._batch_axis, first = batch_axis, next(iter(inputs.values()))
        self.batch_size: int = first.shape[min(batch_axis, first.ndim - 1)]
        choices = list(islice(self._possible_batch_axes(), _MOST_CHOICES))
        fitting = (x for x in choices if graph.fits(self._with_samples(self.batch_size + 1, x)))
        self.batch_axes = next(fitting, choices[0]) if len(choices) > 1 else choices[0]
        self.free_axes = {
            name: [axis for axis in axes if axis != self.batch_axes.get(name)]
            for name, axes in _checked_axes(dynamic_axes, inputs).items()
        }

    def _possible_batch_axes(self) -> Iterator[dict[str, int]]:
        """A further input may have its samples along another axis, as lengths and states do."""
        candidates: dict[str, list[int]] = {}
        for name, array in self.inputs.items():
            axes = [axis for axis, size in enumerate(array.shape) if size == self.batch_size]
            axes.sort(key=lambda axis: axis != self._batch_axis)
            if axes:
                candidates[name] = axes if candidates else axes[:1]
        return (dict(zip(candidates, chosen)) for chosen in product(*candidates.values()))

    def dimensions(self, name: str) -> list[int | str]:
        """The input's shape as the model declares it, with a name for each free size."""
        dimensions: list[int | str] = list(self.inputs[name].shape)
        for axis in self.free_axes[name]:
            dimensions[axis] = f"{name}_axis{axis}"
        if name in self.batch_axes:
            dimensions[self.batch_axes[name]] = "batch"
        elif self._batch_axis < len(dimensions):  # it has a count of its own, as regions do
            dimensions[self._batch_axis] = f"{name}_axis{self._batch_axis}"
        return dimensions

    def with_samples(self, count: int) -> dict[str, np.ndarray]:
        return self._with_samples(count, self.batch_axes)

    def _with_samples(self, count: int, axes: Mapping[str, int]) -> dict[str, np.ndarray]:
        samples = np.arange(-1, count - 1)
        return {
            name: array.take(samples, axes[name]) if name in axes else array
            for name, array in self.inputs.items()
        }

    def resized(self, resizing: Resizing) -> dict[str, np.ndarray] | None:
        """The inputs with their free axes cut or repeated, or None if one would keep its size."""
        inputs, cut_to = dict(self.inputs), []
        for name, axes in self.free_axes.items():
            for place, axis in enumerate(axes):
                size = inputs[name].shape[axis]
                if (new_size := resizing(size, place)) == size:
                    return None
                inputs[name] = inputs[name].take(np.arange(new_size), axis, mode="wrap")
                if new_size < size:
                    cut_to.append(new_size)
        for name in self._whole:
            # These may be lengths or positions, past which MXNet would read outside the array.
            if cut_to and not self.free_axes[name]:
                inputs[name] = np.minimum(inputs[name], min(cut_to) - 1)
        return inputs


def _checked_axes(dynamic_axes: Any, inputs: Arrays) -> dict[str, list[int]]:
    given = {} if dynamic_axes is None else dynamic_axes
    if not isinstance(given, Mapping) or not set(given) <= set(inputs):
        raise ValueError(
            f"dynamic_axes is {dynamic_axes!r}, and the model's inputs are {list(inputs)}. "
            f"Give a list of axes for an input's name, as in {{{next(iter(inputs))!r}: [1]}}."
        )
    return {name: _axes_of(name, given.get(name, ()), x.shape) for name, x in inputs.items()}


def _axes_of(name: str, given: Any, shape: Sequence[int]) -> list[int]:
    axes, rank = list(given) if isinstance(given, Iterable) else [given], len(shape)
    if not all(isinstance(axis, Integral) and -rank <= int(axis) < rank for axis in axes):
        raise ValueError(
            f"dynamic_axes gives {name} the axes {given!r}, but its example has the shape {shape}. "
            f"Pass a list of whole numbers below {rank}."
        )
    return sorted({int(axis) % rank for axis in axes})


def _varied(array: np.ndarray) -> np.ndarray:
    """Add noise to an example of one repeated value, since zeros would hide most faults.

    The noise is below 1, so a value that is used as an index still selects the same entry.
    """
    if array.dtype.kind != "f" or (array != array.flat[:1]).any():
        return array
    return array + np.random.RandomState(0).uniform(0, 0.9, array.shape).astype(array.dtype)
