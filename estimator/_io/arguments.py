"""Keeps a constructor's arguments, from which `description` writes an object as JSON."""

from __future__ import annotations

from typing import Any


class RemembersArguments:
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        instance = super().__new__(cls)
        if cls.__module__.startswith("estimator."):  # a user's class must ask, by `register`
            vars(instance)["_described_by"] = args, kwargs
        return instance
