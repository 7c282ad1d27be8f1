"""`Trainer.step` for SGD and Adam: the same operators with the same arguments, less the checks.

What is checked once is checked again whenever the trainer holds other arrays. Update counts and
learning rates still come from the optimizer's own methods.
"""

from __future__ import annotations

import ctypes
import math
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..._mxnet import LIBRARY, Optimizer, Trainer, mx
from ..._mxnet.arrays import arrays_in
from ..._mxnet.unmodified import untouched

_SGD, _ADAM, _TRAINER = mx.optimizer.SGD, mx.optimizer.Adam, mx.gluon.Trainer
_is_plain_trainer = untouched(_TRAINER, "step", "_update", "_allreduce_grads")
_is_plain_updater = untouched(mx.optimizer.Updater, "__call__")
_is_plain_sgd = untouched(_SGD, "update", "update_multi_precision", "_update_impl")
_is_plain_adam = untouched(_ADAM, "update", "update_multi_precision")
# On the CPU, MXNet's fused SGD visits every array once for each element of the largest.
_UPDATED_ALONE = 1 << 14


class _Call(NamedTuple):
    positions: list[int]  # within the group
    inputs: Any
    outputs: Any


class _Group(NamedTuple):
    """Parameters whose learning rates the optimizer looks up together."""

    indices: list[int]
    calls: list[_Call]


class _Plan(NamedTuple):
    key: list[Any]
    held: list[Any]  # so that no `id` in the key is used again
    weights: list[Any]
    devices: list[tuple[int, list[_Group]]] | None  # None if the plain path must run


_plans: WeakKeyDictionary[Any, _Plan] = WeakKeyDictionary()


@cache
def _operator(name: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    mx.base.check_call(LIBRARY.NNGetOpHandle(name.encode(), ctypes.byref(handle)))
    return handle


def invoke(name: str, call: _Call, options: dict[bytes, Any]) -> None:
    strings = ctypes.c_char_p * len(options)
    status = LIBRARY.MXImperativeInvoke(
        _operator(name),
        len(call.inputs),
        call.inputs,
        ctypes.byref(ctypes.c_int(len(call.outputs))),
        ctypes.byref(ctypes.cast(call.outputs, ctypes.POINTER(ctypes.c_void_p))),
        len(options),
        strings(*options),
        strings(*[str(value).encode() for value in options.values()]),
    )
    mx.base.check_call(status)


def _call(positions: list[int], members: list[list[Any]]) -> _Call:
    chosen = [members[position] for position in positions]
    inputs = mx.base.c_handle_array([array for arrays in chosen for array in arrays])
    return _Call(positions, inputs, mx.base.c_handle_array([arrays[0] for arrays in chosen]))


def _groups(trainer: Trainer, device: int, states_each: int, size: int) -> list[_Group] | None:
    updater, members = trainer._updaters[device], {}
    for index, parameter in enumerate(trainer._params):
        if parameter._grad_req != "null":
            states = list(arrays_in(updater.states.get(index)))
            if not updater.states_synced.get(index) or len(states) != states_each:
                return None
            members[index] = [parameter._data[device], parameter._grad[device], *states]
    arrays = [array for each in members.values() for array in each]
    if {array.dtype for array in arrays} not in ({np.float32}, {np.float64}):
        return None
    if any(array.stype != "default" for array in arrays):
        return None
    groups = []
    for start in range(0, len(members), size):
        indices = list(members)[start : start + size]
        group = [members[index] for index in indices]
        on_cpu = group[0][0].context.device_type != "gpu"
        alone = [i for i, each in enumerate(group) if on_cpu and each[0].size >= _UPDATED_ALONE]
        together = [i for i in range(len(group)) if i not in alone]
        parts = [[i] for i in alone] + [together] * bool(together)
        groups.append(_Group(indices, [_call(part, group) for part in parts]))
    return groups


def _plan(trainer: Trainer, states_each: int, size: int) -> _Plan:
    held = [each for p in trainer._params for each in (p._data, p._grad)]
    for updater in trainer._updaters:
        held += updater.states.values()
    synced = [all(updater.states_synced.values()) for updater in trainer._updaters]
    key = [states_each, size, *synced, *map(id, held)]
    plan = _plans.get(trainer)
    if plan is None or plan.key != key:
        trained = [p for p in trainer._params if p._grad_req != "null"]
        count, weights, devices = len(trainer._updaters), [], None
        if trained and all(p._data is not None and len(p._data) == count for p in trained):
            weights = [array.handle for parameter in trained for array in parameter._data]
            ids = [array.context.device_id for array in trained[0]._data]
            groups = [_groups(trainer, device, states_each, size) for device in range(count)]
            devices = list(zip(ids, filter(None, groups))) if all(groups) else None
        plan = _plans[trainer] = _Plan(key, held, weights, devices)
    return plan


def _sgd(optimizer: Optimizer, group: _Group, options: dict[bytes, Any]) -> None:
    optimizer._update_count(group.indices)
    rates, decays = optimizer._get_lrs(group.indices), optimizer._get_wds(group.indices)
    name = "multi_sgd_update"
    if optimizer.momentum > 0:
        name, options[b"momentum"] = "multi_sgd_mom_update", optimizer.momentum
    for call in group.calls:
        options[b"num_weights"] = len(call.positions)
        options[b"lrs"] = [rates[position] for position in call.positions]
        options[b"wds"] = [decays[position] for position in call.positions]
        invoke(name, call, options)


def _adam(optimizer: Optimizer, group: _Group, options: dict[bytes, Any]) -> None:
    index = group.indices[0]
    optimizer._update_count(index)
    beta1, beta2, count = optimizer.beta1, optimizer.beta2, optimizer._index_update_count[index]
    correction = math.sqrt(1.0 - beta2**count) / (1.0 - beta1**count)
    options[b"lr"], options[b"wd"] = optimizer._get_lr(index) * correction, optimizer._get_wd(index)
    options[b"beta1"], options[b"beta2"], options[b"epsilon"] = beta1, beta2, optimizer.epsilon
    invoke("adam_update", group.calls[0], options)


def _all_fresh(weights: list[Any]) -> bool:
    read, fresh = LIBRARY.MXNDArrayGetGradState, ctypes.c_int()
    out = ctypes.byref(fresh)
    return all(read(handle, out) == 0 and fresh.value for handle in weights)


def fast_step(trainer: Trainer, batch_size: float) -> bool:
    """Take the step, or return False with nothing changed."""
    if not _is_plain_trainer(trainer) or hasattr(trainer, "_amp_loss_scaler"):
        return False
    if not trainer._kv_initialized or trainer._params_to_init or trainer._update_on_kvstore:
        return False
    optimizer = trainer._optimizer
    if not all(_is_plain_updater(x) and x.optimizer is optimizer for x in trainer._updaters):
        return False
    if _is_plain_sgd(optimizer) and optimizer.aggregate_num > 0:
        update, plan = _sgd, _plan(trainer, int(optimizer.momentum > 0), optimizer.aggregate_num)
    elif _is_plain_adam(optimizer) and not optimizer.aggregate_num:
        update, plan = _adam, _plan(trainer, 2, 1)
    else:
        return False
    if plan.devices is None or not _all_fresh(plan.weights):
        return False
    optimizer.rescale_grad = trainer._scale / batch_size
    trainer._allreduce_grads()
    for handle in plan.weights:
        LIBRARY.MXNDArraySetGradState(handle, 0)
    options = {b"rescale_grad": optimizer.rescale_grad}
    if optimizer.clip_gradient:
        options[b"clip_gradient"] = optimizer.clip_gradient
    for device_id, groups in plan.devices:
        optimizer._set_current_context(device_id)
        for group in groups:
            update(optimizer, group, options)
    return True
