"""What `.states` lacks: other trainers, each device's own state, and the script's settings."""

from __future__ import annotations

import inspect
import logging
from collections import deque
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from .._checks import is_from_package, warn
from .._io.params_file import misfit
from .._mxnet import Model, Trainer, mx, trainers
from .._mxnet.parameters import arrays_of, trainer_of, trainer_parameters
from .._mxnet.values import distinct_values, put_weights
from .._run import Run, is_ours, traits_of

Settings = dict[str, dict[str, Any]]  # by part of the trainer

# These change by themselves as an optimizer runs.
_PROGRESS = {"num_update", "rescale_grad", "m_schedule", "lbmult", "adaptive", "admult"}
_left_by_last_run: WeakKeyDictionary[Trainer, Settings] = WeakKeyDictionary()
_in_use: WeakSet[Trainer] = WeakSet()
_OBJECTS_SEARCHED = 2000
_NOT_SEARCHED = (type, ModuleType, logging.Logger)


def capture_own(model: Model) -> dict[str, Any]:
    """Of the estimator's trainer. MXNet saves the first device's state alone."""
    trainer, names = model.trainer, list(trainer_parameters(model))
    scheduler = trainer.optimizer.lr_scheduler
    return {
        "devices": _states_by_device(trainer, names)[1:],
        "scheduler": scheduler and type(scheduler).__name__,
    }


def restore_own(model: Model, state: dict[str, Any]) -> None:
    _set_other_devices(model.trainer, list(trainer_parameters(model)), state["devices"])


def _states_by_device(trainer: Trainer, names: list[str]) -> list[dict[str, Any]]:
    updaters = trainers.updaters(trainer)[: None if trainers.devices_differ(trainer) else 1]
    return [{names[index]: x for index, x in updater.states.items()} for updater in updaters]


def _set_other_devices(trainer: Trainer, names: list[str], saved: list[dict[str, Any]]) -> None:
    if len(saved) == len(trainers.updaters(trainer)) - 1:  # or else the first one's must do
        for device, states in enumerate(saved, 1):
            trainers.set_device_states(trainer, device, _by_index(names, states))


def _by_index(names: list[str], table: dict[str, Any]) -> dict[int, Any]:
    return {index: table[name] for index, name in enumerate(names) if name in table}


def other_trainers(model: Model, run: Run) -> list[Trainer]:
    """Those that the run's parts refer to, by their attributes, their blocks or their functions."""
    roots = [model, getattr(model, "batch_processor", None), *run.handlers]
    queue, seen, found = deque(roots), {id(each) for each in roots}, []
    while queue and len(seen) < _OBJECTS_SEARCHED:
        value = queue.popleft()
        if isinstance(value, mx.gluon.Trainer):
            found.append(value)
        elif isinstance(value, mx.gluon.Block):
            found += map(trainer_of, value.collect_params().values())
        elif not is_from_package(value) or any(value is each for each in roots):
            members = [x for x in _members(value) if id(x) not in seen]
            seen.update(map(id, members))
            queue += members
    return [each for each in dict.fromkeys(found) if each not in (None, model.trainer)]


def _members(value: Any) -> list[Any]:
    if isinstance(value, (dict, list, tuple)):
        members = list(islice(value.values() if isinstance(value, dict) else value, 20))
    elif inspect.isfunction(value):
        members = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                members.append(cell.cell_contents)
    elif isinstance(value, _NOT_SEARCHED) or type(value).__module__.startswith("mxnet."):
        members = []
    else:
        methods = () if is_from_package(value) else vars(type(value)).values()
        members = [*getattr(value, "__dict__", {}).values(), *filter(inspect.isfunction, methods)]
    return [each for each in members if not isinstance(each, (str, int, float, type(None)))]


def capture_others(model: Model, run: Run, updates_before: dict[Trainer, int]) -> dict[str, Any]:
    """A trainer that takes no step in the run, as one for pretraining, is no part of it."""
    states: dict[str, Any] = {}
    for trainer in other_trainers(model, run):
        if trainers.updates_taken(trainer) != updates_before.get(trainer, 0):
            _in_use.add(trainer)
        if trainer not in _in_use:
            continue
        parameters = trainer_parameters(model, trainer)
        names = list(parameters)
        foreign = {n: p for n, p in parameters.items() if n.startswith("other:") and arrays_of(p)}
        states[f"trainer {len(states) + 2}"] = {
            "optimizer": type(trainer.optimizer).__name__,
            "parameters": names,
            "devices": _states_by_device(trainer, names),
            "counts": [
                {names[i]: n for i, n in x.items()}
                for x in trainers.update_counts(trainer.optimizer)
            ],
            "settings": trainers.settings(trainer),
            "weights": {name: distinct_values(p) for name, p in foreign.items()},
            "shapes": {name: list(p.shape) for name, p in foreign.items()},
        }
    return states


def restore_others(model: Model, run: Run, saved: dict[str, Any]) -> None:
    candidates = other_trainers(model, run) if saved else []
    for state in saved.values():
        trainer = next((each for each in candidates if _fits(model, each, state)), None)
        if trainer is None:
            warn(
                f"The checkpoint has a second trainer, with {state['optimizer']} over "
                f"{', '.join(state['parameters'][:3])}, and this run has none like it, so its "
                "state is lost. Create it before fit, and keep it as an attribute of a handler.",
                RuntimeWarning,
            )
            continue
        candidates.remove(trainer)
        parameters = trainer_parameters(model, trainer)
        names = list(parameters)
        put_weights(trainer, {parameters[name]: x for name, x in state["weights"].items()})
        trainers.start_unseen(trainer)
        first, *others = state["devices"] or [{}]
        counts = [_by_index(names, each) for each in state["counts"]]
        trainers.set_states(trainer, _by_index(names, first), counts)
        _set_other_devices(trainer, names, others)
        trainers.set_settings(trainer, state["settings"])


def _fits(model: Model, trainer: Trainer, state: dict[str, Any]) -> bool:
    parameters = trainer_parameters(model, trainer)
    return (
        type(trainer.optimizer).__name__ == state["optimizer"]
        and parameters.keys() == set(state["parameters"])
        and not any(misfit(parameters[name], tuple(x)) for name, x in state["shapes"].items())
    )


def note_end_of_run(trainer: Trainer) -> None:
    """What a run leaves in the optimizer is no edit, should the same process resume it."""
    _left_by_last_run[trainer] = trainers.settings(trainer)


def warn_of_edits(model: Model, run: Run, now: Settings, before: Settings | None) -> None:
    """`now` is what the script had set, and `before` what it set when the run first began."""
    restored = trainers.settings(model.trainer)
    if before is None:  # it was not saved, so an edit shows only if nothing else changes them
        if any(not is_ours(each) or traits_of(each).tunes_optimizer for each in run.handlers):
            return
        now = {"optimizer": now["optimizer"]}
    innocent = [restored, before or {}, _left_by_last_run.get(model.trainer, {})]
    edits = [
        f"{'learning_rate' if key == 'lr' else key}={value!r}"
        for part, values in now.items()
        for key, value in values.items()
        if not (key in _PROGRESS or key.startswith("_"))
        and all(each.get(part, {}).get(key, ...) != value for each in innocent)
    ]
    if before is not None and "scheduler" in now.keys() - before.keys() - restored.keys():
        edits = ["an lr_scheduler"]
    if edits:
        warn(
            f"The script now sets {', '.join(edits)}, but the run resumes with the checkpoint's "
            "optimizer, which replaces that. To change a setting, do so in a handler such as "
            "ScheduleHandler; or start a new run, after load_checkpoint(optimizer=False).",
            RuntimeWarning,
        )


def warn_of_losses(model: Model, state: dict[str, Any] | None) -> None:
    trainer = model.trainer
    if trainers.compresses_gradients(trainer) and trainers.store_of(trainer) is not None:
        warn(
            "MXNet gives no way to read the residuals of gradient compression, so they start "
            "again from zero, and this resume is not exact. For one that is, create the trainer "
            "without compression_params.",
            RuntimeWarning,
        )
    scheduler = trainer.optimizer.lr_scheduler
    if state and state["scheduler"] != (scheduler and type(scheduler).__name__):
        warn(
            f"A handler put in a {state['scheduler']} after the optimizer had been saved, so this "
            "resume lacks it. Give that handler a priority below 0, to run before the save.",
            RuntimeWarning,
        )
