"""The three random generators that a run draws from."""

from __future__ import annotations

import random
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .._run.state import run_of
from . import mx
from .dropout import seeded_dropout


def host_state() -> dict[str, Any]:
    return {"numpy": np.random.get_state(), "python": random.getstate()}


def set_host_state(state: dict[str, Any]) -> None:
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    mx.random.seed(seed % 2**31)


def all_from_seed(estimator: Any) -> AbstractContextManager[None]:
    """Surrounds a run, so that with a seed none of its operators draws from elsewhere."""
    on_gpu = any(context.device_type == "gpu" for context in estimator.context)
    if getattr(estimator, "_seed_of_runs", None) is None or not on_gpu:
        return nullcontext()
    return seeded_dropout([estimator.net, estimator.val_net, estimator.loss, estimator.val_loss])


def reseed_mxnet(estimator: Any, *point: int) -> None:
    """MXNet's generator cannot be read, so a seeded run sets it anew wherever it may resume."""
    seed = getattr(estimator, "_seed_of_runs", None)
    if seed is not None:
        sequence = np.random.SeedSequence([seed, run_of(estimator).crew.rank, *point])
        mx.random.seed(int(sequence.generate_state(1)[0] >> 1))
