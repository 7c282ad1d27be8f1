"""Sums and checks gradients on their devices. Only `all_finite` waits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._distributed.workers import Workers
from ..._mxnet import Array, Context, Model, Parameter, Trainer, mx
from ..._mxnet.arrays import dense, zero
from ..._mxnet.parameters import arrays_of, gradients_of, is_fresh, set_fresh, trainers_of
from ..._mxnet.trainers import trainable

nd = mx.nd


def with_fresh_gradients(trainer: Trainer) -> list[Parameter]:
    """The parameters whose gradient a backward pass has written since the last update."""
    return [parameter for parameter in trainable(trainer) if is_fresh(arrays_of(parameter)[0])]


def mark_used(parameters: list[Parameter]) -> None:
    for parameter in parameters:
        for array in arrays_of(parameter):
            set_fresh(array, False)


def even_out_stale(trainer: Trainer, workers: Workers) -> None:
    """Where only some devices or workers used a parameter, give the others a zero gradient.

    It is then updated on all of them. Otherwise their weights would drift apart.
    """
    parameters = trainable(trainer)
    used = workers.gather([int(any(map(is_fresh, arrays_of(each)))) for each in parameters])
    for parameter, by_worker in zip(parameters, zip(*used)):
        for array, grad in zip(arrays_of(parameter), gradients_of(parameter)):
            if not is_fresh(array) and len(arrays_of(parameter)) * workers.size > 1:
                zero(grad)
                set_fresh(array, any(by_worker))


def weigh_among_workers(model: Model, workers: Workers, size: int, mark_fresh: bool) -> float:
    """Make each worker's gradients a sum over its samples. Returns what to divide the total by.

    Args:
        model: The estimator.
        workers: The workers, which know each one's number of samples in this step.
        size: What this worker alone would divide by, or 0 if it has no batch.
        mark_fresh: Whether the zero gradients of a worker without a batch count as fresh.
    """
    if workers.size == 1:
        return size
    mine, everyone = workers.samples[workers.rank], sum(workers.samples)
    if not size or size != mine:
        for parameter in trainable(*trainers_of(model)):
            for array, grad in zip(arrays_of(parameter), gradients_of(parameter)):
                if size:
                    grad *= mine / size  # to the sum over samples, whatever shape the loss has
                else:
                    zero(grad)
                    set_fresh(array, mark_fresh)
    return everyone / workers.size if workers.averages else everyone


def sum_on_first_device(parameters: list[Parameter]) -> None:
    """Add up the gradients on the first device, and zero the others.

    A kvstore that updates the weights does so as it sums, and leaves no moment to read the sums.
    After this they can be read and changed, and the kvstore's own sum adds only zeros.
    """
    for first, *others in zip(*_by_device(parameters)):
        if others:
            total = sum((grad.as_in_context(first.context) for grad in others), first)
            total.copyto(first)
        for grad in others:
            zero(grad)


def widened(grad: Array) -> Array:
    return grad.astype("float32") if grad.dtype == np.float16 else grad


def _by_device(parameters: list[Parameter]) -> list[tuple[Array, ...]]:
    return list(zip(*([grad.as_nd_ndarray() for grad in gradients_of(p)] for p in parameters)))


def all_finite(parameters: list[Parameter]) -> bool:
    """Whether the summed gradients are finite. It reads the first device, which has the sums."""
    return not parameters or bool(finite_flag(_by_device(parameters)[0]).asnumpy()[0])


def finite_flag(arrays: Sequence[Array]) -> Array:
    """An array that will hold 1 if every value is finite, and else 0."""
    flags: dict[Context, Array] = {}
    for array in (x.as_nd_ndarray() for x in arrays if np.dtype(x.dtype).kind == "f"):
        if array.context not in flags:
            flags[array.context] = nd.ones((1,), array.context)
        nd.all_finite(dense(array), init_output=False, out=flags[array.context])
    context = arrays[0].context
    return math.prod((x.as_in_context(context) for x in flags.values()), start=nd.ones(1, context))


class Reduced(NamedTuple):
    """One trainer's gradients, summed over samples, devices and workers."""

    parameters: list[Parameter]
    to_mean: float  # the factor by which the optimizer will turn the sums into means
    in_store: bool  # whether a kvstore updates; if so, only the first device has the sums

    def by_device(self) -> list[tuple[Array, ...]]:
        """The gradients of each device that has the sums."""
        return _by_device(self.parameters)[: 1 if self.in_store else None]
