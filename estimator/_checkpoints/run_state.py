"""Everything beyond MXNet's two files that an exact resume needs."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._distributed.workers import Crew
from .._io import params_file
from .._io.codec import can_encode
from .._mxnet import generators, is_ours, trainers
from .._mxnet.parameters import (
    all_parameters,
    apply_settings,
    assign,
    settings_of,
    structural_names,
    trainer_parameters,
)
from .._run.best_weights import host_copies, put_weights
from .._run.state import Ending, Position, run_of
from ..data._loader import Feed
from ..metrics._base import Compiled


def capture(estimator: Any) -> dict[str, Any]:
    run = run_of(estimator)
    return {
        "position": dataclasses.asdict(run.position),
        "stop_reason": run.stop.reason if run.stop and run.ends_as(Ending.FINAL) else None,
        "history": run.history._as_dict(),
        "random": generators.host_state(),
        "data": run.feed.state_dict(mid_epoch=run.position.batch_in_epoch > 0),
        "settings": trainers.settings(estimator.trainer),  # a later handler may have changed them
        "parameters": _parameter_changes(estimator),
        "metrics": {name: _metric_state(metric) for name, metric in _metrics(estimator)},
        "handlers": _saveable({name: each.state_dict() for name, each in _stateful(estimator)}),
        "samplers": _saveable({name: each.state_dict() for name, each in _samplers(estimator)}),
    }


def note_parameters(estimator: Any) -> None:
    """Remember the script's own settings, so that only what a handler changes is saved."""
    run_of(estimator).shared.setdefault(note_parameters, _parameter_settings(estimator))


def _parameter_settings(estimator: Any) -> dict[str, dict[str, Any]]:
    return {name: settings_of(p) for name, p in trainer_parameters(estimator).items()}


def _parameter_changes(estimator: Any) -> dict[str, dict[str, Any]]:
    run, now = run_of(estimator), _parameter_settings(estimator)
    before = run.shared.get(note_parameters, now)
    changes = {name: settings for name, settings in now.items() if settings != before.get(name)}
    if not any(getattr(handler, "_steps_with_crew", False) for handler in run.handlers):
        for name, parameter in trainer_parameters(estimator).items():
            if parameter.grad_req == "add" and parameter._grad:  # the user's own accumulation
                changes[name] = {**now[name], "gradients": parameter._grad}
    return changes


def capture_weights(estimator: Any, saved_by_net: bool, crew: Crew) -> dict[str, list[np.ndarray]]:
    """Each device's weights, for those that the `.params` file may not hold exactly."""
    trainer, weights = estimator.trainer, {}
    in_net = structural_names(estimator.net)
    outside = {n: p for n, p in trainer_parameters(estimator).items() if n not in in_net}
    apart = trainer._kvstore is None  # nothing keeps the devices alike
    for name, parameter in {**({} if saved_by_net else in_net), **outside}.items():
        sent_by_first = parameter.grad_req != "null" and not crew.first
        if parameter._data is not None and parameter._stype == "default" and not sent_by_first:
            weights[name] = [array.asnumpy() for array in host_copies(parameter, apart)]
    return weights


def differing(weights: dict[str, list[np.ndarray]], params: Path) -> dict[str, list[np.ndarray]]:
    """Drop what the file holds already. It has the mean over devices, which is rarely exact."""
    entries = params_file.contents(params) if weights else {}

    def in_file(name: str) -> bool:
        if name not in entries or entries[name].offset is None:
            return False
        saved = params_file.read(params, entries[name]).tobytes()
        return all(array.tobytes() == saved for array in weights[name])

    return {name: arrays for name, arrays in weights.items() if not in_file(name)}


def restore_position(estimator: Any, state: dict[str, Any]) -> None:
    run = run_of(estimator)
    run.position = Position(**state["position"])
    run.history._load(state["history"])
    run.feed.load_state_dict(state["data"])
    if state["stop_reason"] is not None:
        run.request_stop(state["stop_reason"])


def restore_model(estimator: Any, state: dict[str, Any]) -> None:
    parameters, weights = all_parameters(estimator), {}
    for name, arrays in state["weights"].items():
        values = [params_file.as_mxnet(array) for array in arrays]
        if parameters[name]._data is None:
            parameters[name]._load_init(values[0], None)
        if len(values) in (1, len(parameters[name]._data)):  # or else the mean must do
            weights[parameters[name]] = values
    put_weights(estimator.trainer, weights, masters=False)
    for name, settings in state["parameters"].items():
        apply_settings(parameters[name], settings)
        saved, grads = settings.get("gradients", ()), parameters[name]._grad or ()
        for index, grad in enumerate(grads[: len(saved)]):  # with fewer devices, each takes several
            first, *others = (x.as_in_context(grad.context) for x in saved[index :: len(grads)])
            assign(grad, sum(others, first))
    trainers.set_settings(estimator.trainer, state["settings"])


def restore_handlers(estimator: Any, state: dict[str, Any]) -> None:
    for name, handler in _stateful(estimator):
        if name in state["handlers"]:
            handler.load_state_dict(copy.deepcopy(state["handlers"][name]))


def restore_rest(estimator: Any, state: dict[str, Any]) -> None:
    for name, metric in _metrics(estimator):
        saved = state["metrics"].get(name)
        if saved is None:
            continue
        if "state" in saved and hasattr(metric, "load_state_dict"):
            metric.load_state_dict(saved["state"])
        vars(metric).update(saved["attributes"])
    run = run_of(estimator)
    if state["position"]["epoch_closed"] and run.stop is None and not run.crew.first:
        for metric in (*estimator.train_metrics, *run.tracker.unlogged):
            metric.reset()  # the first worker has everyone's counts, and they are merged again
    restore_handlers(estimator, state)
    for name, sampler in _samplers(estimator):
        if name in state.get("samplers", ()):
            sampler.load_state_dict(state["samplers"][name])
    run.history._load(state["history"])
    generators.set_host_state(state["random"])


def _saveable(states: dict[str, Any]) -> dict[str, Any]:
    for name in [name for name, state in states.items() if not can_encode(state)]:
        del states[name]
        warnings.warn(
            f"The state_dict of {name} is left out of checkpoints, so it will not resume. "
            "Return only numbers, strings, lists, dicts and arrays from it.",
            stacklevel=2,
        )
    return states


def would_miss_event(handler: Any) -> bool:
    """Whether a run resumes otherwise if this handler has not had its turn."""
    return is_stateful(handler) and not getattr(handler, "_only_reports", False)


def _numbered(objects: list[Any], names: list[str]) -> Iterator[tuple[str, Any]]:
    seen: Counter[str] = Counter()
    for each, name in zip(objects, names):
        seen[name] += 1
        yield (name if seen[name] == 1 else f"{name} {seen[name]}"), each


def is_stateful(handler: Any) -> bool:
    return hasattr(handler, "state_dict") and hasattr(handler, "load_state_dict")


def _stateful(estimator: Any) -> Iterator[tuple[str, Any]]:
    handlers = list(filter(is_stateful, run_of(estimator).handlers))
    return _numbered(handlers, [type(handler).__name__ for handler in handlers])


def _samplers(estimator: Any) -> Iterator[tuple[str, Any]]:
    """Those of the validation data. The training data's go with its position."""
    run = run_of(estimator)
    sets = [handler.val_data for handler in run.handlers if hasattr(handler, "val_data")]
    parts = [part for data in sets for part in Feed(data, fast=False).stateful().values()]
    return _numbered(parts, [type(part).__name__ for part in parts])


def _metrics(estimator: Any) -> Iterator[tuple[str, Any]]:
    unlogged = run_of(estimator).tracker.unlogged
    metrics = [*estimator.train_metrics, *estimator.val_metrics, *unlogged]
    return _numbered(metrics, [f"{type(metric).__name__} {metric.name}" for metric in metrics])


def _metric_state(metric: Any) -> dict[str, Any]:
    """A metric of the user's own keeps its sums in attributes that only it knows."""
    state: dict[str, Any] = {"attributes": {}}
    if hasattr(metric, "state_dict"):
        state["state"] = metric.state_dict()
    if "state" not in state or (isinstance(metric, Compiled) and not is_ours(metric)):
        attributes = vars(metric).items()
        state["attributes"] = {k: v for k, v in attributes if k != "name" and can_encode(v)}
    return state
