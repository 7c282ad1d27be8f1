"""The three random generators that a run draws from."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from . import mx


def host_state() -> dict[str, Any]:
    return {"numpy": np.random.get_state(), "python": random.getstate()}


def set_host_state(state: dict[str, Any]) -> None:
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    mx.random.seed(seed % 2**31)
