"""Reads what `gluon.Trainer` keeps private: its parameters, its kvstore and where it updates."""

from __future__ import annotations

import os
from enum import Enum, auto
from typing import Any

from . import IS_MXNET_2, Context, KVStore, LossScaler, Optimizer, Parameter, Trainer, Updater, mx
from .parameters import computing_gradients, zero_gradients

# With these optimizers, one device's update changes the result of the next device's. So if each
# device updates its own weights, they drift apart.
UNEVEN_OPTIMIZERS = ("Nadam", "SGLD", "LBSGD")


def parameters_of(trainer: Trainer) -> list[Parameter]:
    return trainer._params


def contexts_of(trainer: Trainer) -> list[Context]:
    return trainer._devices if IS_MXNET_2 else trainer._contexts


def gradient_scale(trainer: Trainer, with_amp: bool = True) -> float:
    """What a step multiplies gradients by, besides dividing them by the batch's size."""
    return trainer._scale if with_amp else getattr(trainer, "_amp_original_scale", trainer._scale)


def loss_scaler(trainer: Trainer) -> LossScaler:
    """The scaler that `amp.init_trainer` gave it, or None."""
    return getattr(trainer, "_amp_loss_scaler", None)


def set_gradient_scale(trainer: Trainer, scale: float | None = None) -> None:
    """Set the gradient scale; by default to what AMP's `scale_loss` would set now."""
    if scale is not None:
        trainer._scale = scale
    elif (scaler := loss_scaler(trainer)) is not None:
        trainer._scale = trainer._amp_original_scale / scaler.loss_scale


def store_settings(trainer: Trainer) -> dict[str, Any]:
    """The trainer's kvstore arguments, which may be changed until its first step.

    The entry "kvstore" is a name, a store or None.
    """
    return getattr(trainer, "_kvstore_params", {})


def store_of(trainer: Trainer) -> KVStore:
    """The kvstore in use, or None."""
    return trainer._kvstore


def store_kind(trainer: Trainer) -> str:
    store = store_settings(trainer).get("kvstore")
    return str(getattr(store, "type", store))


def process_set(horovod_trainer: Trainer) -> Any:
    return getattr(horovod_trainer, "_process_set", None)


def name_prefix(horovod_trainer: Trainer) -> str:
    """The prefix of the names under which it reduces gradients."""
    return getattr(horovod_trainer, "_prefix", "")


def compression_of(trainer: Trainer) -> dict[str, Any] | None:
    return trainer._compression_params


class UpdateSite(Enum):
    """Where a trainer updates the weights."""

    NO_STORE = auto()  # on the one device; or on each, with no kvstore to sum their gradients
    EACH_DEVICE = auto()  # on each device, after a kvstore has given it the summed gradients
    LOCAL_STORE = auto()  # in a kvstore's own copy of the weights, which it sends to the devices
    SERVERS = auto()  # on the parameter servers

    @property
    def is_store(self) -> bool:
        return self in (UpdateSite.LOCAL_STORE, UpdateSite.SERVERS)


def update_site(trainer: Trainer) -> UpdateSite:
    """Where the trainer updates. Before its first step, where it would for dense weights."""
    if trainer._kv_initialized:
        has_store, is_remote = trainer._kvstore is not None, trainer._distributed
        in_store = trainer._update_on_kvstore
    else:
        store, in_store = map(store_settings(trainer).get, ("kvstore", "update_on_kvstore"))
        is_remote = "dist" in store_kind(trainer)
        is_alone = isinstance(store, str) and not is_remote and len(contexts_of(trainer)) == 1
        has_store = store is not None and not is_alone
        if in_store is None:
            in_store = os.environ.get("MXNET_UPDATE_ON_KVSTORE") != "0"
    if not has_store:
        return UpdateSite.NO_STORE
    if not in_store:
        return UpdateSite.EACH_DEVICE
    return UpdateSite.SERVERS if is_remote else UpdateSite.LOCAL_STORE


def devices_differ(trainer: Trainer, parameter: Parameter | None = None) -> bool:
    """Whether each device may have its own weights and state, for `parameter` or for any."""
    optimizer = trainer.optimizer
    if len(contexts_of(trainer)) == 1 or trainer._update_on_kvstore:
        return False
    return (
        store_settings(trainer).get("kvstore") is None
        or not type(optimizer).__module__.startswith("mxnet.")
        or type(optimizer).__name__ in UNEVEN_OPTIMIZERS
        # An overridden `list_grad` may return copies, which would then get the sums.
        or bool(computing_gradients(trainer._params if parameter is None else [parameter]))
        # If some layers have had fewer updates, the first device can update one of those before
        # the scheduler has moved on, and so at another rate than the other devices.
        or (optimizer.lr_scheduler is not None and len({*update_counts(optimizer)[0].values()}) > 1)
    )


def index_of(trainer: Trainer, parameter: Parameter) -> int | None:
    index = trainer._param2idx.get(getattr(parameter, "_uuid", parameter.name))
    return index if index is not None and trainer._params[index] is parameter else None


def update_counts(optimizer: Optimizer) -> list[dict[int, int]]:
    """For each device, how often each parameter has been updated."""
    return list(optimizer._all_index_update_counts.values())


def updates_taken(trainer: Trainer) -> int:
    """A number that grows at every update.

    The optimizer's `num_update` does not, while only layers that were frozen earlier are trained.
    """
    return sum(sum(counts.values()) for counts in update_counts(trainer.optimizer))


def zero_added_gradients(trainer: Trainer) -> None:
    """Zero the gradients with `grad_req="add"`, which no backward pass overwrites."""
    for parameter in trainer._params:
        if parameter._grad_req == "add":
            zero_gradients(parameter)


def trainable(*trainers: Trainer) -> list[Parameter]:
    """Their parameters that are initialised and not frozen."""
    return [p for x in trainers for p in x._params if p.grad_req != "null" and p._data is not None]


def has_started(trainer: Trainer) -> bool:
    return bool(trainer._kv_initialized)


def start(trainer: Trainer) -> None:
    """Create the trainer's kvstore and fill it, which it otherwise does at its first step."""
    if not trainer._kv_initialized:
        trainer._init_kvstore()
    if trainer._params_to_init:
        if trainer._distributed:
            _restore_layouts(trainer._params_to_init)
        trainer._init_params()
        if trainer._distributed:
            mx.nd.waitall()  # or the first gradients could reach the servers before the weights


def _restore_layouts(parameters: list[Parameter]) -> None:
    """In inference, oneDNN gives a convolution's weights a layout that cannot be sent to a server.

    An operator that writes to such an array gives it the plain layout again.
    """
    for array in (x for each in parameters for x in each._data or ()):
        if array.ndim > 2 and array.stype == "default" and array.context.device_type != "gpu":
            plain = array.as_nd_ndarray()
            with mx.autograd.pause():
                mx.nd.negative(-plain, out=plain)


def updaters(trainer: Trainer) -> list[Updater]:
    """What holds the optimizer's states in this process: nothing, if servers update."""
    if trainer._update_on_kvstore:
        return [] if trainer._distributed else [trainer._kvstore._updater]
    return trainer._updaters


def start_keeping_statistics(trainer: Trainer) -> None:
    """`start`, but without letting the new kvstore copy the first device's values to the others.

    Each device has its own running statistics and, with some optimizers, its own weights.
    """
    may_differ = len(contexts_of(trainer)) > 1 and not update_site(trainer).is_store
    own = [p for p in trainer._params_to_init if may_differ or p.grad_req == "null"]
    kept = [(p, x, x.copy()) for p in own for x in p._data or () if x.stype == "default"]
    start(trainer)
    for parameter, array, before in kept:
        if parameter.grad_req == "null" or not trainer._distributed or devices_differ(trainer):
            before.copyto(array)


def step_in_store(trainer: Trainer, size: float, left_out: list[Parameter]) -> None:
    """Step a trainer whose kvstore updates, with some parameters frozen for this one step.

    Such a kvstore applies stale gradients too, whatever `ignore_stale_grad` says.
    """
    requests = [parameter._grad_req for parameter in left_out]
    try:
        for parameter in left_out:
            parameter._grad_req = "null"
        trainer.step(size)
    finally:
        for parameter, request in zip(left_out, requests):
            parameter._grad_req = request
