"""Reads and writes a parameter's value, wherever it lies.

A dense weight lies on each device. A kvstore that updates it has a copy too, and so has an
optimizer with `multi_precision`. A sparse weight lies in the kvstore alone: the devices hold only
the rows that they last used. `Parameter.set_data` knows none of this. It discards the kvstore, and
with it the optimizer's state and every sparse weight.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from . import Array, Block, Context, KVStore, Parameter, Trainer, mx, optimizer_state, trainers
from .arrays import assign, dense, with_all_rows
from .parameters import arrays_of, gradients_of, is_sparse, trainer_of
from .stores import DormantStore, arrays_in_store

# Each kvstore's own arrays of weights, by key. They are kept since it takes a push to find one.
_stored_copies: WeakKeyDictionary[KVStore, dict[int, Array]] = WeakKeyDictionary()


def _is_in_store(trainer: Trainer | None, parameter: Parameter) -> bool:
    return bool(
        trainer
        and trainer._update_on_kvstore
        and trainers.index_of(trainer, parameter) is not None
        and parameter not in trainer._params_to_init
    )


def _is_on_servers(trainer: Trainer) -> bool:
    return trainers.update_site(trainer) is trainers.UpdateSite.SERVERS


def _stored_copy(trainer: Trainer, parameter: Parameter) -> Array:
    """The array in which the trainer's local kvstore keeps this parameter's weights."""
    store = trainer._kvstore
    index: Any = trainers.index_of(trainer, parameter)
    if isinstance(store, DormantStore) and store.is_dormant:
        return store.values[index]
    copies = _stored_copies.setdefault(store, {})
    if index not in copies:
        create = partial(mx.nd.zeros, stype=parameter._grad_stype)
        zeros = [create(x.shape, x.context, x.dtype) for x in parameter._data]
        copies[index] = arrays_in_store(store, index, zeros).weights
    return copies[index]


def device_values(parameter: Parameter) -> list[Array]:
    """Dense arrays that must not be written: each device's value, or a sparse weight's one."""
    if not is_sparse(parameter):
        return [array.as_nd_ndarray() for array in arrays_of(parameter)]
    trainer = trainer_of(parameter)
    if not _is_in_store(trainer, parameter):
        return [dense(array) for array in arrays_of(parameter)[:1]]
    on_servers = _is_on_servers(trainer)
    return [dense(parameter._reduce() if on_servers else _stored_copy(trainer, parameter))]


def distinct_values(parameter: Parameter) -> list[Array]:
    """`device_values`, or just the first if they are known to be equal.

    Trained weights usually are. Running statistics are each device's own.
    """
    trainer = trainer_of(parameter)
    is_frozen = parameter.grad_req == "null"
    may_differ = is_frozen or (trainer and trainers.devices_differ(trainer, parameter))
    return device_values(parameter)[: None if may_differ else 1]


def host_copies(parameter: Parameter) -> list[Array]:
    return [array.copyto(mx.cpu()) for array in distinct_values(parameter)]


def mean_value(parameter: Parameter) -> Array:
    """The mean over its devices, which is what MXNet saves, as a dense array."""
    return device_values(parameter)[0] if is_sparse(parameter) else parameter._reduce()


def show_weights(parameter: Parameter, values: Sequence[Array]) -> None:
    """Set only what a forward pass reads, and not the copies that an update starts from.

    The devices take `values` in turn, so a single value serves them all.
    """
    trainer = trainer_of(parameter)
    if not (is_sparse(parameter) and _is_in_store(trainer, parameter)):
        _write(arrays_of(parameter), values)
    elif _is_on_servers(trainer):
        raise ValueError(
            f"The sparse weight {parameter.name} lies on the parameter servers, where MXNet "
            "cannot replace it. Set it before the trainer's first use."
        )
    else:
        _write([_stored_copy(trainer, parameter)], values)


def put_weights(
    trainer: Trainer | tuple[Trainer, ...] | None,
    weights: Mapping[Parameter, Sequence[Array]],
    masters: bool = True,
) -> None:
    """Set every copy of each parameter. The optimizers keep their states.

    With `masters=False`, the float32 master copies of float16 weights are left as they are.
    """
    given = trainer if isinstance(trainer, tuple) else (trainer,)
    for parameter, values in weights.items():
        if not arrays_of(parameter):
            _initialise(parameter, values[0])
        show_weights(parameter, values)
        for each in {*given, trainer_of(parameter)} - {None}:
            is_local = _is_in_store(each, parameter) and not _is_on_servers(each)
            if is_local and parameter._differentiable and not is_sparse(parameter):
                _write([_stored_copy(each, parameter)], values)
            if masters:
                _write(optimizer_state.master_copies(each, parameter), values)


def align_masters(all_trainers: Sequence[Trainer]) -> None:
    """Make each float32 master copy match its float16 weights, if those were set without it.

    Otherwise the next update would overwrite the weights from the old master copy.
    """
    for trainer in all_trainers:
        for parameter in trainers.parameters_of(trainer):
            masters = optimizer_state.master_copies(trainer, parameter)
            for master, value in zip(masters, cycle(device_values(parameter) if masters else ())):
                weights = value.asnumpy()
                if not np.array_equal(master.asnumpy().astype(weights.dtype), weights):
                    _write([master], [value])


def put_gradients(parameter: Parameter, saved: Sequence[Array]) -> None:
    """Restore gradients, saved one for each device. If there are fewer now, each sums several."""
    grads = gradients_of(parameter)
    for index, grad in enumerate(grads[: len(saved)]):
        first, *others = (x.as_in_context(grad.context) for x in saved[index :: len(grads)])
        assign(grad, sum(others, first))


def put_initial(parameter: Parameter, value: Array, contexts: Sequence[Context]) -> None:
    """Give a new parameter its value on these devices, without drawing a random one first."""
    parameter.shape = value.shape
    parameter._load_init(value, list(contexts))


def _initialise(parameter: Parameter, value: Array) -> None:
    """As `load_parameters` does, which also finishes a deferred initialisation."""
    parameter._load_init(value.as_np_ndarray() if mx.is_np_array() else value, None)


def _write(targets: Sequence[Array], values: Sequence[Array]) -> None:
    for index, target in enumerate(targets):
        value = values[index % len(values)]
        if target.stype == "row_sparse":  # an optimizer refuses a weight that lacks a row
            with_all_rows(dense(value).astype(target.dtype, copy=False)).copyto(target)
        elif target.handle is not value.handle:
            assign(target, value)


def release_sparse(net: Block) -> None:
    """Detach sparse weights from their trainer, as MXNet lets each have only one."""
    for parameter in filter(is_sparse, net.collect_params().values()):
        if arrays_of(parameter):
            _write(arrays_of(parameter), device_values(parameter))
        parameter._trainer = None


@contextmanager
def safe_to_save(net: Block) -> Iterator[None]:
    """Surrounds a save of the net, so that sparse weights are computed before they are written.

    MXNet writes how many rows a sparse array has before it waits for the array.
    """

    def awaited(reduce: Callable[[], Array]) -> Array:
        value = reduce()
        value.wait_to_read()
        return value

    sparse = list(filter(is_sparse, net.collect_params().values()))
    for parameter in sparse:
        parameter._reduce = partial(awaited, parameter._reduce)
    try:
        yield
    finally:
        for parameter in sparse:
            del parameter._reduce
