"""One batch's forward and backward pass."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union

from ._mxnet import NDArray, amp, mx
from ._step.fast.loss import apply_loss
from ._step.fast.net import apply_net
from ._step.shards import Fields, Shards, Splitter, arrays_in, weighted_by_size, zero_idle_gradients

if TYPE_CHECKING:
    from .estimator import Estimator

__all__ = ["BatchProcessor"]

Selection = Union[int, str, Sequence[Union[int, str]]]
Result = tuple[list[Any], list[Any], list[Any], list[Any]]

_UNSET: Any = object()
_ATTRIBUTES = {
    "inputs": "_input_fields",
    "labels": "_label_fields",
    "sample_weight": "_weight_fields",
}


class BatchProcessor:
    """Runs the net and the loss on a batch. Override `fit_batch` or `evaluate_batch` to change how.

    `inputs`, `labels` and `sample_weight` pick fields of the batch, by position or by dict key:
    one each, or a list. The calls are `net(*inputs)` and `loss(output, *labels, *sample_weight)`.
    By default the first field is the input and the second the label; `labels=None` means none.
    """

    # On the class, because subclasses need not call __init__.
    _input_fields: Selection = 0
    _label_fields: Selection | None = 1
    _weight_fields: Selection | None = None
    _may_warn = True

    def __init__(
        self,
        *,
        inputs: Selection = _UNSET,
        labels: Selection | None = _UNSET,
        sample_weight: Selection | None = _UNSET,
    ) -> None:
        given = {"inputs": inputs, "labels": labels, "sample_weight": sample_weight}
        for name, selection in given.items():
            if selection is _UNSET:
                continue
            keys = _keys(selection)
            if not all(isinstance(key, (int, str)) for key in keys) or (
                name == "inputs" and not keys
            ):
                raise ValueError(
                    f"{name} is {selection!r}, but must be a position in the batch, "
                    "a dict key, or a list of those."
                )
            setattr(self, _ATTRIBUTES[name], selection)
            self._may_warn = False

    def fit_batch(self, estimator: Estimator, train_batch: Any, batch_axis: int = 0) -> Result:
        """Compute the gradients. Returns data, label, pred and loss, each with a shard a device."""
        data, label = self._get_data_and_label(train_batch, estimator.context, batch_axis)
        weight = self._weight_shards(train_batch, estimator.context, batch_axis)
        scaler = getattr(estimator.trainer, "_amp_loss_scaler", None)
        with mx.autograd.record():
            pred = [apply_net(estimator, estimator.net, _arguments(shard)) for shard in data]
            loss = _losses(estimator, estimator.loss, data, pred, label, weight, batch_axis)
            heads = loss
            if scaler is not None:
                with amp().scale_loss(loss, estimator.trainer) as scaled:
                    heads = scaled
        for head in heads:
            head.backward()
        zero_idle_gradients(estimator.trainer, data)
        return data, label, pred, loss

    def evaluate_batch(self, estimator: Estimator, val_batch: Any, batch_axis: int = 0) -> Result:
        """Run the validation net and loss. Returns the same four lists as `fit_batch`."""
        data, label = self._get_data_and_label(val_batch, estimator.context, batch_axis)
        weight = self._weight_shards(val_batch, estimator.context, batch_axis)
        pred = [apply_net(estimator, estimator.val_net, _arguments(shard)) for shard in data]
        loss = _losses(estimator, estimator.val_loss, data, pred, label, weight, batch_axis)
        return data, label, pred, loss

    def _get_data_and_label(
        self, batch: Any, ctx: Sequence[Any], batch_axis: int = 0
    ) -> tuple[list[Any], list[Any]]:
        if self._may_warn and isinstance(batch, (list, tuple)) and len(batch) > 2:
            self._may_warn = False
            warnings.warn(
                f"A batch has {len(batch)} fields: the first is the data, the second the label, "
                "and the rest go unused. Choose with BatchProcessor(inputs=, labels=, "
                "sample_weight=).",
                stacklevel=2,
            )
        splitter = self._splitter(batch, ctx, batch_axis)
        data = _split(splitter, batch, self._input_fields, "inputs")
        if not _keys(self._label_fields):
            return data, [None] * len(data)
        return data, _split(splitter, batch, self._label_fields, "labels")

    def _splitter(self, batch: Any, contexts: Sequence[Any], batch_axis: int) -> Splitter:
        first = _field(batch, _keys(self._input_fields)[0], "inputs")
        return Splitter(first[0] if _holds_arrays(first) else first, contexts, batch_axis)

    def _weight_shards(self, batch: Any, contexts: Sequence[Any], batch_axis: int) -> Shards | None:
        if self._weight_fields is None:
            return None
        splitter = self._splitter(batch, contexts, batch_axis)
        return _split(splitter, batch, self._weight_fields, "sample_weight")


def _keys(selection: Any) -> Sequence[Any]:
    if selection is None:
        return ()
    return selection if isinstance(selection, (list, tuple)) else (selection,)


def _holds_arrays(field: Any) -> bool:
    return isinstance(field, (list, tuple)) and bool(field) and hasattr(field[0], "context")


def _field(batch: Any, key: Any, role: str) -> Any:
    if hasattr(batch, "shape"):  # a batch of one field is the array itself
        batch = [batch]
    try:
        return getattr(batch, key) if isinstance(key, str) and _has(batch, key) else batch[key]
    except (IndexError, KeyError, TypeError):
        if isinstance(batch, Mapping):
            holds = f"has the keys {list(batch)}"
        elif isinstance(batch, (list, tuple)):
            holds = f"has {len(batch)} field(s), numbered from 0"
        else:
            holds = f"is a {type(batch).__name__}"
        raise ValueError(
            f"The {role} are to be field {key!r} of the batch, but the batch {holds}. "
            "Pick fields with BatchProcessor(inputs=, labels=); labels=None means there is none."
        ) from None


def _has(batch: Any, name: str) -> bool:
    return name in getattr(batch, "_fields", ())  # a named tuple


def _split(splitter: Splitter, batch: Any, selection: Any, role: str) -> Shards:
    keys, fields = [], []
    for key in _keys(selection):
        field = _field(batch, key, role)
        for member in field if _holds_arrays(field) else [field]:
            keys.append(key)
            fields.append(splitter.split(member))
    if len(fields) == 1:
        return splitter.shards(fields[0])
    shards = splitter.shards(Fields(shard) for shard in zip(*fields))
    for shard in shards:
        shard.keys = keys
    return shards


def _arguments(shard: Any) -> tuple[Any, ...]:
    return shard if isinstance(shard, Fields) else () if shard is None else (shard,)


def _losses(
    estimator: Estimator,
    loss: Any,
    data: list[Any],
    pred: list[Any],
    label: list[Any],
    weight: list[Any] | None,
    batch_axis: int,
) -> list[Any]:
    losses = []
    for index, (output, target) in enumerate(zip(pred, label)):
        arguments = [output, *_arguments(target)]
        if weight is not None:
            arguments += _weight_arguments(loss, output, weight[index], batch_axis)
        losses.append(apply_loss(estimator, loss, arguments))
        if not isinstance(losses[-1], NDArray) and mx.autograd.is_recording():
            raise ValueError(
                f"The loss returned a {type(losses[-1]).__name__}, but training needs one array. "
                "Add its parts up inside the loss."
            )
    return weighted_by_size(losses, getattr(data, "sizes", ()))


def _weight_arguments(loss: Any, output: Any, weight: Any, batch_axis: int) -> list[Any]:
    """MXNet's losses broadcast a weight from the right, so it needs the axes of the output."""
    stock = (kind for kind in type(loss).__mro__ if kind.__module__ == mx.gluon.loss.__name__)
    if next(stock, mx.gluon.loss.Loss) is mx.gluon.loss.Loss or isinstance(weight, Fields):
        return list(_arguments(weight))
    if isinstance(loss, mx.gluon.loss.CTCLoss):
        return [None, None, weight]
    if isinstance(loss, mx.gluon.loss.TripletLoss):
        raise ValueError("TripletLoss takes no sample_weight. Subclass it, and weigh its result.")
    shape = output.shape
    time_major = weight.ndim == 1 and batch_axis < len(shape) and shape[batch_axis] == weight.size
    axes = (1,) * (batch_axis % len(shape) if time_major else 0) + weight.shape
    if isinstance(loss, mx.gluon.loss.SoftmaxCrossEntropyLoss) and len(axes) == len(shape) - 1:
        at = loss._axis % len(shape)  # a weight for each label
        axes = (*axes[:at], 1, *axes[at:])
    weight = weight.reshape(axes + (1,) * (len(shape) - len(axes)))
    return [weight.astype(output.dtype, copy=False)]


def first_input(estimator: Any, batch: Any) -> Any:
    """The array that tells how many samples a batch has, or None."""
    key = _keys(getattr(getattr(estimator, "batch_processor", None), "_input_fields", 0))[0]
    try:
        return next(arrays_in(_field(batch, key, "inputs")), None)
    except ValueError:  # a processor of the user's own, with batches of its own kind
        return next(arrays_in(batch), None)


def forward(
    estimator: Estimator, processor: Any, batch: Any, batch_axis: int
) -> tuple[list[Any], list[Any]]:
    """The shards of a batch's inputs, and the validation net's output for each."""
    own_split = getattr(processor, "_get_data_and_label", None)
    if not isinstance(processor, BatchProcessor):
        processor = BatchProcessor()
    if own_split and getattr(own_split, "__func__", None) is not BatchProcessor._get_data_and_label:
        fields = [batch, batch] if hasattr(batch, "shape") else batch  # a stand-in for the label
        data = own_split(fields, estimator.context, batch_axis)[0]
    else:
        splitter = processor._splitter(batch, estimator.context, batch_axis)
        data = _split(splitter, batch, processor._input_fields, "inputs")
    return data, [apply_net(estimator, estimator.val_net, _arguments(shard)) for shard in data]


def infer_shapes(estimator: Estimator, batch: Any) -> None:
    """Finish a deferred initialisation, by a forward pass that changes nothing else."""
    if not any(parameter._deferred_init for parameter in estimator.trainer._params):
        return
    validation = estimator.val_net, estimator.val_loss
    estimator.val_net, estimator.val_loss = estimator.net, estimator.loss
    try:
        estimator.evaluate_batch(batch, estimator.batch_axis)
    finally:
        estimator.val_net, estimator.val_loss = validation
