"""What a shortcut keeps from one step to the next lives on the estimator, and dies with it."""

from __future__ import annotations

from typing import Any, TypeVar

_Kind = TypeVar("_Kind")


class _Kept(dict):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # a deep copy or a pickle of the estimator starts afresh


def kept_by(estimator: Any, kind: type[_Kind]) -> _Kind:
    kept = vars(estimator).get("_kept_by_shortcuts")
    if type(kept) is not _Kept:
        kept = vars(estimator)["_kept_by_shortcuts"] = _Kept()
    return kept.get(kind) or kept.setdefault(kind, kind())
