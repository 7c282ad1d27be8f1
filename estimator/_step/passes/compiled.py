"""The compiled pass: the net, the loss and the backward pass as one graph on each device.

The graph is traced once, and bound to memory for each shape of shard. A shape is bound when it
comes for the second time, and is kept only if a trial gives what the eager pass gives.

A shard's *signature* is a key made of its arrays' shapes, types and device.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from functools import partial

from ..._mxnet import Array, Context, amp, amp_is_on, mx, trainers
from ..._mxnet.arrays import Fields
from ..._mxnet.blocks import release_static_memory
from ..._mxnet.unmodified import Disagreement, NotYet, Unsupported
from .._driver import HAS_KERNELS, Watch
from ..fields import weight_arguments
from .eager import EagerPass, total_losses
from .executor import Executor
from .job import FieldCounts, Job, Outputs, SplitBatch
from .layout import ArraySpec, Layout, first_prediction, layout_for
from .memory import Memory
from .tracing import trace
from .trial import Digest, WrittenArrays, agrees, dry_run
from .twins import Twins

Inputs = tuple[Array, ...]  # one device's data, labels and sample weights, in that order

_MOST_SHAPES_NOTED = 1024
_FEW_SHAPES = 8  # until more have been seen, a new shape is taken for part of the warm-up
# With any of these environment variables set, an executor would run other operators than the
# eager pass, or draw other random numbers. Each has the values that leave it off.
_CONFLICTING_VARIABLES = {
    "MXNET_SUBGRAPH_BACKEND": ("NONE",),
    "MXNET_BACKWARD_DO_MIRROR": ("NONE", "0", ""),
    "MXNET_CPU_PARALLEL_RAND_COPY": ("NONE",),
}


def check_environment(job: Job, on_gpu: bool) -> None:
    """Raise `Unsupported` if MXNet's build or mode rules out a compiled pass for any net."""
    if not HAS_KERNELS:
        raise Unsupported("This build of MXNet hides how oneDNN lays out its arrays.")
    if mx.is_np_shape():
        raise Unsupported("Numpy mode is on.")
    if not on_gpu and (amp_is_on() or job.scaled_for is not None):
        raise Unsupported("AMP is on, and this is the CPU.")
    for name, off in _CONFLICTING_VARIABLES.items():
        if os.environ.get(name, "NONE") not in off:
            raise Unsupported(f"The environment sets {name}.", "Unset it.")


def check_uneven_shards(layouts: list[Layout]) -> None:
    """Raise `Unsupported` if the loss has the same shape on shards of different sizes.

    Such a loss is a mean, which `weighted_by_size` must scale before the backward pass.
    """
    if len({tuple(layout.loss) for layout in layouts}) == 1:
        raise Unsupported(
            "The loss is a mean, and the contexts' shards are uneven.",
            "Make the batch size a multiple of the number of contexts.",
        )


class CompiledPass:
    """A trace of one job, with an executor for each signature that has been bound.

    The constructor raises `Unsupported` if the job cannot be traced.
    """

    def __init__(self, job: Job, counts: FieldCounts, on_gpu: bool, memory: Memory) -> None:
        check_environment(job, on_gpu)
        self._job, self._on_gpu, self._memory, self._watch = job, on_gpu, memory, Watch()
        self._trace = trace(job, counts, on_gpu, self._watch)
        self._executors = memory.new_table()
        # Every signature that has been seen, with the reason if it could not be bound.
        self._refusals: dict[bytes, Unsupported | None] = {}
        # The shape and type of the net's output for each signature, to shape sample weights by.
        self._prediction_specs: dict[bytes, ArraySpec] = {}
        self._tried: set[Hashable] = set()  # the GPUs, or the CPU's signatures, that passed a trial

    def is_current(self, job: Job) -> bool:
        is_same = job.net is self._job.net and job.loss is self._job.loss
        return is_same and job.scaled_for is self._job.scaled_for and self._watch.sees_no_change()

    def release(self) -> None:
        self._memory.drop_table(self._executors)

    def run(self, batch: SplitBatch, shards: list[Inputs], signatures: list[bytes]) -> Outputs:
        """Run the batch. If this raises `Unsupported`, the eager pass can still run it instead."""
        try:
            executors = [self._executors[signature] for signature in signatures]
        except KeyError:
            executors = []
        if not executors:
            executors = self._bind(batch, shards, signatures)
        if self._trace.counts.weights:
            shards = [
                self._with_shaped_weights(*pair, batch.batch_axis)
                for pair in zip(shards, signatures)
            ]
        return self._run(executors, shards, batch.sizes)

    def _run(
        self,
        executors: list[Executor],
        shards: list[Inputs],
        sizes: Sequence[int],
        draws_masks: bool = True,
    ) -> Outputs:
        job, scale = self._job, None
        is_uneven = bool(sizes) and sizes[0] != sizes[-1]
        if job.is_training and is_uneven:
            check_uneven_shards([executor.layout for executor in executors])
        if job.scaled_for is not None:
            with amp().scale_loss([], job.scaled_for):  # which tells the trainer the scale
                scale = trainers.loss_scaler(job.scaled_for).loss_scale
        results = [
            executor.run(shard, scale, draws_masks) for executor, shard in zip(executors, shards)
        ]
        pred, losses = self._trace.pred.taken_from(results), self._trace.loss.taken_from(results)
        has_parts = self._trace.loss.nesting != 0
        if losses and (is_uneven or has_parts):
            losses = total_losses(losses, sizes, job.is_training)
        return pred, losses

    def _with_shaped_weights(self, shard: Inputs, signature: bytes, batch_axis: int) -> Inputs:
        """The shard, with its sample weights reshaped as the loss needs them."""
        if not (count := self._trace.counts.weights):
            return shard
        if signature not in self._prediction_specs:
            self._prediction_specs[signature] = first_prediction(self._trace, shard)
        weight = shard[-1] if count == 1 else Fields(shard[-count:])
        output = self._prediction_specs[signature]
        return (*shard[:-count], *weight_arguments(self._job.loss, output, weight, batch_axis))

    def _bind(
        self, batch: SplitBatch, shards: list[Inputs], signatures: list[bytes]
    ) -> list[Executor]:
        """An executor for each shard. If one cannot be bound, its signature is not tried again."""
        new = [signature for signature in signatures if signature not in self._executors]
        self._check_worth_binding(new, shards[0][0].context)
        try:
            return self._bind_and_try(batch, shards, signatures)
        except Unsupported as refusal:
            self._refusals.update(dict.fromkeys(new, refusal.detached()))
            raise

    def _check_worth_binding(self, new: list[bytes], context: Context) -> None:
        """Raise `Unsupported` unless now is the time to bind these signatures."""
        for signature in new:
            if refusal := self._refusals.get(signature):
                raise refusal.detached()
        is_known = all(signature in self._refusals for signature in new)
        if len(self._refusals) < _MOST_SHAPES_NOTED:
            self._refusals.update(dict.fromkeys(new))
        are_few = len(self._refusals) <= _FEW_SHAPES * len(new)
        # A GPU that already has a pool binds a shape at first sight. An eager pass, as for a short
        # last batch, would need as much memory again beside the pool.
        if not is_known and not (are_few and self._memory.has_pool(context)):
            if are_few:
                raise NotYet
            raise Unsupported(
                "The batches keep coming in new shapes.", "Pad them to a few lengths."
            )
        self._memory.check_backoff()

    def _bind_and_try(
        self, batch: SplitBatch, shards: list[Inputs], signatures: list[bytes]
    ) -> list[Executor]:
        contexts = [shard[0].context for shard in shards]
        kind = "gpu" if self._on_gpu else "cpu"
        if len(set(contexts)) < len(contexts) or {x.device_type for x in contexts} != {kind}:
            raise Unsupported("The shards are not each on a device of their own, of one kind.")
        shards = [
            self._with_shaped_weights(*pair, batch.batch_axis) for pair in zip(shards, signatures)
        ]
        layouts = [layout_for(self._trace, [field.shape for field in shard]) for shard in shards]
        if self._job.is_training and len(set(batch.sizes)) > 1:
            check_uneven_shards(layouts)
        needed = {
            context: layout.most_bytes
            for signature, context, layout in zip(signatures, contexts, layouts)
            if signature not in self._executors
        }
        self._memory.make_room(needed)
        # On the CPU every shape gets a trial, as oneDNN picks its kernels by shape. A GPU gets only
        # one, whose purpose is to catch a wrong graph.
        trials: set[Hashable] = {*contexts} if self._on_gpu else {*signatures}
        written = self._written_arrays(contexts)
        mx.nd.waitall()  # raises any error of earlier work, which the trial must not swallow
        expected = [] if trials <= self._tried else self._try_eagerly(batch, written)
        if self._on_gpu:
            release_static_memory(self._job.net, self._job.loss)
        with self._memory.attempt(contexts):
            new = {
                signature: Executor(self._trace, layout, shard, self._memory.pool_of(context))
                for signature, context, layout, shard in zip(signatures, contexts, layouts, shards)
                if signature not in self._executors
            }
            executors = [new.get(each) or self._executors[each] for each in signatures]
            for executor in executors:
                executor.clear_masks()
            with self._memory.allocating(list(new.values())):
                run = partial(self._run, executors, shards, batch.sizes, draws_masks=False)
                found = dry_run(run, written, reads=bool(expected))
        if expected and not agrees(found, expected[0], expected[-1]):
            devices = ", ".join(map(str, contexts))
            raise Disagreement(f"On {devices} the graph gave other values than the eager pass.")
        self._tried |= trials
        self._executors.update(new)
        return executors

    def _written_arrays(self, contexts: list[Context]) -> WrittenArrays:
        try:
            return WrittenArrays(self._trace, contexts)
        except (RuntimeError, mx.gluon.parameter.DeferredInitializationError) as error:
            raise Unsupported("The parameters are not on the shards' devices.") from error

    def _try_eagerly(self, batch: SplitBatch, written: WrittenArrays) -> list[list[Digest]]:
        """Run the eager pass, and return the digests of each run, which the graph must match.

        On a GPU it runs twice, to show how far cuDNN differs from itself. It also shows there which
        blocks MXNet fuses, so the job is then traced again with just those fused.
        """
        if self._on_gpu:
            self._memory.release()
        job, twins = self._job, Twins(self._job.mode)
        if self._on_gpu or self._trace.dropouts:
            job = job._replace(net=twins.of(job.net), loss=twins.of(job.loss))
        run = partial(EagerPass(job).run, batch)
        digests = [dry_run(run, written) for _ in range(2 if self._on_gpu else 1)]
        if twins.fused:
            self._trace = trace(self._job, self._trace.counts, True, self._watch, twins.fused)
        return digests
