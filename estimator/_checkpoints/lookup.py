"""Finds the checkpoint to use, and loads one outside a run."""

from __future__ import annotations

import logging
import os
from typing import NamedTuple

from .._checks import warn
from .._mxnet import Model
from .model import SavedModel
from .store import MANIFEST, Checkpoint, Damaged, Store


class Found(NamedTuple):
    checkpoint: Checkpoint
    saved: SavedModel
    numbers: tuple[int, int]
    skipped: list[str]


def newest_usable(model: Model, store: Store, with_optimizer: bool = True) -> Found | None:
    """None if there is no checkpoint at all. If there are some and none is usable, it raises."""
    faults: list[str] = []
    skipped: list[str] = []
    for name in store.newest_first():
        try:
            checkpoint = store.open(name)
            if not (with_optimizer and (checkpoint.manifest or {}).get("provisional")):
                saved = SavedModel(model, checkpoint, with_optimizer)
                return Found(checkpoint, saved, store.numbers(name) or (0, 0), skipped)
            fault = "its save was cut off before the state of the run was added"
        except Damaged as error:
            fault = str(error)
            faults.append(fault)
        skipped.append(name)
        warn(f"Skipping the checkpoint {name}: {fault}.", RuntimeWarning)
    if faults:
        raise ValueError(
            f"No checkpoint in {store.folder} is usable: {'; '.join(faults)}. Restore the files, "
            f"or move them away to start afresh. To accept files that you changed on purpose, "
            f"delete their {MANIFEST}."
        )
    return None


def load(
    model: Model,
    folder: str | os.PathLike[str],
    prefix: str,
    which: str,
    optimizer: bool,
    logger: logging.Logger,
) -> str:
    store = Store(folder, prefix)
    if not store.folder.is_dir():
        raise FileNotFoundError(f"There is no folder {store.folder} to load a checkpoint from.")
    name = store.best_name if which == "best" else os.fspath(which).removesuffix(".params")
    if which == "best" and not store.exists(name):
        name = _best_scored(store) or name
    name = name if store.exists(name) else f"{store.prefix}-{name}"
    if which == "latest" and (found := newest_usable(model, store, with_optimizer=False)):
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
        saved = SavedModel(model, checkpoint, optimizer)
    except ValueError:
        # To predict, the weights are enough, and the estimator may have the default trainer.
        saved = SavedModel(model, checkpoint, with_optimizer=False)
        logger.info(
            "Loaded the weights of %s alone: its optimizer does not fit the trainer.",
            checkpoint.name,
        )
    saved.apply()
    saved.apply_beside_net()
    saved.apply_further_trainers()
    return checkpoint.name


def _best_scored(store: Store) -> str | None:
    """The best of those that `keep_best` kept, by the monitor of the newest."""
    scores = {n: (store.manifest_or_none(n) or {}).get("score") for n in store.newest_first()}
    scored = {name: score for name, score in scores.items() if score}
    monitor = next((score["monitor"] for score in scored.values()), "")
    values = {name: float(x["value"]) for name, x in scored.items() if x["monitor"] == monitor}
    return (min if monitor.startswith("min") else max)(values, key=values.__getitem__, default=None)
