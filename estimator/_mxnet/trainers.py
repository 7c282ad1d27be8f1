"""What `gluon.Trainer` does not offer in public: its gradients, and where it updates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import IS_MXNET_2, Block, Context, Optimizer, Parameter, Trainer, mx
from .arrays import assign, map_arrays
from .parameters import write_weights, zero_gradients


def parameters_of(trainer: Trainer) -> list[Parameter]:
    return trainer._params


def contexts_of(trainer: Trainer) -> list[Context]:
    return trainer._devices if IS_MXNET_2 else trainer._contexts


def gradient_scale(trainer: Trainer, with_amp: bool = True) -> float:
    """What a step multiplies gradients by, besides dividing them by the batch's size."""
    return trainer._scale if with_amp else getattr(trainer, "_amp_original_scale", trainer._scale)


def loss_scaler(trainer: Trainer) -> Any:
    """AMP's, or None."""
    return getattr(trainer, "_amp_loss_scaler", None)


def store_settings(trainer: Trainer) -> dict[str, Any]:
    """Its "kvstore" is a name, a store or None, and may be replaced until the first step."""
    return getattr(trainer, "_kvstore_params", {})


def store_of(trainer: Trainer) -> Any:
    """The kvstore in use, or None."""
    return trainer._kvstore


def store_kind(trainer: Trainer) -> str:
    store = store_settings(trainer).get("kvstore")
    return str(getattr(store, "type", store))


def process_set(horovod_trainer: Trainer) -> Any:
    return getattr(horovod_trainer, "_process_set", None)


def compresses_gradients(trainer: Trainer) -> bool:
    return bool(trainer._compression_params)


def updates_on_servers(trainer: Trainer) -> bool:
    return bool(trainer._update_on_kvstore and trainer._distributed)


def update_counts(optimizer: Optimizer) -> list[dict[int, int]]:
    """For each device, how often each parameter has been updated."""
    return list(optimizer._all_index_update_counts.values())


def updates_taken(trainer: Trainer) -> int:
    """Grows at every update. `num_update` does not, while a thawed layer catches up."""
    return sum(sum(counts.values()) for counts in update_counts(trainer.optimizer))


def zero_added_gradients(trainer: Trainer) -> None:
    for parameter in trainer._params:
        if parameter._grad_req == "add":
            zero_gradients(parameter)


def trainable(trainer: Trainer) -> list[Any]:
    return [p for p in trainer._params if p.grad_req != "null" and p._data is not None]


def start(trainer: Trainer) -> None:
    """Do now what the trainer leaves until its first step."""
    if not trainer._kv_initialized:
        trainer._init_kvstore()
    if trainer._params_to_init:
        trainer._init_params()
        if trainer._distributed:
            mx.nd.waitall()  # or the first gradients can overtake the weights, and workers diverge


def updaters(trainer: Trainer) -> list[Any]:
    """What holds the optimizer's state in this process."""
    if trainer._update_on_kvstore:
        return [] if trainer._distributed else [trainer._kvstore._updater]
    return trainer._updaters


def master_copies(trainer: Trainer, parameter: Parameter) -> list[Any]:
    """The float32 copies that `multi_precision` keeps of a float16 parameter."""
    optimizer = trainer.optimizer
    index = trainer._param2idx.get(getattr(parameter, "_uuid", parameter.name))
    if not (optimizer.multi_precision and np.dtype(parameter.dtype) == np.float16):
        return []
    last = isinstance(optimizer, (mx.optimizer.SGD, mx.optimizer.NAG, mx.optimizer.LARS))
    states = [updater.states[index] for updater in updaters(trainer) if index in updater.states]
    return [state[int(last)] for state in states]


def set_states(trainer: Trainer, states: dict[int, Any], counts: Iterable[dict[int, int]]) -> None:
    """Give every device the optimizer's state, and the count of each parameter's updates."""
    merged: dict[int, int] = {}
    for index, count in (pair for device in counts for pair in device.items()):
        merged[index] = max(count, merged.get(index, 0))
    devices = {0, *(context.device_id for context in contexts_of(trainer))}
    trainer.optimizer._all_index_update_counts = {device: dict(merged) for device in devices}
    trainer.optimizer._set_current_context(0)
    for updater in updaters(trainer):
        updater.states = map_arrays(lambda x: x.copy() if hasattr(x, "copy") else x, states)
        updater.states_synced = dict.fromkeys(states, False)


def _tunable(trainer: Trainer) -> dict[str, Any]:
    parts = {
        "optimizer": trainer.optimizer,
        "scheduler": trainer.optimizer.lr_scheduler,
        "loss_scaler": loss_scaler(trainer),
    }
    return {name: part for name, part in parts.items() if hasattr(part, "__dict__")}


def settings(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """The numbers that the optimizer, its scheduler and the loss scaler hold."""
    return {
        name: {key: x for key, x in vars(part).items() if isinstance(x, (int, float, np.number))}
        for name, part in _tunable(trainer).items()
    }


def set_settings(trainer: Trainer, numbers: dict[str, dict[str, Any]]) -> None:
    for name, part in _tunable(trainer).items():
        vars(part).update(numbers.get(name, {}))


def renew_kvstore(trainer: Trainer) -> None:
    """Make a local kvstore that updates weights anew, from the weights that the net has now."""
    states = trainer._kvstore._updater.states
    # A new store copies the first device's values to all, running statistics included.
    untrained = [p for p in trainer._params if p.grad_req == "null" and p._data is not None]
    kept = {parameter: [array.copy() for array in parameter._data] for parameter in untrained}
    trainer._reset_kvstore()
    start(trainer)
    set_states(trainer, states, update_counts(trainer.optimizer))
    for parameter, values in kept.items():
        write_weights(parameter, values)


def put_weights(trainer: Trainer, weights: dict[Any, list[Any]], masters: bool = True) -> None:
    """Write each parameter's values on its devices, and wherever the trainer holds a copy."""
    for parameter, values in weights.items():
        write_weights(parameter, values)
        for master in master_copies(trainer, parameter) if masters else ():
            assign(master, values[0])
    if weights and trainer._update_on_kvstore and not trainer._distributed:
        renew_kvstore(trainer)


def update_on_devices(trainer: Trainer, need: str) -> None:
    """Have weights updated where they lie, and not in the kvstore. The result is the same."""
    options, started = trainer._kvstore_params, trainer._kv_initialized
    store = options["kvstore"]
    kind = store_kind(trainer)
    single = isinstance(store, str) and len(contexts_of(trainer)) == 1 and "dist" not in kind
    if not trainer._contains_sparse_weight and (
        store is None or single or (started and not trainer._update_on_kvstore)
    ):
        return
    if (
        trainer._contains_sparse_weight
        or options["update_on_kvstore"]
        or "async" in kind
        or (started and not (isinstance(store, str) and "dist" not in kind))
        or ("dist" in kind and trainer._contains_sparse_grad)
    ):
        raise ValueError(
            f"{need} cannot work while the trainer updates weights in its kvstore. Create a new "
            "gluon.Trainer with update_on_kvstore=False, a synchronous kvstore and dense weights. "
            "On a parameter server, gradients must be dense too: sparse_grad=False."
        )
    uneven = isinstance(trainer.optimizer, (mx.optimizer.Nadam, mx.optimizer.SGLD))
    if uneven and len(contexts_of(trainer)) > 1 and options["update_on_kvstore"] is None:
        raise ValueError(
            f"{need} needs each device to update its own weights, and with "
            f"{type(trainer.optimizer).__name__} the devices would drift apart. "
            "Use another optimizer, or one context."
        )
    options["update_on_kvstore"] = False
    if started:
        renew_kvstore(trainer)


@contextmanager
def gradients_set_aside(trainer: Trainer, net: Block) -> Iterator[None]:
    """Start from zero gradients, and afterwards put back those in use, and running statistics."""
    in_use = [p for p in trainable(trainer) if p.grad_req == "add" or p._data[0]._fresh_grad]
    statistics = [p for p in net.collect_params().values() if not p._differentiable]
    arrays = [x for p in in_use for x in p._grad] + [x for p in statistics for x in p._data or ()]
    kept = [(array, array.copy()) for array in arrays]
    flags = {p: [array._fresh_grad for array in p._data] for p in trainable(trainer)}
    for parameter in trainable(trainer):
        zero_gradients(parameter)
    try:
        yield
    finally:
        for parameter in trainable(trainer):
            for index, array in enumerate(parameter._data):
                array._fresh_grad = parameter in flags and flags[parameter][index]
            if parameter.grad_req == "add":
                zero_gradients(parameter)
        for array, before in kept:
            before.copyto(array)


def mean_gradients(parameters: dict[str, Any], trainer: Trainer, batch_size: int) -> dict[str, Any]:
    trained, means = set(trainable(trainer)), {}
    for name, parameter in parameters.items():
        if parameter in trained:
            first, *others = parameter.list_grad()
            total = sum((grad.as_in_context(first.context) for grad in others), first)
            means[name] = total * (trainer._scale / batch_size)
    return means
