"""Splits a batch among devices, and accounts for shards of unequal size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Union

from .._mxnet import Array, Context, Model, NDArray, mx, trainers
from .._mxnet.arrays import Fields, length_along, sliced, zero
from .._mxnet.parameters import arrays_of, gradients_of, is_fresh, set_fresh, trainers_of
from ._driver import shape_of

# One device's part of a batch's inputs, labels or sample weights: an array, a tuple of several,
# or None if the batch has no such field.
Shard = Union[Array, Fields, None]


class Shards(list[Shard]):
    """A shard for each device that got samples.

    A user's own `fit_batch` or `_get_data_and_label` may give an ordinary list in its place.

    Attributes:
        sizes: The number of samples in each shard. It is empty if there is only one device.
        idle: The devices that got nothing, because the batch has fewer samples than devices.
    """

    sizes: Sequence[int] = ()
    idle: Sequence[Context] = ()


def shard_sizes(shards: Sequence[Shard]) -> Sequence[int]:
    """The number of samples in each shard, or nothing if a `Splitter` did not divide them."""
    return shards.sizes if isinstance(shards, Shards) else ()


def _as_ndarray(field: object, context: Context) -> Array:
    if isinstance(field, NDArray):
        return field.as_np_ndarray() if type(field) is NDArray and mx.is_np_array() else field
    try:
        return (mx.np.array if mx.is_np_array() else mx.nd.array)(field, ctx=context)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"A field of the batch is a {type(field).__name__}, which is not an array of numbers. "
            "Pick the fields to use with BatchProcessor(inputs=, labels=)."
        ) from error


class Splitter:
    """Splits all the fields of one batch among devices, at the same samples as its first input.

    If the samples do not divide evenly, the first devices get one more each.
    """

    def __init__(self, first: object, contexts: Sequence[Context], batch_axis: int) -> None:
        self._contexts, self._axis = contexts, batch_axis
        self.sizes: Sequence[int] = ()
        if len(contexts) > 1:
            first = _as_ndarray(first, contexts[0])
            self._shape = shape_of(first)
            if not -len(self._shape) <= batch_axis < len(self._shape):
                raise ValueError(
                    f"batch_axis is {batch_axis}, but the data has the shape {self._shape}. "
                    "Give the axis along which its samples lie."
                )
            self._axis %= len(self._shape)
            self._samples = self._shape[self._axis]
            each, extra = divmod(self._samples, len(contexts))
            self.sizes = [each + (i < extra) for i in range(min(len(contexts), self._samples))]

    def shards(self, parts: Iterable[Shard]) -> Shards:
        """Label the parts of a field with their sizes, and with the devices that got none."""
        shards = Shards(parts)
        if self.sizes:
            shards.sizes, shards.idle = self.sizes, self._contexts[len(self.sizes) :]
        return shards

    def split(self, field: object) -> list[Array]:
        """Cut one field, and send each part to its device."""
        array = _as_ndarray(field, self._contexts[0])
        if not self.sizes:
            return [array.as_in_context(self._contexts[0])]
        return [part.as_in_context(each) for part, each in zip(self._parts(array), self._contexts)]

    def _parts(self, array: Array) -> list[Array]:
        """Cut a field along the axis that holds its samples, which need not be `batch_axis`."""
        shape, axis, samples = array.shape, self._axis, self._samples
        bounds = [0, *accumulate(self.sizes)]
        spans = list(zip(bounds, bounds[1:]))
        for candidate in (axis, 0):
            if candidate < len(shape) and shape[candidate] == samples:
                return [sliced(array, candidate, begin, end) for begin, end in spans]
        if axis == 1 and shape[:1] == (self._shape[0] * samples,):
            # The data is time-major, and this field has its steps and samples flattened together.
            steps = array.reshape((self._shape[0], samples, *shape[1:]))
            return [sliced(steps, 1, *span).reshape((-1, *shape[1:])) for span in spans]
        if axis < len(shape) and shape[axis] % samples == 0:  # several rows for each sample
            rows = shape[axis] // samples
            return [sliced(array, axis, begin * rows, end * rows) for begin, end in spans]
        is_even = samples % len(spans) == 0
        if is_even and axis < len(shape) and shape[axis] % len(self._contexts) == 0:
            # The field does not follow the samples, but MXNet's estimator would split it evenly.
            return mx.gluon.utils.split_data(array, len(self._contexts), axis)
        raise ValueError(
            f"A field of shape {shape} cannot be split among devices with data of shape "
            f"{self._shape}, which has {samples} samples along batch_axis {axis}. "
            "Give every field an entry for each sample."
        )


def weighted_by_size(losses: list[Array], sizes: Sequence[int]) -> list[Array]:
    """Scale each shard's loss by the shard's size, if the loss is a mean and the sizes differ.

    A loss that has the same shape on shards of different sizes has averaged over its samples. Left
    as it is, it would give a sample on a small shard more weight than one on a large shard.
    """
    if len(set(sizes)) < 2 or len({loss.shape for loss in losses}) > 1:
        return losses
    return [loss * (size * len(sizes) / sum(sizes)) for loss, size in zip(losses, sizes)]


def step_size(losses: list[Array], data: Array, batch_axis: int) -> int:
    """What the summed gradient is divided by: the `batch_size` to pass to `trainer.step`.

    That is the length of the first axis that the loss would have if the batch were not split.
    Usually it is the sum of the shards' lengths. But if the batch was split along a later axis
    which the loss keeps, as with time-major data, every shard has the whole of the first axis.
    """
    shapes = [shape_of(loss) or (1,) for loss in losses]
    leading = sum([shape[0] for shape in shapes])
    if batch_axis == 0 or len(shapes) == 1 or data is None or len(data.shape) <= batch_axis:
        return leading
    axis = batch_axis % len(data.shape)
    samples = data.shape[axis]
    keeps_split_axis = (
        axis > 0
        and all(len(shape) > axis and shape[0] == shapes[0][0] for shape in shapes)
        and sum(shape[axis] for shape in shapes) == samples
        and (leading != samples or shapes[0][0] == data.shape[0])
    )
    return shapes[0][0] if keeps_split_axis else leading


def zero_idle_gradients(model: Model, data: Sequence[Shard] | None) -> None:
    """Give a zero gradient to each device that got no samples, so that it is still updated."""
    if not isinstance(data, Shards):
        return
    for context in data.idle:
        for parameter in trainers.trainable(*trainers_of(model)):
            arrays, index = arrays_of(parameter), parameter.list_ctx().index(context)
            if parameter.grad_req == "write":
                zero(gradients_of(parameter)[index])
            set_fresh(arrays[index], any(map(is_fresh, arrays)))


def samples_averaged(losses: list[Array], data: Array, batch_axis: int) -> int | None:
    """The batch's number of samples if the loss has averaged over them, and otherwise None."""
    if data is None or not data.shape:
        return None
    lengths = {1, data.shape[0]} if batch_axis else {1}
    averaged = all(loss.size == (loss.shape or (1,))[0] and loss.size in lengths for loss in losses)
    return length_along(data, batch_axis) if averaged else None
