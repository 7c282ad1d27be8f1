"""`Trainer.step` with its checks made once, and again whenever the trainer holds other arrays.

Update counts and learning rates still come from the optimizer's own methods.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..._mxnet import Array, Trainer, mx
from ..._mxnet.arrays import arrays_in
from ..._mxnet.trainers import will_update_in_store
from ..._mxnet.unmodified import NoShortcut, name_of, untouched
from ._driver import Updates, all_fresh, set_all_fresh
from .update_rules import Operators, Rule, kernel_for, rule_for

_is_plain_trainer = untouched(mx.gluon.Trainer, "step", "update", "_update", "_allreduce_grads")
_is_plain_updater = untouched(mx.optimizer.Updater, "__call__")


class _Device(NamedTuple):
    device_id: int
    kernel: Updates | None
    operators: Operators


class _Plan(NamedTuple):
    key: list[Any]
    held: list[Any]  # so that no `id` in the key is used again
    indices: list[int]
    weights: list[Array]
    devices: list[_Device]  # none if the plain path must run


_plans: WeakKeyDictionary[Trainer, _Plan] = WeakKeyDictionary()


def fast_step(trainer: Trainer, batch_size: float, reduce: bool = True) -> bool:
    """`step`, or without `reduce`, `update`. Returns False with nothing changed if it cannot."""
    try:
        rule = _rule_of(trainer)
    except NoShortcut:
        return False
    if not trainer._kv_initialized or trainer._params_to_init:
        return False
    plan, optimizer = _plan(trainer, rule), trainer._optimizer
    if not (plan.devices and all_fresh(plan.weights)):
        return False
    optimizer.rescale_grad = trainer._scale / batch_size
    if reduce:
        trainer._allreduce_grads()
    set_all_fresh(plan.weights, False)
    options = rule.options(optimizer)
    for device_id, kernel, operators in plan.devices:
        optimizer._set_current_context(device_id)
        rates, decays = rule.advance(optimizer, plan.indices)
        if not (kernel and kernel.push(options, rates, decays)):
            operators.push(options, rates, decays)
    return True


def check_update(trainer: Trainer) -> tuple[Rule, Any]:
    """Raise `NoShortcut` unless `fast_step` will serve, once a first step has made the states."""
    dtype = _check_weights([each for each in trainer._params if each.grad_req != "null"])
    return _rule_of(trainer), dtype


def _rule_of(trainer: Trainer) -> Rule:
    if not _is_plain_trainer(trainer):
        raise NoShortcut(f"{name_of(trainer)} takes its own step.")
    if hasattr(trainer, "_amp_loss_scaler"):
        raise NoShortcut("AMP's loss scaler decides on each step.")
    if will_update_in_store(trainer):
        raise NoShortcut(
            "The kvstore updates the weights.", "Give the Trainer update_on_kvstore=False."
        )
    optimizer = trainer._optimizer
    for updater in trainer._updaters:
        if not (_is_plain_updater(updater) and updater.optimizer is optimizer):
            raise NoShortcut("The trainer's updaters have been replaced.")
    return rule_for(optimizer)


def _check_weights(trained: list[Any]) -> Any:
    """Returns their type."""
    for parameter in trained:
        if (parameter._stype, parameter._grad_stype) != ("default", "default"):
            raise NoShortcut(f"{parameter.name} is sparse, or its gradient is.")
    types = {np.dtype(each.dtype).type for each in trained}
    if types not in ({np.float32}, {np.float64}):
        raise NoShortcut("The trained weights are not all float32, nor all float64.")
    return types.pop()


def _plan(trainer: Trainer, rule: Rule) -> _Plan:
    held = [each for p in trainer._params for each in (p._data, p._grad)]
    for updater in trainer._updaters:
        held += updater.states.values()
    synced = [all(updater.states_synced.values()) for updater in trainer._updaters]
    key = [rule, *synced, *map(id, held)]
    plan = _plans.get(trainer)
    if plan is None or plan.key != key:
        trained = {i: p for i, p in enumerate(trainer._params) if p.grad_req != "null"}
        try:
            _check_weights(list(trained.values()))
            devices = [_device(trainer, rule, trained, i) for i in range(len(trainer._updaters))]
        except NoShortcut:
            devices = []
        weights = [array for each in trained.values() for array in each._data or ()]
        plan = _plans[trainer] = _Plan(key, held, list(trained), weights, devices)
    return plan


def _device(trainer: Trainer, rule: Rule, trained: dict[int, Any], position: int) -> _Device:
    updater, members = trainer._updaters[position], []
    for index, parameter in trained.items():
        states = list(arrays_in(updater.states.get(index)))
        is_placed = len(parameter._data or ()) == len(trainer._updaters)
        if not (is_placed and updater.states_synced.get(index) and len(states) == rule.states):
            raise NoShortcut("The optimizer has not made its states.")
        members.append([parameter._data[position], parameter._grad[position], *states])
    if len({(x.dtype, x.stype) for arrays in members for x in arrays}) > 1:
        raise NoShortcut("The optimizer's states are unlike the weights.")
    device_id = members[0][0].context.device_id
    return _Device(device_id, kernel_for(rule, members), Operators(rule, members))
