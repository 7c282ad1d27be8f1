"""Describes a run's optimizer, metrics and handlers as JSON, and builds them again from that."""

from __future__ import annotations

import functools
import inspect
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np

from . import constraints, handlers, metrics
from ._mxnet import Block, Handler, Metric, NDArray, Trainer, mx, mx_metric, trainers
from ._mxnet.arrays import plain
from ._mxnet.parameters import structural_names, trainer_parameters
from ._run import check_handlers
from .estimator import Estimator

__all__ = ["describe", "rebuild", "register"]

_FORMAT = 1
_Class = TypeVar("_Class", bound=type)
_classes: dict[str, type] = {
    name: kind
    for module in (handlers, constraints)
    for name in module.__all__
    if isinstance(kind := getattr(module, name), type)
}
_SCHEDULERS = {
    name: kind
    for name, kind in vars(mx.lr_scheduler).items()
    if isinstance(kind, type) and kind is not mx.lr_scheduler.LRScheduler
}


def register(cls: _Class) -> _Class:
    """Let descriptions name a class. Its instances then remember their arguments."""
    initialise = cls.__init__  # type: ignore[misc]
    _classes[cls.__name__] = cls

    @functools.wraps(initialise)
    def remembering(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if type(self) is cls:
            vars(self)["_made_with"] = args, kwargs

    cls.__init__ = remembering  # type: ignore[misc]
    return cls


def _arguments_by_name(value: object) -> dict[str, Any] | None:
    """Those that it was made with. None if its class is not registered, or some have no name."""
    kind = type(value)
    if _classes.get(kind.__name__) is not kind or "_made_with" not in vars(value):
        return None
    args, kwargs = vars(value)["_made_with"]
    bound = inspect.signature(kind.__init__).bind(value, *args, **kwargs)
    arguments: dict[str, Any] = {}
    for name, given in list(bound.arguments.items())[1:]:
        how = bound.signature.parameters[name].kind
        if how in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY):
            return None
        arguments.update(given if how is inspect.Parameter.VAR_KEYWORD else {name: given})
    return arguments


class _Describer:
    def __init__(self, estimator: Estimator, listed: list[Any]) -> None:
        self._estimator, self._handlers = estimator, listed
        self.gaps: dict[str, str] = {}

    def value(self, value: Any, path: str) -> Any:
        tracked = [*self._estimator.train_metrics, *self._estimator.val_metrics]
        if isinstance(value, (NDArray, np.ndarray, np.generic)):
            return self.value(plain(value), path)
        if isinstance(value, float) and not np.isfinite(value):
            return {"number": repr(value)}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, (os.PathLike, timedelta)):
            return value.total_seconds() if isinstance(value, timedelta) else os.fspath(value)
        if isinstance(value, (list, tuple)):
            return [self.value(item, f"{path}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {"dict": self.arguments(value, path)}
        if any(value is metric for metric in tracked):
            return {"metric": value.name}
        if value == self._estimator.evaluate:
            return {"method": "evaluate"}
        earlier = [i for i, handler in enumerate(self._handlers) if handler is value]
        return {"handler": earlier[0]} if earlier else self.instance(value, path)

    def arguments(self, arguments: Mapping[str, Any], path: str) -> dict[str, Any]:
        return {name: self.value(value, f"{path}.{name}") for name, value in arguments.items()}

    def instance(self, value: Any, path: str) -> Any:
        name = type(value).__name__
        if (arguments := _arguments_by_name(value)) is not None:
            return {"class": name, "arguments": self.arguments(arguments, path)}
        if _SCHEDULERS.get(name) is type(value):
            return {"scheduler": name, "attributes": self.arguments(vars(value), path)}
        if inspect.isroutine(value) or hasattr(value, "function"):
            return self.gap(path, "a function")
        return self.gap(path, f"a {name}, which is not a registered class")

    def gap(self, path: str, what: str) -> dict[str, str]:
        self.gaps[path] = what
        return {"supply": path}

    def optimizer(self, trainer: Trainer) -> Any:
        optimizer = trainer.optimizer
        kind = type(optimizer)
        if mx.optimizer.Optimizer.opt_registry.get(kind.__name__.lower()) is not kind:
            return self.gap(
                "optimizer", f"a {kind.__name__}, which mx.optimizer has not registered"
            )
        scale = trainers.gradient_scale(trainer, with_amp=False)
        now = {**vars(optimizer), "learning_rate": optimizer.lr, "rescale_grad": scale}
        if optimizer.lr_scheduler is not None:
            now["learning_rate"] = getattr(optimizer.lr_scheduler, "base_lr", optimizer.lr)
        names = {name for base in kind.__mro__[:-1] for name in inspect.signature(base).parameters}
        settings = {name: now[name] for name in sorted(names & now.keys() - {"param_dict"})}
        return {"name": kind.__name__, "settings": self.arguments(settings, "optimizer")}

    def metric(self, metric: Metric, path: str) -> Any:
        kind = getattr(metrics, type(metric).__name__, None)
        if kind is None or type(metric) not in (kind, getattr(mx_metric, kind.__name__, None)):
            return self.gap(path, f"a {type(metric).__name__}, which is not a built-in metric")
        config = metric.get_config()
        for name in inspect.signature(kind).parameters.keys() & {"average", "axis"}:
            if (value := vars(metric).get(name, vars(metric).get(f"_{name}"))) is not None:
                config[name] = value  # MXNet's configs leave these out
        return self.arguments(config, path)


def describe(
    estimator: Estimator, event_handlers: Handler | Iterable[Handler] | None = None
) -> str:
    """JSON for the estimator's optimizer and metrics as they are now, and for these handlers.

    Its "not_described" lists each part that JSON cannot hold, such as a function or a loader.
    """
    listed = check_handlers(event_handlers)
    describer = _Describer(estimator, listed)
    description = {"format": _FORMAT, "optimizer": describer.optimizer(estimator.trainer)}
    names = trainer_parameters(estimator)
    everything = len(names) == len(set(estimator.net.collect_params().values()))
    description["trained"] = None if everything else list(names)
    for role in ("train_metrics", "val_metrics"):
        members = enumerate(getattr(estimator, role))
        description[role] = [describer.metric(each, f"{role}[{i}]") for i, each in members]
    description["handlers"] = [
        describer.instance(x, f"handlers[{i}]") for i, x in enumerate(listed)
    ]
    return json.dumps({**description, "not_described": describer.gaps}, indent=2)


class _Builder:
    estimator: Estimator

    def __init__(self, described_handlers: list[Any], supply: Mapping[str, Any]) -> None:
        self._described, self._supply = described_handlers, supply
        self._built: dict[int, Any] = {}

    def handler(self, index: int) -> Any:
        if index not in self._built:
            self._built[index] = self.value(self._described[index])
        return self._built[index]

    def arguments(self, described: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.value(value) for name, value in described.items()}

    def value(self, described: Any) -> Any:
        if isinstance(described, list):
            return [self.value(item) for item in described]
        if not isinstance(described, dict):
            return described
        if "class" in described:
            kind = _named(_classes, described["class"])
            return kind(**self.arguments(described.get("arguments", {})))
        if "scheduler" in described:
            scheduler: Any = object.__new__(_named(_SCHEDULERS, described["scheduler"]))
            vars(scheduler).update(self.arguments(described["attributes"]))
            return scheduler
        ((kind, content),) = described.items()
        builders: dict[str, Any] = {
            "number": float,
            "dict": self.arguments,
            "handler": self.handler,
            "metric": self._tracked,
            "method": lambda name: {"evaluate": self.estimator.evaluate}[name],
            "supply": self._supplied,
        }
        return builders[kind](content)

    def metric(self, described: Any) -> Any:
        if "supply" in described:
            return self.value(described)
        config = self.arguments(described)
        known = {name: getattr(metrics, name) for name in metrics.__all__ if name != "create"}
        metric = _named(known, config.pop("metric"))(**config)
        metric.name = config["name"]  # top-k adds its k to the name each time
        return metric

    def optimizer(self, described: Any) -> Any:
        if "supply" in described:
            return self.value(described)
        kind = _named(mx.optimizer.Optimizer.opt_registry, described["name"].lower())
        return kind(**self.arguments(described["settings"]))

    def _tracked(self, name: str) -> Any:
        tracked = [*self.estimator.train_metrics, *self.estimator.val_metrics]
        return _named({metric.name: metric for metric in tracked}, name)

    def _supplied(self, path: str) -> Any:
        if path not in self._supply:
            raise ValueError(f"The description lacks {path}. Pass supply={{{path!r}: ...}}.")
        return self._supply[path]


def _named(known: Mapping[str, Any], name: str) -> Any:
    if name not in known:
        raise ValueError(
            f"The description names {name!r}, which is not among {', '.join(sorted(known))}. "
            "Register a class of your own with estimator.description.register."
        )
    return known[name]


def rebuild(
    description: str | bytes,
    net: Block,
    loss: Block,
    *,
    supply: Mapping[str, Any] | None = None,
    **options: Any,
) -> tuple[Estimator, list[Any]]:
    """The estimator and the handlers that `describe` described, for this net and loss.

    `supply` gives each part under "not_described". `options`, such as `context`, go to
    `Estimator`.
    """
    try:
        text = description.lstrip("\ufeff") if isinstance(description, str) else description
        parts = json.loads(text)
        if parts["format"] > _FORMAT:
            raise ValueError(f"Its format {parts['format']} is newer. Upgrade gluon-estimator.")
        builder = _Builder(parts["handlers"], supply or {})
        optimizer = builder.optimizer(parts["optimizer"])
        roles = [[builder.metric(x) for x in parts[r]] for r in ("train_metrics", "val_metrics")]
        with warnings.catch_warnings():  # a trainer can be made only once the net has its contexts
            warnings.filterwarnings("ignore", "No trainer specified")
            builder.estimator = Estimator(net, loss, roles[0], roles[1], **options)
        trained = net.collect_params()
        if parts.get("trained") is not None:
            trained = [_named(structural_names(net), name) for name in parts["trained"]]
        builder.estimator.trainer = mx.gluon.Trainer(trained, optimizer)
        return builder.estimator, [builder.handler(i) for i in range(len(parts["handlers"]))]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"It lacks {error}." if isinstance(error, KeyError) else error
        raise ValueError(f"The run cannot be rebuilt from this description. {cause}") from error
