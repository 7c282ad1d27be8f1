"""Saves a checkpoint in two steps: MXNet's files at the handler's turn, and the rest after it.

The later handlers of an event must have run before the state of the run is taken. Syncing and
checksums happen on a thread, unless code of the user's own might look for the files.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._distributed.workers import Crew
from .._io import atomic, codec
from .._mxnet.generators import reseed_mxnet
from .._run.state import RunState, run_of
from . import model
from . import run_state as progress
from .store import ARRAYS, PARAMS, STATES, Store


class Audience(NamedTuple):
    """Who else takes part in the event at which a checkpoint is saved."""

    later: list[Any]  # the handlers whose turn is still to come
    watched: bool  # code of the user's own will run before the event is over
    background: bool


def writer_for(run: RunState, folder: Any, prefix: str) -> Writer:
    """Handlers of one run share a folder's lock, so that one can save by epoch and one by batch."""
    key = (Writer, os.fspath(folder), prefix)
    if key not in run.shared:
        same = (Writer, os.path.realpath(os.path.join(folder, f"{prefix}-")))
        if same not in run.shared:
            writer = Writer(Store(folder, prefix), run.crew.sharing("checkpoints"))
            if run.active and writer.crew.first:
                run.cleanup.enter_context(writer.store.locked())
                run.cleanup.callback(writer.close)
            run.shared[same] = writer
        run.shared[key] = run.shared[same]
    return run.shared[key]


class Writer:
    def __init__(self, store: Store, crew: Crew) -> None:
        self.store, self.crew = store, crew
        self.saved_at: tuple[int, int] | None = None  # the epoch and batch of the last save
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: list[tuple[str | None, Future[None]]] = []
        self._failed = False
        self._unfinished: dict[str, tuple[Callable[[], None], Audience]] = {}

    def save(
        self,
        estimator: Any,
        name: str,
        score: dict[str, Any] | None,
        audience: Audience,
        expired: Callable[[], list[str]],
    ) -> None:
        """Save under `name`, and once that is committed, delete the checkpoints now `expired`."""
        run, background = run_of(estimator), audience.background
        writes = self.crew.first  # the other workers only send their state
        content = {**self._stage(estimator, name), "score": score} if writes else {}

        def commit(states: list[Any] | None) -> None:
            if not writes:
                return
            self._commit(name, content, states, background and run.active)
            for old in expired():
                self._run(partial(self.store.delete, old), background and run.active)

        if not (run.active and self.store.numbers(name)):  # no run resumes from its state
            commit(None)
            return
        if writes and audience.watched and not background:  # they may expect MXNet's files
            self._commit(name, {**content, "provisional": True}, None, background=False)
        position = run.position
        self.saved_at = saved_at = (position.epoch, position.batch)

        def finish() -> None:
            if self._unfinished.pop(name, None) is None:
                return
            if position.batch != saved_at[1]:  # a subclass saved before a step, not after one
                commit(None)
                return
            encoder = codec.Encoder(estimator.context, prefix=f"{self.crew.rank}.")
            encoded = encoder.encode(progress.capture(estimator))  # a copy, taken now
            exact = not audience.watched and len(estimator.context) == 1
            weights = progress.capture_weights(estimator, exact and writes, self.crew)
            commit(self.crew.gather((encoded, encoder.arrays, weights)))
            if position.batch_in_epoch:
                reseed_mxnet(estimator, position.epoch, position.batch, 1)

        self._unfinished[name] = finish, audience
        self.crew.agree_after_this_batch()
        run.at("event_done", finish)

    def _stage(self, estimator: Any, name: str) -> dict[str, Any]:
        """Write MXNet's pair of files, and return what the manifest is to say of them."""
        # One checkpoint may queue behind another of the same step, but never behind its own name.
        if len(self._jobs) > 3 or any(job[0] == name for job in self._jobs):
            self.wait()
        self.store.stage(name, PARAMS, lambda path: estimator.net.save_parameters(str(path)))
        try:
            self.store.stage(name, STATES, lambda path: estimator.trainer.save_states(str(path)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(
                f"Could not save {self.store.path(name, STATES)}, which is MXNet's pickle of the "
                f"optimizer: {error}. Define its scheduler at the top level of a module."
            ) from error
        return model.describe(estimator)

    def _commit(
        self, name: str, content: dict[str, Any], states: list[Any] | None, background: bool
    ) -> None:
        """`states` has each worker's progress, arrays and weights; None commits MXNet's files."""
        encoder, encoded = codec.Encoder(), [state for state, _, _ in states or ()]

        def write() -> None:
            params = self.store.path(name, PARAMS)
            params = atomic.staged(params) if atomic.staged(params).exists() else params
            with atomic.saving(self.store.path(name, ARRAYS)):
                for state, arrays, weights in states or ():
                    encoder.arrays.update(arrays)
                    state["weights"] = encoder.encode(progress.differing(weights, params))
            if states:
                self.store.stage(name, ARRAYS, lambda path: _save_arrays(path, encoder.arrays))
            suffixes = [PARAMS, STATES, ARRAYS] if states else [PARAMS, STATES]
            self.store.commit(name, {**content, "workers": encoded}, suffixes)

        self._run(write, background, name)

    def _run(self, job: Callable[[], None], background: bool, name: str | None = None) -> None:
        """Run `job` after those before it, and only if they all succeeded."""
        if not background:
            self.wait()
            job()
            return

        def guarded() -> None:
            if not self._failed:
                self._failed = True
                job()
                self._failed = False

        self._thread = self._thread or ThreadPoolExecutor(1, "checkpoint")
        self._jobs.append((name, self._thread.submit(guarded)))

    def report(self) -> None:
        """Raise the error of a background save that has failed."""
        while self._jobs and self._jobs[0][1].done():
            self._jobs.pop(0)[1].result()

    def wait(self) -> None:
        while self._jobs:
            self._jobs[0][1].exception()
            self.report()

    def close(self) -> None:
        try:
            # A later handler raised. The save stands, unless one with state missed the event.
            for name, (finish, audience) in list(self._unfinished.items()):
                if self.crew.size > 1 or any(map(progress.would_miss_event, audience.later)):
                    self.store.abandon(name)
                else:
                    finish()
        finally:
            if self._thread is not None:
                self._thread.shutdown()
        self.report()


def _save_arrays(path: Path, arrays: codec.Arrays) -> None:
    with open(path, "wb") as file:
        np.savez(file, **arrays)
