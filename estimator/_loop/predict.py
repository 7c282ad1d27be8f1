"""Runs the validation net over data, and joins its outputs in order on the CPU."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from .._mxnet import Batch, mx
from .._mxnet.arrays import arrays_in, map_arrays
from .._mxnet.throttle import Throttle
from ..batch_processor import BatchProcessor, forward
from ..data._source import Source

if TYPE_CHECKING:
    from ..estimator import Estimator


def predict(
    estimator: Estimator,
    processor: BatchProcessor,
    source: Source,
    batch_axis: int,
    has_users_step: bool,
) -> Any:
    outputs, shapes, throttle = [], [], Throttle(estimator.fast_paths)
    with mx.autograd.pause():
        for batch in source.batches():
            if has_users_step and not hasattr(batch, "shape"):  # it may prepare the inputs
                inputs, pred = _by_users_step(estimator, batch, batch_axis)
            else:
                inputs, pred = forward(estimator, processor, batch, batch_axis)
            sizes = [next(arrays_in(shard)).shape for shard in inputs]
            pred = map_arrays(lambda array: array.as_in_context(mx.cpu()), pred)
            outputs.append(map_arrays(partial(_of_batch, sizes, batch_axis), *pred))
            shapes.append(_joined_shape(sizes, batch_axis))
            throttle.add(list(arrays_in(outputs[-1])))
    if not outputs:
        raise ValueError("data yields no batch. Check that its dataset is not empty.")
    result = map_arrays(lambda *parts: _joined(list(parts), shapes, batch_axis), *outputs)
    for array in arrays_in(result):
        array.wait_to_read()
    return result


def _by_users_step(estimator: Estimator, batch: Batch, batch_axis: int) -> tuple[Any, Any]:
    data, _, pred, _ = estimator.evaluate_batch(batch, batch_axis)
    if not (isinstance(pred, list) and isinstance(data, list) and len(data) == len(pred)):
        raise ValueError(
            "predict needs evaluate_batch to return its data and its predictions as lists, "
            "with an entry for each device."
        )
    return data, pred


def _joined(parts: list[Any], inputs: list[tuple[int, ...]], batch_axis: int) -> Any:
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
            "Pad the batches to one length, or predict each length apart."
        )
    whole = mx.nd.concat(*(part.as_nd_ndarray() for part in parts), dim=axis)
    return whole.as_np_ndarray() if isinstance(parts[0], mx.np.ndarray) else whole


def _joined_shape(shapes: list[tuple[int, ...]], batch_axis: int) -> tuple[int, ...]:
    axis = batch_axis % len(shapes[0])
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def _of_batch(inputs: list[tuple[int, ...]], batch_axis: int, *parts: Any) -> Any:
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
