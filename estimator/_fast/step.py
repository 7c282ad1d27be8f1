from typing import Any


def step(estimator: Any, size: int) -> bool:
    return False
