"""Reads a trainer's gradients: for the user, without disturbing the training, and for clipping."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from . import Array, Block, Parameter, Trainer
from .parameters import gradients_of, zero_gradients
from .trainers import trainable


@contextmanager
def gradients_set_aside(all_trainers: Sequence[Trainer], net: Block) -> Iterator[None]:
    """Surrounds an extra pass, which starts from zero gradients and leaves training as it was.

    Afterwards the running statistics are put back, and so are the gradients that await an update.
    """
    in_use = [p for p in trainable(*all_trainers) if p.grad_req == "add" or p._data[0]._fresh_grad]
    statistics = [p for p in net.collect_params().values() if not p._differentiable]
    arrays = [x for p in in_use for x in p._grad] + [x for p in statistics for x in p._data or ()]
    kept = [(array, array.copy()) for array in arrays]
    flags = {p: [array._fresh_grad for array in p._data] for p in trainable(*all_trainers)}
    for parameter in trainable(*all_trainers):
        zero_gradients(parameter)
    try:
        yield
    finally:
        for parameter in trainable(*all_trainers):
            for index, array in enumerate(parameter._data):
                array._fresh_grad = parameter in flags and flags[parameter][index]
            if parameter.grad_req == "add":
                zero_gradients(parameter)
        for array, before in kept:
            before.copyto(array)


@contextmanager
def gradients_computed_once(parameters: Sequence[Parameter]) -> Iterator[None]:
    """Surrounds an update of parameters that override `list_grad`.

    What that returns is stored as the gradient, which the trainer then reads directly. So the
    override is applied once, and what is summed, checked and clipped is what the optimizer gets.
    """
    with ExitStack() as undo:
        for parameter in parameters:
            for computed, stored in zip(parameter.list_grad(), gradients_of(parameter)):
                if computed is not stored:
                    computed.as_nd_ndarray().copyto(stored.as_nd_ndarray())
            if "list_grad" in vars(parameter):
                undo.callback(setattr, parameter, "list_grad", parameter.list_grad)
            else:
                undo.callback(delattr, parameter, "list_grad")
            parameter.list_grad = partial(gradients_of, parameter)
        yield


def mean_gradients(
    parameters: dict[str, Parameter], all_trainers: Sequence[Trainer], batch_size: int
) -> dict[str, Array]:
    """The gradients of those `parameters` that are trained, summed over devices and unscaled."""
    scales, means = {p: each._scale for each in all_trainers for p in trainable(each)}, {}
    for name, parameter in parameters.items():
        if parameter in scales:
            first, *others = parameter.list_grad()
            total = sum((grad.as_in_context(first.context) for grad in others), first)
            means[name] = total * (scales[parameter] / batch_size)
    return means
