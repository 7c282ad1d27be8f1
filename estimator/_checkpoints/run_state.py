"""Everything beyond MXNet's two files that an exact resume needs.

Checkpoints store these names, so none may change: the keys written here; the fields of `Position`;
the class of every handler, sampler and metric; the keys of every `state_dict`, and of a `Source`'s;
a metric's `_state`; and `Monitor.identity`. tests/checkpoints/test_released.py checks them all.
"""

from __future__ import annotations

import copy
import dataclasses
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._checks import is_from_package, warn
from .._distributed.workers import Workers
from .._io import params_file
from .._io.codec import can_encode, simplified_in
from .._mxnet import Handler, Metric, Model, Trainer, generators, trainers
from .._mxnet.parameters import (
    all_parameters,
    apply_settings,
    arrays_of,
    computes_value,
    gradients_of,
    settings_of,
    structural_names,
    trainer_parameters,
    trainers_of,
)
from .._mxnet.values import distinct_values, put_gradients, put_weights
from .._run import Ending, Position, Run, Stop, traits_of
from .._step.fields import own_val_processor
from .._step.training_options import transform_of
from ..data import _format1
from ..data._batches import source_of
from ..data._source import Source
from ..metrics._base import Compiled, saved_state
from . import inexact, trainer_state
from .extra_objects import ExtraObjects
from .model import beside_net
from .replaced_trainers import Places
from .trainer_search import search_for_trainers, warn_if_any_was_missed

Settings = dict[str, dict[str, Any]]  # `grad_req`, `lr_mult` and `wd_mult`, by parameter's name


@dataclasses.dataclass
class Script:
    """What the script had set when the run began, as opposed to what its handlers have changed."""

    parameters: Settings
    optimizer: trainer_state.Settings
    updates: dict[Trainer, int]  # how many each trainer outside the estimator had taken
    trainers: Places
    also: ExtraObjects = dataclasses.field(default_factory=ExtraObjects)
    # Tells the run's checkpoints from others in the folder. A resume takes over the saved one.
    identity: str | None = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    # The name of a layer or transform that uses MXNet's generator. The first save looks for one.
    random_part: str | None = None
    has_been_saved: bool = False
    search_gave_up: bool = False  # kept so that the search for trainers warns only once

    @classmethod
    def of(cls, model: Model, run: Run) -> Script:
        others = search_for_trainers(model, run).trainers
        updates = {each: trainers.updates_taken(each) for each in others}
        places = Places.among(model, others)
        return cls(parameter_settings(model), trainer_state.settings(model), updates, places)


def capture(model: Model, run: Run, script: Script) -> dict[str, Any]:
    """This worker's state of the run, apart from the weights. Call it once the event is over."""
    if not script.has_been_saved:
        script.random_part, script.has_been_saved = inexact.first_random_part(model, run), True
    is_reseeded = run.seeds.after_every_batch or not run.position.batch_in_epoch
    processors = _stateful_processors(model, script.also)
    return {
        "conditions": inexact.conditions(model, run),
        "draws": script.random_part,
        "paused_off_schedule": run.is_saving_pause and not is_reseeded,
        "position": dataclasses.asdict(run.position),
        "stop_reason": run.stop.reason if run.stop and run.ends_as(Ending.FINAL) else None,
        "history": run.history._as_dict(packed=True),
        "random": generators.host_state(),
        "data": run.source.replay.state_dict(run.position.batch_in_epoch),
        "validation_data": [source.replay.state_dict() for source in validation_sources(run)],
        "settings": trainer_state.settings(model),  # a later handler may have changed them
        "parameters": _parameter_changes(model, run, script.parameters),
        "scripts_settings": script.optimizer,
        "trainers": _saveable(
            {
                "trainer": trainer_state.capture_own(model),
                **_other_trainers(model, run, script),
            }
        ),
        **({"also": _saveable(script.also.capture(model))} if script.also else {}),
        "metrics": {name: _metric_state(metric) for name, metric in _metrics(model, run)},
        "handlers": _saveable({name: each.state_dict() for name, each in _stateful(run)}),
        **_saveable({name: each.state_dict() for name, each in processors.items()}),
    }


def _other_trainers(model: Model, run: Run, script: Script) -> dict[str, Any]:
    found, is_complete = search_for_trainers(model, run)
    named = script.also.trainers()
    if not (is_complete or script.search_gave_up):
        script.search_gave_up = True
        warn_if_any_was_missed([*found, *named, *script.trainers.of, *trainers_of(model)])
    return trainer_state.capture_others(model, found, script.updates, named, script.trainers.of)


def _stateful_processors(model: Model, also: ExtraObjects) -> dict[str, Any]:
    """The batch processors and the transform, if they have a state that `also=` does not save."""
    processors = {
        "batch_processor": getattr(model, "batch_processor", None),
        "val_batch_processor": own_val_processor(model),
        "train_transform": transform_of(model),
    }
    return {name: x for name, x in processors.items() if is_stateful(x) and x not in also}


def parameter_settings(model: Model) -> Settings:
    return {name: settings_of(p) for name, p in all_parameters(model).items()}


def _parameter_changes(model: Model, run: Run, before: Settings) -> Settings:
    """The settings that changed during the run. A resume takes the others from the script."""
    now = parameter_settings(model)
    changes = {name: settings for name, settings in now.items() if settings != before.get(name)}
    if not any(traits.takes_the_step for traits in run.handlers.traits()):
        # The user's own code steps the trainer, so no handler of ours saves accumulated gradients.
        for name, parameter in trainer_parameters(model).items():
            if parameter.grad_req == "add" and gradients_of(parameter):
                changes[name] = {**now[name], "gradients": gradients_of(parameter)}
    return changes


def capture_weights(
    model: Model, file_is_exact: bool, workers: Workers
) -> dict[str, list[np.ndarray]]:
    """Each device's weights, for those that the `.params` file may not hold exactly."""
    in_net, weights = structural_names(model.net), {}
    parameters = {n: p for n, p in all_parameters(model).items() if n not in in_net}
    if not file_is_exact or any(map(computes_value, in_net.values())):
        parameters = {**in_net, **parameters}
    for name, parameter in parameters.items():
        sent_by_first = parameter.grad_req != "null" and not workers.is_first
        if arrays_of(parameter) and not sent_by_first:
            weights[name] = [array.asnumpy() for array in distinct_values(parameter)]
    return weights


def loss_weights(model: Model) -> dict[str, list[np.ndarray]]:
    """The weights that the `.params` file lacks, for a save that has no state of the run."""
    own = {name: p for name, p in beside_net(model).items() if arrays_of(p)}
    return {name: [x.asnumpy() for x in distinct_values(p)] for name, p in own.items()}


def not_in_file(weights: dict[str, list[np.ndarray]], params: Path) -> dict[str, list[np.ndarray]]:
    """The weights that differ from the `.params` file's, which are means over the devices."""
    entries = params_file.contents(params) if weights else {}

    def in_file(name: str) -> bool:
        if name not in entries or entries[name].offset is None:
            return False
        saved = params_file.read(params, entries[name]).tobytes()
        return all(array.tobytes() == saved for array in weights[name])

    return {name: arrays for name, arrays in weights.items() if not in_file(name)}


def restore_position(run: Run, state: dict[str, Any]) -> None:
    run.position = Position(**state["position"])
    run.history._load(state["history"])
    if state["stop_reason"] is not None:
        run.request_stop(Stop(state["stop_reason"]))


def restore_data(run: Run, state: dict[str, Any]) -> None:
    """Bring the data to its saved place. In mid-epoch, the loop then replays the pass under way.

    This uses the random generators, so they must be restored afterwards.
    """
    in_epoch, saved = run.position.batch_in_epoch, state["data"]
    if "passes" not in saved:  # format 1
        saved = _format1.migrated(run.source, saved, in_epoch)
    run.source.replay.load_state_dict(saved, mid_epoch=in_epoch > 0)
    for source, saved in zip(validation_sources(run), state.get("validation_data", ())):
        source.replay.load_state_dict(saved, mid_epoch=False, name="val_data")


def restore_model(model: Model, state: dict[str, Any]) -> None:
    parameters, weights = all_parameters(model), {}
    # With another number of devices, the net keeps the mean that the `.params` file gave it.
    in_file = structural_names(model.net)
    for name, arrays in state["weights"].items():
        if len(arrays) == 1 or len(arrays) == len(model.context) or name not in in_file:
            weights[parameters[name]] = [params_file.as_mxnet(array) for array in arrays]
    put_weights(trainers_of(model), weights, masters=False)
    for name, settings in state["parameters"].items():
        apply_settings(parameters[name], settings)
        put_gradients(parameters[name], settings.get("gradients", ()))


def restore_trainers(model: Model, state: dict[str, Any]) -> None:
    """Restore what `.states` lacks, and what later handlers changed after it was written."""
    trainer_state.set_settings(model, state["settings"])
    if own := state.get("trainers", {}).get("trainer"):
        trainer_state.restore_own(model, own)


def restore_handlers(run: Run, state: dict[str, Any]) -> None:
    for name, handler in _stateful(run):
        if name in state["handlers"]:
            handler.load_state_dict(copy.deepcopy(state["handlers"][name]))
    run.handlers.state_restored(run)


def restore_rest(model: Model, run: Run, state: dict[str, Any], script: Script) -> None:
    """The last step of a resume: the metrics, handlers, other trainers, history and generators."""
    also = script.also
    for name, metric in _metrics(model, run):
        saved = state["metrics"].get(name)
        if saved is None:
            continue
        if "state" in saved and hasattr(metric, "load_state_dict"):
            try:
                metric.load_state_dict(saved["state"])
            except ValueError as error:
                if not isinstance(metric, Compiled):
                    raise
                warn(
                    "A metric's settings have changed since the checkpoint, so it counts only the "
                    f"batches from here on. {str(error).partition(' Load the state')[0]}"
                )
                continue
        metric.__dict__.update(saved["attributes"])
    if state["position"]["epoch_closed"] and run.stop is None and not run.workers.is_first:
        # `epoch_end` has merged all workers' counts, and will do so again. So that none is
        # counted twice, only the first worker keeps them.
        for metric in (*model.train_metrics, *run.tracker.history_only):
            metric.reset()
    restore_handlers(run, state)
    others = {name: x for name, x in state.get("trainers", {}).items() if name != "trainer"}
    also.restore(model, state.get("also", {}))
    for name, processor in _stateful_processors(model, also).items():
        _restore_processor(processor, name, state)
    trainer_state.restore_others(model, run, others, also.trainers(), script.trainers.of)
    for name, sampler in _samplers(run):
        if name in state.get("samplers", ()):  # format 1
            sampler.load_state_dict(state["samplers"][name])
    run.history._load(state["history"])
    generators.set_host_state(state["random"])


def _restore_processor(processor: Any, name: str, state: dict[str, Any]) -> None:
    if name in state:
        processor.load_state_dict(copy.deepcopy(state[name]))
    elif can_encode(processor.state_dict()):  # if not, each save warns instead
        warn(
            f"The checkpoint has no state for the {type(processor).__name__}, so that starts "
            "afresh, and this resume is not exact. The checkpoints saved from now on will have it.",
            RuntimeWarning,
        )


def _saveable(states: dict[str, Any]) -> dict[str, Any]:
    """Drop the states that cannot be encoded, and warn of those and of any that will change."""
    for name, state in list(states.items()):
        kinds = simplified_in(state)
        if kinds is None:
            del states[name]
            warn(
                f"The state_dict of {name} is left out of checkpoints, which hold only numbers, "
                f"strings, lists, dicts and arrays. So the state of {name} is left out of a "
                "resume.",
            )
        elif kinds:
            warn(
                f"The state of {name} holds a {kinds[0]}, which a resume gives back as a plain "
                "dict, list, tuple or set. Return that from state_dict, and convert it in "
                "load_state_dict.",
            )
    return states


def would_miss_event(handler: Handler) -> bool:
    """Whether a resume would go wrong from a state taken before this handler's turn."""
    return is_stateful(handler) and not traits_of(handler).only_reports


def _numbered(objects: list[Any], names: list[str]) -> Iterator[tuple[str, Any]]:
    """Pair each object with its name, made unique as in "Logger", "Logger 2"."""
    seen: Counter[str] = Counter()
    for each, name in zip(objects, names):
        seen[name] += 1
        yield (name if seen[name] == 1 else f"{name} {seen[name]}"), each


def is_stateful(handler: Handler) -> bool:
    return hasattr(handler, "state_dict") and hasattr(handler, "load_state_dict")


def _stateful(run: Run) -> Iterator[tuple[str, Handler]]:
    handlers = list(filter(is_stateful, run.handlers))
    return _numbered(handlers, [type(handler).__name__ for handler in handlers])


def _validation_sets(run: Run) -> list[Any]:
    return [handler.val_data for handler in run.handlers if hasattr(handler, "val_data")]


def validation_sources(run: Run) -> list[Source]:
    """The sources of validation data, each once, without any that is also the training data."""
    sources = {id(each.replay.journal): each for each in map(source_of, _validation_sets(run))}
    return [
        each for each in sources.values() if each.replay.journal is not run.source.replay.journal
    ]


def _samplers(run: Run) -> Iterator[tuple[str, Any]]:
    sources = map(source_of, _validation_sets(run))
    parts = [part for source in sources for part in source.replay.stateful_parts().values()]
    return _numbered(parts, [type(part).__name__ for part in parts])


def _metrics(model: Model, run: Run) -> Iterator[tuple[str, Metric]]:
    metrics = [*model.train_metrics, *model.val_metrics, *run.tracker.history_only]
    return _numbered(metrics, [f"{type(metric).__name__} {metric.name}" for metric in metrics])


def _metric_state(metric: Metric) -> dict[str, Any]:
    """A metric's `state_dict`. For a user's metric, its attributes too, as any may be a sum."""
    state: dict[str, Any] = {"attributes": {}}
    if hasattr(metric, "state_dict"):
        state["state"] = saved_state(metric)
    if "state" not in state or (isinstance(metric, Compiled) and not is_from_package(metric)):
        attributes = vars(metric).items()
        state["attributes"] = {k: v for k, v in attributes if k != "name" and can_encode(v)}
    return state
