"""Sums, checks and clips gradients on their devices. Only `all_finite` waits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .._distributed.workers import Workers
from .._mxnet import Array, Model, Parameter, Trainer, mx
from .._mxnet.arrays import dense, zero
from .._mxnet.parameters import (
    arrays_of,
    is_fresh,
    set_fresh,
    trainer_parameters,
    trainers_of,
    zero_gradients,
)
from .._mxnet.trainers import trainable

nd = mx.nd
_LARGEST = 3e38  # MXNet's operators take their limits as float32


def fresh(trainer: Trainer) -> list[Any]:
    """The parameters whose gradient the last batches have written."""
    return [parameter for parameter in trainable(trainer) if is_fresh(arrays_of(parameter)[0])]


def mark_used(parameters: list[Parameter]) -> None:
    for parameter in parameters:
        for array in arrays_of(parameter):
            set_fresh(array, False)


def even_out_stale(trainer: Trainer, workers: Workers) -> None:
    """A parameter that only some devices used is updated on all, or they would drift apart."""
    parameters = trainable(trainer)
    used = workers.gather([int(any(map(is_fresh, arrays_of(each)))) for each in parameters])
    for parameter, by_worker in zip(parameters, zip(*used)):
        for array, grad in zip(arrays_of(parameter), parameter.list_grad()):
            if not is_fresh(array) and len(arrays_of(parameter)) * workers.size > 1:
                zero(grad)
                set_fresh(array, any(by_worker))


def weigh_among_workers(model: Model, workers: Workers, size: int, mark_fresh: bool) -> float:
    """What to divide the gradient of all workers by. `size` is this one's, or 0 if it is idle."""
    if workers.size == 1:
        return size
    mine, everyone = workers.samples[workers.rank], sum(workers.samples)
    for parameter in trainable(*trainers_of(model)) if size != mine or not size else ():
        for array, grad in zip(arrays_of(parameter), parameter.list_grad()):
            if size:
                grad *= mine / size  # to the sum over samples, whatever shape the loss has
            else:
                zero(grad)
                set_fresh(array, mark_fresh)
    return everyone / workers.size if workers.averages else everyone


def sum_on_first_device(parameters: list[Parameter]) -> None:
    """Reduce the gradients ahead of a kvstore that would update the weights as it did so."""
    for first, *others in zip(*_by_device(parameters)):
        if others:
            total = sum((grad.as_in_context(first.context) for grad in others), first)
            total.copyto(first)
        for grad in others:
            zero(grad)


def _wide(grad: Array) -> Any:
    return grad.astype("float32") if grad.dtype == np.float16 else grad


def _by_device(parameters: list[Parameter]) -> list[tuple[Any, ...]]:
    return list(zip(*([grad.as_nd_ndarray() for grad in p.list_grad()] for p in parameters)))


def all_finite(parameters: list[Parameter]) -> bool:
    """After the reduction the first device holds the whole gradient."""
    return not parameters or bool(finite_flag(_by_device(parameters)[0]).asnumpy()[0])


def finite_flag(arrays: Sequence[Array]) -> Any:
    """An array that will hold 1 if every value is finite, and else 0."""
    flags: dict[Any, Any] = {}
    for array in (x.as_nd_ndarray() for x in arrays if np.dtype(x.dtype).kind == "f"):
        if array.context not in flags:
            flags[array.context] = nd.ones((1,), array.context)
        nd.all_finite(dense(array), init_output=False, out=flags[array.context])
    context = arrays[0].context
    return math.prod((x.as_in_context(context) for x in flags.values()), start=nd.ones(1, context))


class Reduced(NamedTuple):
    """One trainer's gradients, summed over samples, devices and workers."""

    parameters: list[Parameter]
    to_mean: float  # the factor that the optimizer will apply
    in_store: bool  # then the first device has the sums, and the others have zeros

    def by_device(self) -> list[tuple[Any, ...]]:
        return _by_device(self.parameters)[: 1 if self.in_store else None]


class Clipping(NamedTuple):
    """Limits on the mean gradient, applied in this order."""

    clip_value: float | None = None
    clip_norm: float | None = None
    clip_global_norm: float | None = None

    def given(self) -> dict[str, float]:
        """Those that can take effect, as an infinite one cannot."""
        return {name: x for name, x in zip(self._fields, self) if x is not None and x < math.inf}

    def apply(self, parts: Sequence[Reduced]) -> None:
        given, parts = self.given(), [part for part in parts if part.parameters]
        for part in parts if given.keys() - {"clip_global_norm"} else ():
            limits = {name: min(limit / part.to_mean, _LARGEST) for name, limit in given.items()}
            for grad in chain(*part.by_device()):
                if limit := limits.get("clip_value"):
                    nd.clip(grad, -limit, limit, out=grad)
                if limit := limits.get("clip_norm"):
                    _scale((grad,), _factor(_norms((grad,)), limit))
        if parts and (limit := given.get("clip_global_norm")):
            _limit_global_norm(parts, limit)


def _limit_global_norm(parts: Sequence[Reduced], limit: float) -> None:
    unit = parts[0].to_mean  # norms are compared on the scale of the first trainer's sums
    grads, norms = [part.by_device() for part in parts], []
    for part, devices in zip(parts, grads):
        ratio = part.to_mean / unit
        norms.append([x if ratio == 1 else x * ratio for x in map(_norms, devices)])
    for device in range(max(map(len, grads))):
        here = [devices[device] for devices in grads if device < len(devices)]
        context = here[0][0].context
        pieces = [each[device % len(each)].as_in_context(context) for each in norms]
        joined = nd.concat(*pieces, dim=0) if len(pieces) > 1 else pieces[0]
        factor = _factor(joined, min(limit / unit, _LARGEST))
        for arrays in here:
            _scale(arrays, factor.as_in_context(arrays[0].context))


def _norms(grads: tuple[Any, ...]) -> Any:
    return nd.concat(*(nd.norm(_wide(x)).reshape((1,)).astype("float64") for x in grads), dim=0)


def _factor(norms: Array, limit: float) -> Any:
    return limit / nd.maximum(nd.norm(norms).reshape((1,)), limit)


def _scale(grads: tuple[Any, ...], factor: Array) -> None:
    for grad in grads:
        wide = _wide(dense(grad))
        scaled = nd.broadcast_mul(wide, factor.astype(wide.dtype).reshape((1,) * grad.ndim))
        if grad.stype != "default":
            scaled = nd.sparse.retain(scaled.tostype(grad.stype), grad.indices)
        scaled.astype(grad.dtype, copy=False).copyto(grad)


class GradientSums:
    """Adds up the gradients of several batches, on each device, without changing `grad_req`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sums: dict[Any, list[Any]] = {}
        self.batches, self._size = 0, 0.0

    def add(self, size: float, samples: int | None = None) -> None:
        """`samples` is given for a loss that is their mean, which must count as often."""
        for parameter in trainable(*trainers_of(self._model)):
            for index, (array, grad) in enumerate(zip(arrays_of(parameter), parameter.list_grad())):
                if not is_fresh(array):
                    continue
                sums = self._sums.setdefault(parameter, [None] * len(arrays_of(parameter)))
                grad = _wide(grad.as_nd_ndarray())
                grad = grad * (samples / size) if samples else grad
                sums[index] = grad.copy() if sums[index] is None else sums[index] + grad
                set_fresh(array, False)
            if parameter.grad_req == "add":
                zero_gradients(parameter)
        self.batches += 1
        self._size += samples or size

    def hand_over(self) -> float:
        """Put the sums where the trainer reads gradients, and return the size of their batch."""
        for parameter, sums in self._sums.items():
            if parameter.grad_req == "null":  # frozen part-way through the group
                continue
            for array, grad, total in zip(arrays_of(parameter), parameter.list_grad(), sums):
                if total is None:
                    zero(grad)
                else:
                    total.astype(grad.dtype, copy=False).copyto(grad.as_nd_ndarray())
                set_fresh(array, True)
        size, self._sums = self._size, {}
        self.batches = self._size = 0
        return size

    def state_dict(self) -> dict[str, Any]:
        parameters = trainer_parameters(self._model).items()
        sums = {name: self._sums[p] for name, p in parameters if p in self._sums}
        return {"batches": self.batches, "size": self._size, "sums": sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = trainer_parameters(self._model)
        self.batches, self._size, self._sums = state["batches"], state["size"], {}
        for name, saved in state["sums"].items():
            grads = parameters[name].list_grad()
            sums = self._sums[parameters[name]] = [None] * len(grads)
            for index, total in enumerate(saved):  # with fewer devices now, some take several
                if total is not None:
                    index %= len(grads)
                    total = total.as_in_context(grads[index].context)
                    if total.stype != grads[index].stype:  # format 1 stored it dense
                        total = total.tostype(grads[index].stype)
                    sums[index] = total if sums[index] is None else sums[index] + total
