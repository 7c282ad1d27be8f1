"""Moves a trainer's update out of its kvstore, for the features that cannot work with it there."""

from __future__ import annotations

from enum import Enum, auto

from . import Trainer
from .optimizer_state import set_states
from .parameters import computing_gradients, has_sparse_gradient, is_sparse
from .trainers import (
    UNEVEN_OPTIMIZERS,
    UpdateSite,
    contexts_of,
    start_keeping_statistics,
    store_kind,
    update_counts,
    update_site,
)


class Move(Enum):
    """How far a feature needs the update moved. The move does not change the trained weights.

    Attributes:
        TO_DEVICES: Out of any kvstore.
        TO_DEVICES_IF_POSSIBLE: Out of a local kvstore if it can be, and always off the servers.
        OFF_SERVERS: Only off the parameter servers. A local kvstore will do, as its weights can
            be set and its optimizer's states read.
    """

    TO_DEVICES = auto()
    TO_DEVICES_IF_POSSIBLE = auto()
    OFF_SERVERS = auto()


def move_update(trainer: Trainer, move: Move, need: str) -> None:
    """Have the trainer update on its devices, as with `update_on_kvstore=False`.

    If it must and cannot, this raises a `ValueError`, in which `need` names the feature.
    """
    is_remote = "dist" in store_kind(trainer)
    if move is Move.OFF_SERVERS and not is_remote:
        return
    may_stay = move is Move.TO_DEVICES_IF_POSSIBLE and not is_remote
    # On the devices, a later plain step would lose its sums in the copies that `list_grad` returns.
    if may_stay and computing_gradients(trainer._params):
        return
    if reason := _why_update_stays(trainer):
        if may_stay:
            return
        raise ValueError(
            f"{need} cannot work while the trainer updates weights in its kvstore, and {reason}."
        )
    if _is_settled_on_devices(trainer):
        return
    trainer._kvstore_params["update_on_kvstore"] = False
    if trainer._kv_initialized:
        states = trainer._kvstore._updater.states
        trainer._reset_kvstore()
        start_keeping_statistics(trainer)
        set_states(trainer, states, update_counts(trainer.optimizer))


def _is_settled_on_devices(trainer: Trainer) -> bool:
    site = update_site(trainer)
    return not site.is_store if trainer._kv_initialized else site is UpdateSite.NO_STORE


def _why_update_stays(trainer: Trainer) -> str | None:
    """Why the update cannot leave the kvstore, with the remedy, or None if it can."""
    options, kind = trainer._kvstore_params, store_kind(trainer)
    is_named, is_remote = isinstance(options["kvstore"], str), "dist" in kind
    for parameter in trainer._params:
        if is_sparse(parameter):
            return (
                f"MXNet updates the sparse weight {parameter.name} nowhere else. "
                "Use gluon.nn.Embedding in its place"
            )
    if _is_settled_on_devices(trainer):
        return None
    if is_remote and (sparse := list(filter(has_sparse_gradient, trainer._params))):
        return (
            f"a parameter server does so for the sparse gradient of {sparse[0].name}. "
            "Create that layer with sparse_grad=False"
        )
    if "async" in kind:
        return f"{kind} always does. Use a synchronous kvstore with update_on_kvstore=False"
    if options["update_on_kvstore"] or (trainer._kv_initialized and (is_remote or not is_named)):
        return "this one is set up to. Create a new gluon.Trainer with update_on_kvstore=False"
    name = type(trainer.optimizer).__name__
    if (
        name in UNEVEN_OPTIMIZERS
        and len(contexts_of(trainer)) > 1
        and options["update_on_kvstore"] is None
    ):
        return f"with {name} the devices would drift apart. Use another optimizer, or one context"
    return None


def check_weights_can_be_set(trainer: Trainer, need: str) -> None:
    """Raise `ValueError` for sparse weights on parameter servers, which cannot be set.

    Dense weights can be set even if the servers update them, though only until the next step.
    """
    if any(map(is_sparse, trainer._params)):
        move_update(trainer, Move.OFF_SERVERS, need)
