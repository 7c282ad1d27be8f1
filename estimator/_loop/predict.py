"""Runs the validation net over data, and joins its outputs in order on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .._checks import warn
from .._mxnet import Array, Batch, NDArray, mx
from .._mxnet.arrays import arrays_in, map_arrays
from .._mxnet.blocks import batch_axis_of
from .._mxnet.throttle import Throttle
from .._step.fields import field_of
from ..batch_processor import BatchProcessor, fields_of, forward
from ..data._source import Source

if TYPE_CHECKING:
    from ..estimator import Estimator

Shape = tuple[int, ...]


class Prediction(NamedTuple):
    """What `predict_batches` yields."""

    batch: Batch
    pred: Any
    label: Any
    loss: Any


class Predictor:
    def __init__(
        self, estimator: Estimator, processor: Any, batch_axis: int, has_users_step: bool
    ) -> None:
        self._estimator, self._processor = estimator, processor
        self._axis, self._has_users_step = batch_axis, has_users_step
        self._has_warned = False

    def joined(self, source: Source) -> Any:
        outputs, shapes, throttle = [], [], Throttle(self._estimator.fast_paths)
        with mx.autograd.pause():
            for batch in source.batches_in_order(_warn_of_order):
                # A step of the user's may prepare the inputs.
                is_evaluated = self._has_users_step and self._has_labels(batch)
                sizes, _, pred, _ = self._run(batch, is_evaluated)
                outputs.append(self._on_host(pred, sizes))
                shapes.append(_joined_shape(sizes, self._axis))
                throttle.add(list(arrays_in(outputs[-1])))
        if not outputs:
            raise ValueError("data yields no batch. Check that its dataset is not empty.")
        result = map_arrays(lambda *parts: _joined(list(parts), shapes, self._axis), *outputs)
        for array in arrays_in(result):
            array.wait_to_read()
        return result

    def records(self, source: Source) -> Iterator[Prediction]:
        throttle = Throttle(self._estimator.fast_paths)
        for batch in source.batches():
            with mx.autograd.pause():  # not across a yield, for it would reach the caller's code
                sizes, label, pred, loss = self._run(batch, self._has_labels(batch))
                loss = None if loss is None else self._by_sample(loss, pred, sizes)
                pred, label = self._on_host(pred, sizes), self._on_host(label, sizes)
            throttle.add(list(arrays_in(pred)))
            yield Prediction(batch, pred, label, loss)

    def _has_labels(self, batch: Batch) -> bool:
        if self._has_users_step or type(self._processor) is not BatchProcessor:
            return not hasattr(batch, "shape")
        try:
            for key in fields_of(self._processor)[1]:
                field_of(batch, key, "labels")
        except ValueError:
            return False
        return True

    def _run(self, batch: Batch, is_evaluated: bool) -> tuple[list[Shape], Any, Any, Any]:
        if is_evaluated:
            data, label, pred, loss = _evaluated(self._estimator, batch, self._axis)
        else:
            data, pred = forward(self._estimator, self._processor, batch, self._axis)
            label = loss = None
        return [next(arrays_in(shard)).shape for shard in data], label, pred, loss

    def _on_host(self, shards: Any, sizes: list[Shape]) -> Any:
        if not any(True for _ in arrays_in(shards)):
            return None
        shards = map_arrays(lambda array: array.as_in_context(mx.cpu()), shards)
        return map_arrays(partial(_of_batch, sizes, self._axis), *shards)

    def _by_sample(self, losses: Any, pred: list[Any], sizes: list[Shape]) -> Any:
        kept_axis = batch_axis_of(self._estimator.val_loss)
        values = [
            _mean_by_sample(loss, next(arrays_in(output)).shape, given, self._axis, kept_axis)
            for loss, output, given in zip(losses if isinstance(losses, list) else (), pred, sizes)
        ]
        if len(values) == len(sizes) and not any(each is None for each in values):
            return self._on_host(values, sizes)
        if not self._has_warned:
            self._has_warned = True
            warn(
                "The loss has no value for each sample, so the records' loss is None. Have it "
                "keep the batch's axis, as MXNet's losses do with the right batch_axis."
            )
        return None


def _warn_of_order() -> None:
    warn(
        "The loader shuffles or leaves out samples, so predict's rows are not those of the "
        'dataset. Use shuffle=False and last_batch="keep", or predict_batches, which gives each '
        "batch with its outputs."
    )


def _mean_by_sample(
    loss: Array, output: Shape, given: Shape, batch_axis: int, kept_axis: int | None
) -> Any:
    """None if it cannot be had. `kept_axis` is the one of the output that the loss leaves."""
    if not isinstance(loss, NDArray):
        return None
    axis, shape = batch_axis % len(given), loss.shape
    if (
        len(shape) == 1
        and kept_axis not in (None, axis)
        and output[: axis + 1] == given[: axis + 1]
    ):
        return None  # a value for each time step, though there be as many steps as samples
    if shape == (given[axis],):
        return loss
    if axis < 2 <= len(given) and shape == (given[0] * given[1],):  # flattened steps and samples
        loss, shape = loss.reshape(given[:2]), given[:2]
    found = [x for x in (axis, 0) if x < len(shape) and shape[x] == given[axis]]
    return loss.mean(axis=tuple({*range(len(shape))} - {found[0]})) if found else None


def _evaluated(estimator: Estimator, batch: Batch, batch_axis: int) -> tuple[Any, ...]:
    data, label, pred, loss = estimator.evaluate_batch(batch, batch_axis)
    if not (isinstance(pred, list) and isinstance(data, list) and len(data) == len(pred)):
        raise ValueError(
            "predict needs evaluate_batch to return its data and its predictions as lists, "
            "with an entry for each device."
        )
    return data, label, pred, loss


def _joined(parts: list[Any], inputs: list[Shape], batch_axis: int) -> Any:
    """Join one output of many shards along the axis that holds its samples."""
    axis = batch_axis % len(inputs[0])
    shapes = [part.shape for part in parts]
    follows_input = all(
        len(shape) > axis and shape[axis] == given[axis] for shape, given in zip(shapes, inputs)
    )
    leads = all(shape[:1] == given[axis : axis + 1] for shape, given in zip(shapes, inputs))
    if not follows_input or (leads and shapes[0][:axis] != inputs[0][:axis]):
        axis = 0
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
        raise ValueError(
            f"Outputs of shapes {sorted(set(shapes))} cannot be joined along axis {axis}. "
            "Pad the batches to one length, or use predict_batches."
        )
    whole = mx.nd.concat(*(part.as_nd_ndarray() for part in parts), dim=axis)
    return whole.as_np_ndarray() if isinstance(parts[0], mx.np.ndarray) else whole


def _joined_shape(shapes: list[Shape], batch_axis: int) -> tuple[int, ...]:
    axis = batch_axis % len(shapes[0])
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def _of_batch(inputs: list[Shape], batch_axis: int, *parts: Any) -> Any:
    """Join one output of a batch's shards into what a single device would have given."""
    if len(parts) == 1:
        return parts[0]
    flattened = batch_axis == 1 and all(
        part.shape[:1] == (given[0] * given[1],) and part.shape[:2] != given[:2]
        for part, given in zip(parts, inputs)
    )
    if not flattened:
        return _joined(list(parts), inputs, batch_axis)
    rest = parts[0].shape[1:]
    steps = [part.reshape((*given[:2], *rest)) for part, given in zip(parts, inputs)]
    return _joined(steps, inputs, batch_axis).reshape((-1, *rest))
