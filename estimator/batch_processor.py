"""One batch's forward and backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Union

from ._checks import warn
from ._mxnet import Batch, Block, Context, NDArray, amp, mx, trainers
from ._step.fast.kept import kept_by
from ._step.fast.loss import apply_loss
from ._step.fast.net import apply_net
from ._step.fast.staging import Staging
from ._step.fast.whole import Outputs, as_one_graph
from ._step.fields import (
    as_arguments,
    field_of,
    holds_arrays,
    keys_of,
    split_fields,
    weight_arguments,
)
from ._step.loss_parts import has_parts, summed
from ._step.shards import Shards, Splitter, weighted_by_size, zero_idle_gradients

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
            keys = keys_of(selection)
            if not all(isinstance(key, (int, str)) for key in keys) or (
                name == "inputs" and not keys
            ):
                raise ValueError(
                    f"{name} is {selection!r}, but must be a position in the batch, "
                    "a dict key, or a list of those."
                )
            setattr(self, _ATTRIBUTES[name], selection)
            self._may_warn = False

    def fit_batch(self, estimator: Estimator, train_batch: Batch, batch_axis: int = 0) -> Result:
        """Compute the gradients. Returns data, label, pred and loss, each with a shard a device."""
        data, label = _on_devices(self, estimator, train_batch, batch_axis)
        weight = self._weight_shards(train_batch, estimator.context, batch_axis)
        plain = partial(_trained, estimator, data, label, weight, batch_axis)
        if weight is None and trainers.loss_scaler(estimator.trainer) is None:
            pred, loss = as_one_graph(
                estimator, estimator.net, estimator.loss, data, label, plain, training=True
            )
        else:
            pred, loss = plain()
        zero_idle_gradients(estimator, data)
        return data, label, pred, loss

    def evaluate_batch(self, estimator: Estimator, val_batch: Batch, batch_axis: int = 0) -> Result:
        """Run the validation net and loss. Returns the same four lists as `fit_batch`."""
        data, label = _on_devices(self, estimator, val_batch, batch_axis)
        weight = self._weight_shards(val_batch, estimator.context, batch_axis)
        plain = partial(_evaluated, estimator, data, label, weight, batch_axis)
        if weight is None:
            pred, loss = as_one_graph(
                estimator, estimator.val_net, estimator.val_loss, data, label, plain
            )
        else:
            pred, loss = plain()
        return data, label, pred, loss

    def _get_data_and_label(
        self, batch: Batch, ctx: Sequence[Context], batch_axis: int = 0
    ) -> tuple[list[Any], list[Any]]:
        if self._may_warn and isinstance(batch, (list, tuple)) and len(batch) > 2:
            self._may_warn = False
            warn(
                f"A batch has {len(batch)} fields: the first is the data, the second the label, "
                "and the rest go unused. Choose with BatchProcessor(inputs=, labels=, "
                "sample_weight=).",
            )
        splitter = self._splitter(batch, ctx, batch_axis)
        data = split_fields(splitter, batch, self._input_fields, "inputs")
        if not keys_of(self._label_fields):
            return data, [None] * len(data)
        return data, split_fields(splitter, batch, self._label_fields, "labels")

    def _splitter(self, batch: Batch, contexts: Sequence[Context], batch_axis: int) -> Splitter:
        first = field_of(batch, keys_of(self._input_fields)[0], "inputs")
        return Splitter(first[0] if holds_arrays(first) else first, contexts, batch_axis)

    def _weight_shards(
        self, batch: Batch, contexts: Sequence[Context], batch_axis: int
    ) -> Shards | None:
        if self._weight_fields is None:
            return None
        splitter = self._splitter(batch, contexts, batch_axis)
        return split_fields(splitter, batch, self._weight_fields, "sample_weight")


def fields_of(processor: BatchProcessor) -> list[Sequence[Any]]:
    """The keys of the inputs, the labels and the sample weights."""
    return [keys_of(getattr(processor, name)) for name in _ATTRIBUTES.values()]


def _on_devices(
    processor: BatchProcessor, estimator: Estimator, batch: Batch, batch_axis: int
) -> tuple[list[Any], list[Any]]:
    split = processor._get_data_and_label
    # A split of the user's own might keep a buffer, which is soon written again.
    if getattr(split, "__func__", None) is BatchProcessor._get_data_and_label:
        batch = _staged(processor, estimator, batch)
    return split(batch, estimator.context, batch_axis)


def _staged(processor: BatchProcessor, estimator: Estimator, batch: Batch) -> Batch:
    contexts = estimator.context
    if contexts[0].device_type != "gpu" or not getattr(estimator, "fast_paths", False):
        return batch
    inputs, labels, _ = fields_of(processor)
    return kept_by(estimator, Staging).staged(batch, [*inputs, *labels], contexts)


def _trained(
    estimator: Estimator,
    data: list[Any],
    label: list[Any],
    weight: Shards | None,
    batch_axis: int,
    train_mode: bool = True,
) -> Outputs:
    with mx.autograd.record(train_mode):
        pred = _outputs(estimator, estimator.net, data)
        heads = loss = _losses(estimator, estimator.loss, data, pred, label, weight, batch_axis)
        if trainers.loss_scaler(estimator.trainer) is not None:
            with amp().scale_loss(loss, estimator.trainer) as scaled:
                heads = scaled
    for head in heads:
        head.backward(train_mode=train_mode)
    return pred, loss


def _evaluated(
    estimator: Estimator, data: list[Any], label: list[Any], weight: Shards | None, batch_axis: int
) -> Outputs:
    pred = _outputs(estimator, estimator.val_net, data)
    return pred, _losses(estimator, estimator.val_loss, data, pred, label, weight, batch_axis)


def _outputs(estimator: Estimator, net: Block, data: list[Any]) -> list[Any]:
    fast = getattr(estimator, "fast_paths", False)
    return [apply_net(net, as_arguments(shard), fast) for shard in data]


def _losses(
    estimator: Estimator,
    loss: Block,
    data: list[Any],
    pred: list[Any],
    label: list[Any],
    weight: list[Any] | None,
    batch_axis: int,
) -> list[Any]:
    losses = []
    for index, (output, target) in enumerate(zip(pred, label)):
        arguments = [output, *as_arguments(target)]
        if weight is not None:
            arguments += weight_arguments(loss, output, weight[index], batch_axis)
        losses.append(apply_loss(loss, arguments, getattr(estimator, "fast_paths", False)))
    sizes, is_trained = getattr(data, "sizes", ()), mx.autograd.is_recording()
    if any(map(has_parts, losses)):
        try:
            return summed(losses, sizes)
        except ValueError as error:
            if is_trained:
                raise
            warn(f"The validation loss is not the sum of its parts. {error}")
            return losses  # a metric may still read them
    if is_trained and not isinstance(losses[0], NDArray):
        raise ValueError(
            f"The loss returned a {type(losses[0]).__name__}, but training needs an NDArray, or a "
            "tuple or dict of them. Compute it with MXNet's operators."
        )
    return weighted_by_size(losses, sizes)


def forward(
    estimator: Estimator, processor: Any, batch: Batch, batch_axis: int
) -> tuple[list[Any], list[Any]]:
    """The shards of a batch's inputs, and the validation net's output for each."""
    own_split = getattr(processor, "_get_data_and_label", None)
    if not isinstance(processor, BatchProcessor):
        processor = BatchProcessor()
    if own_split and getattr(own_split, "__func__", None) is not BatchProcessor._get_data_and_label:
        fields = [batch, batch] if hasattr(batch, "shape") else batch  # a stand-in for the label
        data = own_split(fields, estimator.context, batch_axis)[0]
    else:
        batch = _staged(processor, estimator, batch)
        splitter = processor._splitter(batch, estimator.context, batch_axis)
        data = split_fields(splitter, batch, processor._input_fields, "inputs")
    net, no_labels = estimator.val_net, [None] * len(data)
    (pred,) = as_one_graph(
        estimator, net, None, data, no_labels, lambda: (_outputs(estimator, net, data),)
    )
    return data, pred
