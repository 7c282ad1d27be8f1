"""Names a net's parameters in the same way in every process, and reaches their arrays."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from . import Array, Block, Model, Parameter, Trainer, mx
from .arrays import zero
from .layers import attribute_parameters, children_of, is_a
from .unmodified import is_mxnets

# What a handler may change of a parameter, besides its values.
_SETTINGS = ("grad_req", "lr_mult", "wd_mult")


def arrays_of(parameter: Parameter) -> list[Array]:
    """Its copy on each device, or nothing if it has no value yet."""
    return parameter._data or []


def gradients_of(parameter: Parameter) -> list[Array]:
    """The arrays that a backward pass writes. A subclass's `list_grad` may return copies."""
    return parameter._grad or []


def zero_gradients(parameter: Parameter) -> None:
    """Like `Parameter.zero_grad`, which raises an error in numpy mode."""
    for grad in gradients_of(parameter):
        zero(grad)


def is_deferred(parameter: Parameter) -> bool:
    return bool(parameter._deferred_init)


def is_statistic(parameter: Parameter) -> bool:
    """Whether it can never be trained, as BatchNorm's running mean cannot."""
    return not parameter._differentiable


def is_sparse(parameter: Parameter) -> bool:
    return parameter._stype != "default"


def has_sparse_gradient(parameter: Parameter) -> bool:
    return parameter._grad_stype != "default"


def computes_value(parameter: Parameter) -> bool:
    """Whether what MXNet saves of it may differ from what it stores, by a subclass or a patch."""
    return not all(map(is_mxnets, (parameter.data, parameter.list_data, parameter._reduce)))


def computing_gradients(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Those whose `list_grad`, which a trainer reads, may not return the stored gradients."""
    return [each for each in parameters if not is_mxnets(each.list_grad)]


def trainer_of(parameter: Parameter) -> Trainer | None:
    return parameter._trainer if isinstance(parameter._trainer, mx.gluon.Trainer) else None


def is_fresh(weights: Array) -> bool:
    """Whether a backward pass has written these weights' gradient since the last update.

    MXNet calls such a gradient *fresh*, and any other *stale*.
    """
    return bool(weights._fresh_grad)


def set_fresh(weights: Array, fresh: bool) -> None:
    weights._fresh_grad = fresh


def settings_of(parameter: Parameter) -> dict[str, Any]:
    return {key: getattr(parameter, key) for key in _SETTINGS}


def apply_settings(parameter: Parameter, settings: dict[str, Any]) -> None:
    for key in _SETTINGS:
        setattr(parameter, key, settings[key])


def structural_names(net: Block) -> dict[str, Parameter]:
    """Parameters by their place in the net, such as "0.weight".

    Gluon's own names, such as "dense3_weight", depend on how many layers the process made before.
    """
    try:
        return net._collect_params_with_prefix()
    except AttributeError:  # MXNet cannot name a recurrent layer that is more than ten deep
        if not isinstance(net, mx.gluon.Block):
            raise
    named = attribute_parameters(net)
    if is_a(net, "_RNNLayer"):
        form = r"_unfused.\2.\1_cell." if net._dir == 2 else r"_unfused.\2."
        named = {re.sub("^([lr])([0-9]+)_", form, key): each for key, each in named.items()}
    for key, child in children_of(net).items():
        named.update({f"{key}.{name}": each for name, each in structural_names(child).items()})
    return named


def _each_once(named: Iterable[tuple[str, Parameter]]) -> dict[str, Parameter]:
    """A shared parameter keeps the first of its names."""
    names: dict[Parameter, str] = {}
    for name, parameter in named:
        names.setdefault(parameter, name)
    return {name: parameter for parameter, name in names.items()}


def distinct_parameters(net: Block) -> dict[str, Parameter]:
    return _each_once(structural_names(net).items())


def matching(net: Block, pattern: str) -> dict[str, Parameter]:
    """The parameters whose structural or Gluon name matches `pattern`, by structural name."""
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


def own_parameters(net: Block, loss: Block) -> dict[str, Parameter]:
    """The net's parameters by structural name, and the loss's with "loss:" before theirs."""
    of_loss = structural_names(loss) if hasattr(loss, "collect_params") else {}
    in_loss = ((f"loss:{name}", p) for name, p in of_loss.items())
    return _each_once([*structural_names(net).items(), *in_loss])


def trainers_of(model: Model) -> tuple[Trainer, ...]:
    """All the trainers: `model.trainer`, which a handler may replace, and any listed after it."""
    return (model.trainer, *getattr(model, "_further_trainers", ()))


def set_trainers(model: Model, all_trainers: Sequence[Trainer]) -> None:
    model.trainer = all_trainers[0]
    vars(model)["_further_trainers"] = tuple(all_trainers[1:])


def was_given_a_list(model: Model) -> bool:
    return "_further_trainers" in vars(model)


def trained_by(all_trainers: Iterable[Trainer]) -> list[Parameter]:
    return [parameter for trainer in all_trainers for parameter in trainer._params]


def trainer_parameters(model: Model, trainer: Trainer | None = None) -> dict[str, Parameter]:
    """A trainer's parameters by name, in its order. By default, those of all the model's trainers.

    The names are those of `own_parameters`. Parameters that are in neither the net nor the loss are
    "other:0", "other:1" and so on, numbered across all the model's trainers.
    """
    all_trainers = trainers_of(model)
    in_order = trained_by(all_trainers if trainer is None or trainer in all_trainers else [trainer])
    names = {parameter: name for name, parameter in own_parameters(model.net, model.loss).items()}
    others = [p for p in in_order if p not in names]
    names.update({parameter: f"other:{index}" for index, parameter in enumerate(others)})
    return {names[p]: p for p in (in_order if trainer is None else trainer._params)}


def all_parameters(model: Model) -> dict[str, Parameter]:
    own = own_parameters(model.net, model.loss)
    return {**trainer_parameters(model), **own, **structural_names(model.net)}
