"""Finds the checkpoint to use, and takes a run up where it left off."""

from __future__ import annotations

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._io import codec
from .._mxnet.generators import reseed_mxnet
from .._mxnet.parameters import trainer_parameters
from .._run.state import Position, run_of
from . import run_state as progress
from .model import SavedModel
from .store import ARRAYS, MANIFEST, Checkpoint, Damaged, Store


class Found(NamedTuple):
    checkpoint: Checkpoint
    model: SavedModel
    numbers: tuple[int, int]
    skipped: list[str]


def newest_usable(estimator: Any, store: Store, with_optimizer: bool = True) -> Found | None:
    """None if there is no checkpoint at all. If there are some and none is usable, it raises."""
    faults: list[str] = []
    skipped: list[str] = []
    for name in store.newest_first():
        try:
            checkpoint = store.open(name)
            if not (with_optimizer and (checkpoint.manifest or {}).get("provisional")):
                model = SavedModel(estimator, checkpoint, with_optimizer)
                return Found(checkpoint, model, store.numbers(name) or (0, 0), skipped)
            fault = "its save was cut off before the state of the run was added"
        except Damaged as error:
            fault = str(error)
            faults.append(fault)
        skipped.append(name)
        warnings.warn(f"Skipping the checkpoint {name}: {fault}.", RuntimeWarning, stacklevel=2)
    if faults:
        raise ValueError(
            f"No checkpoint in {store.folder} is usable: {'; '.join(faults)}. Restore the files, "
            f"or move them away to start afresh. To accept files that you changed on purpose, "
            f"delete their {MANIFEST}."
        )
    return None


def find_for_resume(estimator: Any, store: Store) -> Found | None:
    """The first worker finds it, and sends it to the others: they need not share its disk."""
    run = run_of(estimator)
    crew = run.crew.sharing("checkpoints")
    if crew.size != run.crew.size:
        raise ValueError(
            "To resume, every worker needs a CheckpointHandler with the same periods. "
            "Give it to all of them: only the first one writes."
        )
    found = newest_usable(estimator, store) if crew.first else None
    if crew.size == 1:
        return found
    paths = found.checkpoint.files.items() if found else ()
    files = {suffix: np.fromfile(path, np.uint8) for suffix, path in paths}
    sent = crew.broadcast(found and [found.checkpoint.name, found.checkpoint.manifest, files])
    if sent and not crew.first:
        name, manifest, files = sent
        folder = Path(run.cleanup.enter_context(tempfile.TemporaryDirectory()))
        checkpoint = Checkpoint(
            name, {suffix: folder / f"sent{suffix}" for suffix in files}, manifest
        )
        for suffix, content in files.items():
            checkpoint.files[suffix].write_bytes(content.tobytes())
        found = Found(
            checkpoint, SavedModel(estimator, checkpoint), store.numbers(name) or (0, 0), []
        )
    crew.gather(None)  # any worker that it does not fit has said so by now
    return found


def load(
    estimator: Any, folder: str | os.PathLike[str], prefix: str, which: str, optimizer: bool
) -> str:
    store = Store(folder, prefix)
    if not store.folder.is_dir():
        raise FileNotFoundError(f"There is no folder {store.folder} to load a checkpoint from.")
    name = store.best_name if which == "best" else os.fspath(which).removesuffix(".params")
    if which == "best" and not store.exists(name):
        name = _best_scored(store) or name
    name = name if store.exists(name) else f"{store.prefix}-{name}"
    if which == "latest" and (found := newest_usable(estimator, store, with_optimizer=False)):
        checkpoint = found.checkpoint
    elif which != "latest" and os.path.basename(name) == name and store.exists(name):
        try:
            checkpoint = store.open(name)
        except Damaged as error:
            raise ValueError(f"{name} is damaged: {error}. Load another checkpoint.") from None
    else:
        names = [*store.newest_first(), *filter(store.exists, [store.best_name])]
        raise FileNotFoundError(
            f"{store.folder} has no checkpoint {which!r} with the prefix {store.prefix!r}. "
            + (f"It has {', '.join(names)}." if names else "Check model_dir and model_prefix.")
        )
    try:
        saved = SavedModel(estimator, checkpoint, optimizer)
    except ValueError:
        # To predict, the weights are enough, and the estimator may have the default trainer.
        saved = SavedModel(estimator, checkpoint, with_optimizer=False)
        estimator.logger.info(
            "Loaded the weights of %s alone: its optimizer does not fit the trainer.",
            checkpoint.name,
        )
    saved.apply()
    return checkpoint.name


def _best_scored(store: Store) -> str | None:
    """The best of those that `keep_best` kept, by the monitor of the newest."""
    scores = {n: (store.manifest_or_none(n) or {}).get("score") for n in store.newest_first()}
    scored = {name: score for name, score in scores.items() if score}
    monitor = next((score["monitor"] for score in scored.values()), "")
    values = {name: float(x["value"]) for name, x in scored.items() if x["monitor"] == monitor}
    return (min if monitor.startswith("min") else max)(values, key=values.__getitem__, default=None)


def resume(estimator: Any, found: Found, epoch_period: Any, batch_period: Any) -> None:
    run, manifest = run_of(estimator), found.checkpoint.manifest or {}
    if not (manifest.get("workers") and run.active):
        found.model.apply()
        run.position = _position_by_name(estimator, *found.numbers, epoch_period, batch_period)
        run.resumed = run.active
        return
    with np.load(found.checkpoint.files[ARRAYS]) as arrays:
        workers = manifest["workers"]
        state = codec.decode(workers[run.crew.rank % len(workers)], arrays, estimator.context)
        if not run.crew.first:
            state["weights"] = {
                **_trained(estimator, workers[0]["weights"], arrays),
                **state["weights"],
            }

    def restore_model() -> None:
        found.model.apply()
        progress.restore_model(estimator, state)

    def restore_rest() -> None:
        if position.batch_in_epoch:
            restore_model()  # again, for epoch_begin has now been called twice for this epoch
            reseed_mxnet(estimator, position.epoch, position.batch, 1)
        progress.restore_rest(estimator, state)

    restore_model()
    progress.restore_position(estimator, state)
    position, run.resumed = run.position, True
    if position.batch_in_epoch:  # a handler may have cause to stop before the epoch goes on
        run.at("started", lambda: progress.restore_handlers(estimator, state))
    run.at("positioned", restore_rest)


def _trained(estimator: Any, weights: dict[str, Any], arrays: Any) -> dict[str, Any]:
    """The first worker saves these for all."""
    names = {name for name, p in trainer_parameters(estimator).items() if p.grad_req != "null"}
    return codec.decode({name: weights[name] for name in names & weights.keys()}, arrays)


def _position_by_name(
    estimator: Any, epoch: int, batch: int, epoch_period: Any, batch_period: Any
) -> Position:
    """All that MXNet's own checkpoints tell. One saved after a batch counts batches from 0."""
    feed = run_of(estimator).feed
    epoch_length, by_epochs = feed and feed.length(), bool(estimator.max_epoch)
    whole = (epoch + 1) * (epoch_length or 0)
    after_batch = batch_period and (
        not epoch_period or ((batch + 1) % batch_period == 0 and batch != whole)
    )
    if after_batch and epoch_length:
        epoch, index = divmod(batch, epoch_length)
        return Position(epoch, batch + 1, index + 1)
    if after_batch:
        return Position(epoch + 1, batch + 1)
    if not by_epochs and epoch_length and whole - epoch_length < batch < whole - 1:
        return Position(epoch, batch, batch % epoch_length, epoch_closed=True)
    return Position(epoch + 1, whole if batch == whole - 1 else batch)
