"""The pass by MXNet's own calls: the net, the loss and `backward`, for each shard."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._checks import warn
from ..._mxnet import Array, Block, NDArray, amp, mx
from ..._mxnet.branches import following
from ..fields import as_arguments, weight_arguments, weight_passed_on
from ..loss_parts import has_parts, summed
from ..shards import weighted_by_size
from .job import Job, Output, Outputs, SplitBatch


def _call(loss: Block, arguments: list[Array]) -> Output:
    return loss(*arguments)


class EagerPass:
    """Serves every net and loss. `apply_loss` calls the loss, perhaps as a cached graph."""

    def __init__(
        self, job: Job, apply_loss: Callable[[Block, list[Array]], Output] = _call
    ) -> None:
        self._job, self._apply_loss = job, apply_loss

    def run(self, batch: SplitBatch) -> Outputs:
        outer = following.set(True)
        try:
            return self._run(batch)
        finally:
            following.reset(outer)

    def _run(self, batch: SplitBatch) -> Outputs:
        if not self._job.is_training:
            return self._forward(batch)
        with mx.autograd.record():
            pred, loss = self._forward(batch)
            heads = loss
            if self._job.scaled_for is not None:
                with amp().scale_loss(loss, self._job.scaled_for) as scaled:
                    heads = scaled
        for head in heads:
            head.backward()
        return pred, loss

    def _forward(self, batch: SplitBatch) -> Outputs:
        net, loss = self._job.net, self._job.loss
        pred = [net(*as_arguments(shard)) for shard in batch.data]
        try:
            return pred, [] if loss is None else self._losses(loss, pred, batch)
        except mx.MXNetError:
            if explain := getattr(loss, "_explain_label_shapes", None):  # a Module's loss can
                explain(pred[0], *as_arguments(batch.label[0]))
            raise

    def _losses(self, loss: Block, pred: list[Output], batch: SplitBatch) -> list[Array]:
        losses = []
        for index, (output, target) in enumerate(zip(pred, batch.label)):
            arguments = [output, *as_arguments(target)]
            if batch.weight is None:
                losses.append(self._apply_loss(loss, arguments))
                continue
            arguments += weight_arguments(loss, output, batch.weight[index], batch.batch_axis)
            with weight_passed_on(loss, batch.weight[index], batch.batch_axis):
                losses.append(self._apply_loss(loss, arguments))
        return total_losses(losses, batch.sizes, mx.autograd.is_recording())


def total_losses(losses: list[Output], sizes: Sequence[int], is_trained: bool) -> list[Array]:
    """Turn what the loss returned for each shard into one array, by adding up any parts."""
    if losses[0] is None and not is_trained:  # there is no validation loss
        return []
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
