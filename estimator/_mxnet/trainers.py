"""What `gluon.Trainer` does not offer in public: its gradients, and where it updates."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import IS_MXNET_2, Block, Context, Optimizer, Parameter, Trainer, mx
from .arrays import arrays_in, map_arrays
from .parameters import has_sparse_gradient, is_sparse, zero_gradients

# What one device's update does to these changes the next device's.
_UNEVEN = ("Nadam", "SGLD", "LBSGD")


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


def name_prefix(horovod_trainer: Trainer) -> str:
    """How the names of its reductions begin."""
    return getattr(horovod_trainer, "_prefix", "")


def compresses_gradients(trainer: Trainer) -> bool:
    return bool(trainer._compression_params)


def updates_in_store(trainer: Trainer) -> bool:
    return bool(trainer._update_on_kvstore)


def will_update_in_store(trainer: Trainer) -> bool:
    """For dense weights. The trainer decides at its first step."""
    if trainer._kv_initialized:
        return updates_in_store(trainer)
    store, chosen = map(store_settings(trainer).get, ("kvstore", "update_on_kvstore"))
    is_alone = isinstance(store, str) and "dist" not in store and len(contexts_of(trainer)) == 1
    by_default = os.environ.get("MXNET_UPDATE_ON_KVSTORE") != "0"
    return store is not None and not is_alone and bool(by_default if chosen is None else chosen)


def updates_on_servers(trainer: Trainer) -> bool:
    return bool(trainer._update_on_kvstore and trainer._distributed)


def devices_differ(trainer: Trainer) -> bool:
    """Whether each device may have weights and an optimizer's state of its own."""
    optimizer = trainer.optimizer
    if len(contexts_of(trainer)) == 1 or trainer._update_on_kvstore:
        return False
    return (
        store_settings(trainer).get("kvstore") is None
        or not type(optimizer).__module__.startswith("mxnet.")
        or type(optimizer).__name__ in _UNEVEN
        # The first device updates a layer that is behind before the schedule has moved on.
        or (optimizer.lr_scheduler is not None and len({*update_counts(optimizer)[0].values()}) > 1)
    )


def index_of(trainer: Trainer, parameter: Parameter) -> int | None:
    index = trainer._param2idx.get(getattr(parameter, "_uuid", parameter.name))
    return index if index is not None and trainer._params[index] is parameter else None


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


def trainable(*listed: Trainer) -> list[Any]:
    return [p for x in listed for p in x._params if p.grad_req != "null" and p._data is not None]


def has_started(trainer: Trainer) -> bool:
    return bool(trainer._kv_initialized)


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
    optimizer, index = trainer.optimizer, index_of(trainer, parameter)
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
    for device in range(len(updaters(trainer))):
        set_device_states(trainer, device, states)


def set_device_states(trainer: Trainer, device: int, states: dict[int, Any]) -> None:
    updater = updaters(trainer)[device]
    updater.states = map_arrays(lambda x: x.copy() if hasattr(x, "copy") else x, states)
    updater.states_synced = dict.fromkeys(states, False)


def save_states(trainer: Trainer, path: str) -> None:
    """MXNet writes how many rows a sparse array has before it waits for them, so wait first."""
    for array in arrays_in([updater.states for updater in updaters(trainer)]):
        if getattr(array, "stype", "default") != "default":
            array.wait_to_read()
    trainer.save_states(path)


def tunable_parts(trainer: Trainer) -> dict[str, Any]:
    parts = {
        "optimizer": trainer.optimizer,
        "scheduler": trainer.optimizer.lr_scheduler,
        "loss_scaler": loss_scaler(trainer),
    }
    parts = {name: part for name, part in parts.items() if hasattr(part, "__dict__")}
    for name, held in vars(parts["scheduler"]).items() if "scheduler" in parts else ():
        for index, inner in enumerate(held if isinstance(held, (list, tuple)) else [held]):
            if isinstance(inner, mx.lr_scheduler.LRScheduler):  # as a warm-up wraps one
                parts[f"scheduler.{name}.{index}"] = inner
    return parts


def _is_setting(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, (int, float, str, np.number))


def settings(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """The plain values that the optimizer, its scheduler and the loss scaler hold."""
    return {
        name: {key: copy.deepcopy(x) for key, x in vars(part).items() if _is_setting(x)}
        for name, part in tunable_parts(trainer).items()
    }


def set_settings(trainer: Trainer, values: dict[str, dict[str, Any]]) -> None:
    for name, part in tunable_parts(trainer).items():
        vars(part).update(copy.deepcopy(values.get(name, {})))


def start_unseen(trainer: Trainer) -> None:
    """`start`, whose new kvstore would copy the first device's running statistics to all."""
    untrained = [x for p in trainer._params_to_init if p.grad_req == "null" for x in p._data or ()]
    kept = [(array, array.copy()) for array in untrained if array.stype == "default"]
    start(trainer)
    for array, before in kept:
        before.copyto(array)


def why_updated_in_store(trainer: Trainer) -> str | None:
    """What keeps the update of the weights in the kvstore, with the remedy."""
    options, kind = trainer._kvstore_params, store_kind(trainer)
    is_named, is_remote = isinstance(options["kvstore"], str), "dist" in kind
    for parameter in trainer._params:
        if is_sparse(parameter):
            return (
                f"MXNet updates the sparse weight {parameter.name} nowhere else. "
                "Use gluon.nn.Embedding in its place"
            )
    if _is_on_devices(trainer):
        return None
    for parameter in filter(has_sparse_gradient, trainer._params) if is_remote else ():
        return (
            f"a parameter server does so for the sparse gradient of {parameter.name}. "
            "Create that layer with sparse_grad=False"
        )
    if "async" in kind:
        return f"{kind} always does. Use a synchronous kvstore with update_on_kvstore=False"
    if options["update_on_kvstore"] or (trainer._kv_initialized and (is_remote or not is_named)):
        return "this one is set up to. Create a new gluon.Trainer with update_on_kvstore=False"
    name = type(trainer.optimizer).__name__
    if name in _UNEVEN and len(contexts_of(trainer)) > 1 and options["update_on_kvstore"] is None:
        return f"with {name} the devices would drift apart. Use another optimizer, or one context"
    return None


def _is_on_devices(trainer: Trainer) -> bool:
    store = trainer._kvstore_params["kvstore"]
    is_alone = isinstance(store, str) and len(contexts_of(trainer)) == 1 and "dist" not in store
    return store is None or is_alone or (trainer._kv_initialized and not trainer._update_on_kvstore)


def update_on_devices(trainer: Trainer, need: str) -> None:
    """Have weights updated where they lie, and not in the kvstore. The result is the same."""
    if reason := why_updated_in_store(trainer):
        raise ValueError(
            f"{need} cannot work while the trainer updates weights in its kvstore, and {reason}."
        )
    if _is_on_devices(trainer):
        return
    trainer._kvstore_params["update_on_kvstore"] = False
    if trainer._kv_initialized:
        states = trainer._kvstore._updater.states
        trainer._reset_kvstore()
        start_unseen(trainer)
        set_states(trainer, states, update_counts(trainer.optimizer))


def update_on_this_machine(trainer: Trainer, need: str) -> None:
    """For whatever sets weights or reads the optimizer's state, as it can in a local kvstore."""
    if "dist" in store_kind(trainer):
        update_on_devices(trainer, need)


def update_within_reach(trainer: Trainer, need: str) -> None:
    """On the devices if it can be, for that is faster; or else in a local kvstore."""
    move = update_on_this_machine if why_updated_in_store(trainer) else update_on_devices
    move(trainer, need)


def check_weights_can_be_set(trainer: Trainer, need: str) -> None:
    """Dense weights can be, until the next step, even if the servers update them."""
    if any(map(is_sparse, trainer._params)):
        update_on_this_machine(trainer, need)


def step_in_store(trainer: Trainer, size: float, left_out: list[Parameter]) -> None:
    """A kvstore that updates takes stale gradients too, whatever `ignore_stale_grad` says."""
    requests = [parameter._grad_req for parameter in left_out]
    try:
        for parameter in left_out:
            parameter._grad_req = "null"
        trainer.step(size)
    finally:
        for parameter, request in zip(left_out, requests):
            parameter._grad_req = request


@contextmanager
def gradients_set_aside(listed: Sequence[Trainer], net: Block) -> Iterator[None]:
    """Start from zero gradients, and afterwards put back those in use, and running statistics."""
    in_use = [p for p in trainable(*listed) if p.grad_req == "add" or p._data[0]._fresh_grad]
    statistics = [p for p in net.collect_params().values() if not p._differentiable]
    arrays = [x for p in in_use for x in p._grad] + [x for p in statistics for x in p._data or ()]
    kept = [(array, array.copy()) for array in arrays]
    flags = {p: [array._fresh_grad for array in p._data] for p in trainable(*listed)}
    for parameter in trainable(*listed):
        zero_gradients(parameter)
    try:
        yield
    finally:
        for parameter in trainable(*listed):
            for index, array in enumerate(parameter._data):
                array._fresh_grad = parameter in flags and flags[parameter][index]
            if parameter.grad_req == "add":
                zero_gradients(parameter)
        for array, before in kept:
            before.copyto(array)


def mean_gradients(
    parameters: dict[str, Any], listed: Sequence[Trainer], batch_size: int
) -> dict[str, Any]:
    scales, means = {p: each._scale for each in listed for p in trainable(each)}, {}
    for name, parameter in parameters.items():
        if parameter in scales:
            first, *others = parameter.list_grad()
            total = sum((grad.as_in_context(first.context) for grad in others), first)
            means[name] = total * (scales[parameter] / batch_size)
    return means
