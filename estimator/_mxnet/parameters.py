"""Names a net's parameters in the same way in every process, and reaches their arrays."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from . import Array, Block, Model, Parameter, Trainer, mx
from .arrays import assign, zero

# What a handler may change of a parameter, besides its values.
_SETTINGS = ("grad_req", "lr_mult", "wd_mult")


def arrays_of(parameter: Parameter) -> list[Array]:
    """Its copy on each device, or nothing if it has no value yet."""
    return parameter._data or []


def gradients_of(parameter: Parameter) -> list[Array]:
    return parameter._grad or []


def zero_gradients(parameter: Parameter) -> None:
    """`Parameter.zero_grad` raises in numpy mode."""
    for grad in gradients_of(parameter):
        zero(grad)


def is_deferred(parameter: Parameter) -> bool:
    return bool(parameter._deferred_init)


def is_sparse(parameter: Parameter) -> bool:
    return parameter._stype != "default"


def trainer_of(parameter: Parameter) -> Trainer | None:
    return parameter._trainer if isinstance(parameter._trainer, mx.gluon.Trainer) else None


def mean_value(parameter: Parameter) -> Array:
    """Over its devices, on the host."""
    return parameter._reduce()


def load_value(parameter: Parameter, value: Array) -> None:
    """As `load_parameters` does, finishing a deferred initialisation."""
    parameter._load_init(value, None)


def is_fresh(weights: Array) -> bool:
    """Whether a backward pass has written their gradient since the last update."""
    return bool(weights._fresh_grad)


def set_fresh(weights: Array, fresh: bool) -> None:
    weights._fresh_grad = fresh


def settings_of(parameter: Parameter) -> dict[str, Any]:
    return {key: getattr(parameter, key) for key in _SETTINGS}


def apply_settings(parameter: Parameter, settings: dict[str, Any]) -> None:
    for key in _SETTINGS:
        setattr(parameter, key, settings[key])


def structural_names(net: Block) -> dict[str, Any]:
    """Parameters by their place in the net, such as "0.weight". No layer counter is in these."""
    return net._collect_params_with_prefix()


def _each_once(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A shared parameter keeps the first of its names."""
    names: dict[Any, str] = {}
    for name, parameter in named:
        names.setdefault(parameter, name)
    return {name: parameter for parameter, name in names.items()}


def distinct_parameters(net: Block) -> dict[str, Any]:
    return _each_once(structural_names(net).items())


def matching(net: Block, pattern: str) -> dict[str, Any]:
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


def trainer_parameters(model: Model) -> dict[str, Any]:
    """The trainer's parameters by name, in its order. Some may be the loss's, or neither's."""
    in_loss = ((f"loss:{name}", p) for name, p in structural_names(model.loss).items())
    named = _each_once([*structural_names(model.net).items(), *in_loss])
    names = {parameter: name for name, parameter in named.items()}
    others = [p for p in model.trainer._params if p not in names]
    names.update({parameter: f"other:{index}" for index, parameter in enumerate(others)})
    return {names[parameter]: parameter for parameter in model.trainer._params}


def all_parameters(model: Model) -> dict[str, Any]:
    return {**trainer_parameters(model), **structural_names(model.net)}


def distinct_arrays(parameter: Parameter) -> list[Any]:
    """Trained weights are alike on every device. Running statistics are each device's own."""
    arrays = parameter._data if parameter.grad_req == "null" else parameter._data[:1]
    return [array.as_nd_ndarray() for array in arrays]


def write_weights(parameter: Parameter, values: list[Array]) -> None:
    """Set each device's copy. `set_data` would also drop the optimizer state in a kvstore."""
    for index, array in enumerate(parameter._data):
        assign(array, values[index % len(values)])


def host_copies(parameter: Parameter, all_devices: bool = False) -> list[Any]:
    if parameter._stype != "default":
        return [parameter._reduce()]
    arrays = parameter._data if all_devices else distinct_arrays(parameter)
    return [array.as_nd_ndarray().copyto(mx.cpu()) for array in arrays]
