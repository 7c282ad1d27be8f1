"""What each of MXNet's optimizers asks of its operator, and the ways to have that done."""

from __future__ import annotations

import ctypes
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..._mxnet import LIBRARY, Array, Optimizer, mx
from ..._mxnet.arrays import from_numpy
from ..._mxnet.unmodified import NoShortcut, name_of, untouched
from ._driver import HAS_KERNELS, Updates

_UPDATES = ("update", "update_multi_precision")
_is_sgd = untouched(mx.optimizer.SGD, *_UPDATES, "_update_impl")
_is_nag = untouched(mx.optimizer.NAG, *_UPDATES, "_update_impl")
_is_adam = untouched(mx.optimizer.Adam, *_UPDATES, "_get_lr", "_get_wd")
_is_rmsprop = untouched(mx.optimizer.RMSProp, *_UPDATES)


class Rule(NamedTuple):
    operator: str
    states: int  # arrays for each parameter
    settings: tuple[str, ...]  # the optimizer's attributes that the operator takes
    limits: tuple[str, ...] = ("clip_gradient",)  # likewise, where they are set
    together: int = 0  # parameters in one call, for an operator that takes several

    def options(self, optimizer: Optimizer) -> dict[str, Any]:
        options = {name: getattr(optimizer, name) for name in ("rescale_grad", *self.settings)}
        for name in self.limits:
            if limit := getattr(optimizer, name):
                options[name] = limit
        return options

    def advance(self, optimizer: Optimizer, indices: list[int]) -> tuple[list[Any], list[Any]]:
        """Count an update, and return each parameter's learning rate and weight decay."""
        rates, decays = [], []
        if self.together:
            for start in range(0, len(indices), self.together):
                group = indices[start : start + self.together]
                optimizer._update_count(group)
                rates += optimizer._get_lrs(group)
                decays += optimizer._get_wds(group)
            return rates, decays
        for index in indices:
            optimizer._update_count(index)
            rate = optimizer._get_lr(index)
            if self is _ADAM:
                count = optimizer._index_update_count[index]
                rate *= math.sqrt(1.0 - optimizer.beta2**count) / (1.0 - optimizer.beta1**count)
            rates.append(rate)
            decays.append(optimizer._get_wd(index))
        return rates, decays


_BOTH_LIMITS = ("clip_gradient", "clip_weights")
_ADAM = Rule("adam_update", 2, ("beta1", "beta2", "epsilon"))
_NAG = Rule("nag_mom_update", 1, ("momentum",))
_NAG_WITHOUT_MOMENTUM = Rule("sgd_update", 0, ())
_RMSPROP = Rule("rmsprop_update", 1, ("gamma1", "epsilon"), _BOTH_LIMITS)
_CENTRED_RMSPROP = Rule("rmspropalex_update", 3, ("gamma1", "gamma2", "epsilon"), _BOTH_LIMITS)


@cache
def _sgd(has_momentum: bool, together: int) -> Rule:
    if has_momentum:
        return Rule("multi_sgd_mom_update", 1, ("momentum",), together=together)
    return Rule("multi_sgd_update", 0, (), together=together)


def rule_for(optimizer: Optimizer) -> Rule:
    if _is_sgd(optimizer) and optimizer.aggregate_num > 0:
        return _sgd(bool(optimizer.momentum > 0), optimizer.aggregate_num)
    if not getattr(optimizer, "aggregate_num", 0):
        if _is_adam(optimizer):
            return _ADAM
        if _is_nag(optimizer):
            return _NAG if optimizer.momentum > 0 else _NAG_WITHOUT_MOMENTUM
        if _is_rmsprop(optimizer):
            return _CENTRED_RMSPROP if optimizer.centered else _RMSPROP
    raise NoShortcut(
        f"{name_of(optimizer)} updates each parameter from Python.",
        "MXNet's own SGD, NAG, Adam and RMSProp have the shortcut.",
    )


class Operators:
    """MXNet's operator, less its Python. `members` has the operator's inputs for each parameter."""

    def __init__(self, rule: Rule, members: list[list[Array]]) -> None:
        self._size, self._is_listed = rule.together or 1, rule.together > 0
        self._handle = ctypes.c_void_p()
        mx.base.check_call(
            LIBRARY.NNGetOpHandle(rule.operator.encode(), ctypes.byref(self._handle))
        )
        groups = [members[i : i + self._size] for i in range(0, len(members), self._size)]
        self._inputs = [mx.base.c_handle_array([x for xs in each for x in xs]) for each in groups]
        self._outputs = [mx.base.c_handle_array([xs[0] for xs in each]) for each in groups]

    def push(self, options: dict[str, Any], rates: list[Any], decays: list[Any]) -> None:
        for call, (inputs, outputs) in enumerate(zip(self._inputs, self._outputs)):
            group = slice(call * self._size, (call + 1) * self._size)
            if self._is_listed:
                # Inside a list, numpy 2 would print its scalars with their types.
                lrs, wds = (f"[{','.join(map(str, each[group]))}]" for each in (rates, decays))
                own = {"num_weights": len(outputs), "lrs": lrs, "wds": wds}
            else:
                own = {"lr": rates[call], "wd": decays[call]}
            self._invoke(inputs, outputs, {**options, **own})

    def _invoke(self, inputs: Any, outputs: Any, options: dict[str, Any]) -> None:
        strings = ctypes.c_char_p * len(options)
        status = LIBRARY.MXImperativeInvoke(
            self._handle,
            len(inputs),
            inputs,
            ctypes.byref(ctypes.c_int(len(outputs))),
            ctypes.byref(ctypes.cast(outputs, ctypes.POINTER(ctypes.c_void_p))),
            len(options),
            strings(*[name.encode() for name in options]),
            strings(*[str(value).encode() for value in options.values()]),
        )
        mx.base.check_call(status)


def kernel_for(rule: Rule, members: list[list[Array]]) -> Updates | None:
    """One task for all the parameters, where that gives the operator's very bits."""
    try:
        kernel = Updates(rule.operator, members)
    except ValueError:
        return None
    return kernel if has_kernel(rule, members[0][0].dtype) else None


@cache
def has_kernel(rule: Rule, dtype: Any) -> bool:
    """Tries it: another build of MXNet may fuse or reorder its arithmetic."""
    if not HAS_KERNELS:
        return False
    values = np.zeros((2 + rule.states, 259), dtype)
    values[:2] = np.random.RandomState(0).normal(size=values[:2].shape)
    settings = dict(zip(("rescale_grad", *rule.settings), (1 / 3, 0.9, 0.999, 1e-8)))
    results = []
    for by_kernel in (False, True):
        arrays = [from_numpy(row, mx.cpu()) for row in values]
        way = Updates(rule.operator, [arrays]) if by_kernel else Operators(rule, [arrays])
        for limits in ({}, dict.fromkeys(rule.limits, 0.7)) * 2:
            way.push({**settings, **limits}, [0.0123], [3e-2 / 7])
        results.append([array.asnumpy().tobytes() for array in arrays])
    return results[0] == results[1]
