"""Names a net's parameters in the same way in every process, and reaches their arrays."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from . import mx

# What a handler may change of a parameter, besides its values.
_SETTINGS = ("grad_req", "lr_mult", "wd_mult")


def settings_of(parameter: Any) -> dict[str, Any]:
    return {key: getattr(parameter, key) for key in _SETTINGS}


def apply_settings(parameter: Any, settings: dict[str, Any]) -> None:
    for key in _SETTINGS:
        setattr(parameter, key, settings[key])


def structural_names(net: Any) -> dict[str, Any]:
    """Parameters by their place in the net, such as "0.weight". No layer counter is in these."""
    return net._collect_params_with_prefix()


def _each_once(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A shared parameter keeps the first of its names."""
    names: dict[Any, str] = {}
    for name, parameter in named:
        names.setdefault(parameter, name)
    return {name: parameter for parameter, name in names.items()}


def distinct_parameters(net: Any) -> dict[str, Any]:
    return _each_once(structural_names(net).items())


def matching(net: Any, pattern: str) -> dict[str, Any]:
    """The parameters in one of whose two names `pattern` is found, by structural name."""
    try:
        search = re.compile(pattern).search
    except (re.error, TypeError) as error:
        raise ValueError(f"The pattern {pattern!r} is no regular expression: {error}.") from None
    parameters = structural_names(net)
    chosen = _each_once(
        (name, p) for name, p in parameters.items() if search(name) or search(p.name)
    )
    if not chosen:
        raise ValueError(f"The pattern {pattern!r} matches none of {', '.join(parameters)}.")
    return chosen


def trainer_parameters(estimator: Any) -> dict[str, Any]:
    """The trainer's parameters by name, in its order. Some may be the loss's, or neither's."""
    in_loss = ((f"loss:{name}", p) for name, p in structural_names(estimator.loss).items())
    named = _each_once([*structural_names(estimator.net).items(), *in_loss])
    names = {parameter: name for name, parameter in named.items()}
    others = [p for p in estimator.trainer._params if p not in names]
    names.update({parameter: f"other:{index}" for index, parameter in enumerate(others)})
    return {names[parameter]: parameter for parameter in estimator.trainer._params}


def all_parameters(estimator: Any) -> dict[str, Any]:
    return {**trainer_parameters(estimator), **structural_names(estimator.net)}


def distinct_arrays(parameter: Any) -> list[Any]:
    """Trained weights are alike on every device. Running statistics are each device's own."""
    arrays = parameter._data if parameter.grad_req == "null" else parameter._data[:1]
    return [array.as_nd_ndarray() for array in arrays]


def write_weights(parameter: Any, values: list[Any]) -> None:
    """Set each device's copy. `set_data` would also drop the optimizer state in a kvstore."""
    for index, array in enumerate(parameter._data):
        assign(array, values[index % len(values)])


def assign(target: Any, value: Any) -> None:
    """Copy across types and devices. A copy between devices cannot cast, so that comes first."""
    with mx.autograd.pause():
        value.as_nd_ndarray().astype(target.dtype, copy=False).copyto(target.as_nd_ndarray())
