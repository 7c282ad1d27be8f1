"""Says which fast paths a `fit` takes, from the last run's record and each path's own checks."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .._mxnet import Data, Shape, mx, trainers
from .._mxnet.gpu_memory import is_gpu
from .._mxnet.parameters import trainers_of
from .._mxnet.throttle import has_python_operators
from .._mxnet.unmodified import KNOWN_MXNET, NotYet, Unsupported, name_of
from .._step.passes.compiled import check_environment, check_uneven_shards
from .._step.passes.job import FieldCounts, training_job
from .._step.passes.layout import layout_for
from .._step.passes.losses import check_loss, is_hybridized
from .._step.passes.memory import MOST_CPU_BYTES, check_cpu_bytes
from .._step.passes.tracing import Trace, trace
from .._step.stage import Record
from .._step.step import step_of
from .._step.training_branch import TRAINS_FIRST_GRAPH
from .._step.training_options import options_of
from .._step.transfer import LEAST_PINNED_BYTES, MOST_PINNED_BYTES
from .._step.updates.compiled import check_update
from ..batch_processor import fields_of
from ..data import Batches
from ..data._array_batches import check_gathering, shapes_of_batch
from ..data._loader import photos_of
from ..data._transforms import BatchTransforms
from ..metrics._registry import runs_compiled

if TYPE_CHECKING:
    from ..estimator import Estimator

_PASS, _LOSS, _TRANSFERS = "The step as one graph", "The loss as a graph", "Pinned transfers"


def explain(estimator: Estimator, data: Data, users_step: str | None) -> str:
    """The text of `Estimator.explain`: a line for each fast path, and perhaps a remedy.

    `users_step` names the user's method that overrides the computing of gradients, if there is one.
    """
    if step_of(estimator).passes.record.steps:
        users_step = None  # our passes have run, so that method calls its base class
    checks: dict[str, Callable[[], str]] = {
        "Gathering batches": partial(_gathering, data),
        _PASS: partial(_in_our_step, users_step, partial(_pass, estimator, data)),
        _LOSS: partial(_in_our_step, users_step, partial(_loss, estimator)),
        _TRANSFERS: partial(_in_our_step, users_step, _transfers),
        "The optimizer's update": partial(_update, estimator),
        "Running ahead": _running_ahead,
    }
    lines = {title: _answer(estimator, check) for title, check in checks.items()}
    if lines[_PASS].startswith("yes"):
        del lines[_LOSS]
    if not all(map(is_gpu, estimator.context)):
        del lines[_TRANSFERS]
    lines["Compiled metrics"] = _metrics(estimator)
    return "\n".join(f"{title}: {answer}" for title, answer in lines.items())


def _answer(estimator: Estimator, check: Callable[[], str]) -> str:
    """Run one check, which either returns its answer or raises `Unsupported`."""
    try:
        if not estimator.fast_paths:
            raise Unsupported(
                "Fast paths are turned off.",
                "Leave out fast_paths=False and ESTIMATOR_FAST_PATHS=0.",
            )
        if not (KNOWN_MXNET or check is _running_ahead):
            raise Unsupported(f"This is MXNet {mx.__version__}.", "Install 1.9.1.")
        return check()
    except Unsupported as refusal:
        return f"no. {_with_remedy(refusal)}"


def _with_remedy(refusal: Unsupported) -> str:
    return f"{refusal.reason}\n    Remedy: {refusal.remedy}" if refusal.remedy else refusal.reason


def _as_recorded(record: Record, how: str = "") -> str:
    share = f"{record.compiled} of the last run's {record.steps} steps"
    if record.refusal is None or (record.compiled and isinstance(record.refusal, NotYet)):
        return f"yes{how}, in {share}."
    if record.compiled:
        return f"in part{how}: {share}. {_with_remedy(record.refusal)}"
    return f"not in the last run. {_with_remedy(record.refusal)}"


def _in_our_step(users_step: str | None, check: Callable[[], str]) -> str:
    if users_step is not None:
        raise Unsupported(
            f"{users_step} computes the gradients, unless it calls its base class.",
            "If it only picks fields, use BatchProcessor(inputs=, labels=).",
        )
    return check()


def _gathering(data: Data) -> str:
    if isinstance(data, Batches):
        is_loader = isinstance(data.source, mx.gluon.data.DataLoader)
        remedy = "Pass the loader itself." if is_loader else ""
        raise Unsupported("Batches takes what its source yields.", remedy)
    if photos := photos_of(data, BatchTransforms()):
        return photos.describe()
    check_gathering(data)
    return "yes."


def _pass(estimator: Estimator, data: Data) -> str:
    passes, job = step_of(estimator).passes, training_job(estimator)
    on_gpu, keys = is_gpu(estimator.context[0]), fields_of(estimator.batch_processor)
    check_environment(job, on_gpu)
    if step_of(estimator).branch.keeps_first_graphs(job.net):
        raise TRAINS_FIRST_GRAPH.detached()
    counts, options = FieldCounts(*map(len, keys)), options_of(estimator.batch_processor)
    if options is not None and options.class_weights is not None:
        counts = counts._replace(weights=1)
    traced = trace(job, FieldCounts(*(passes.counts or counts)), on_gpu)
    if passes.record.steps:
        return _as_recorded(passes.record)
    shapes = shapes_of_batch(data) if options is None else None  # a transform may change them
    positions = [key for role in keys for key in role]
    if shapes is not None and not traced.counts.weights and {*positions} <= {*range(len(shapes))}:
        _check_shapes(traced, [shapes[key] for key in positions], len(estimator.context), on_gpu)
        if not on_gpu:
            return "yes."
    room = "half of the free memory" if on_gpu else f"{MOST_CPU_BYTES >> 20} MiB"
    return f"yes, for dense batches whose graph fits in {room}."


def _check_shapes(traced: Trace, shapes: list[Shape], devices: int, on_gpu: bool) -> None:
    """Raise `Unsupported` if the shards of a batch with these shapes would not be bound."""
    samples = shapes[0][0]
    sizes = {math.ceil(samples / devices), max(samples // devices, 1)}  # the largest and smallest
    layouts = [layout_for(traced, [(size, *shape[1:]) for shape in shapes]) for size in sizes]
    if not on_gpu:
        check_cpu_bytes(devices * max(layout.most_bytes for layout in layouts))
    if len(sizes) > 1:
        check_uneven_shards(layouts)


def _loss(estimator: Estimator) -> str:
    if not is_hybridized(estimator.loss):
        check_loss(estimator.loss)
    return "yes."


def _transfers() -> str:
    return f"yes, for fields of {LEAST_PINNED_BYTES >> 10} KiB to {MOST_PINNED_BYTES >> 20} MiB."


def _update(estimator: Estimator) -> str:
    all_trainers, step, answers = trainers_of(estimator), step_of(estimator), {}
    for index, trainer in enumerate(all_trainers):
        if len(all_trainers) > 1 and not trainers.trainable(trainer):
            continue
        try:
            check_update(trainer)
        except Unsupported as refusal:
            which = f"For trainer[{index}]: " if len(all_trainers) > 1 else ""
            raise Unsupported(which + refusal.reason, refusal.remedy) from None
        stage = step.updates[index] if len(step.updates) == len(all_trainers) else None
        if stage is not None and stage.record.steps:
            how = "" if stage.compiled is None else f", {stage.compiled.describe()}"
            answers[index] = _as_recorded(stage.record, how)
        elif step.passes.record.steps:
            answers[index] = "not in the last run. GradientUpdateHandler made no update."
    if len(set(answers.values())) > 1:
        verdict = "yes." if all(x.startswith("yes") for x in answers.values()) else "in part."
        return verdict + "".join(f"\n    trainer[{index}]: {x}" for index, x in answers.items())
    return next(iter(answers.values()), "yes.")


def _running_ahead() -> str:
    if has_python_operators():
        raise Unsupported(
            "A Custom operator runs Python beside the loader.", "Build it from MXNet's operators."
        )
    return "yes."


def _metrics(estimator: Estimator) -> str:
    metrics = [*estimator.train_metrics, *estimator.val_metrics]
    slow = dict.fromkeys(name_of(metric) for metric in metrics if not runs_compiled(metric))
    if not slow:
        return "yes."
    return (
        f"no. The update of {', '.join(slow)} is Python, and may wait for each batch.\n"
        "    Remedy: Use one from estimator.metrics, or measure it in validation only."
    )
