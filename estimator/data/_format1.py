"""Reads the data's position as format 1 of checkpoints stored it."""

from __future__ import annotations

from .._mxnet import generators
from ._journal import Pass, as_state
from ._source import Source, State


def migrated(source: Source, state: State, in_epoch: int) -> State:
    """Format 1 has the state as the epoch began, and numpy's generator as each pass did."""
    parts = {key: x for key, x in state.items() if key not in ("random", "batches")}
    position = state.get("batches", {"starts": [], "streamed": 0, "carried": parts["carried_over"]})
    parts["carried_over"] = position["carried"]
    is_stream = "batches" in state and source.data.epoch_length is not None
    at_epoch = generators.snapshots(state["random"])
    passes: list[Pass] = []
    for number, (generator, carried) in enumerate(position["starts"]):
        marks = {0: generators.snapshots({**state["random"], "numpy": generator})}
        rolls_over = getattr(source.data.source, "last_batch_handle", None) == "roll_over"
        start = {"carried_over": carried}
        passes.append(Pass(number, start, marks, draws=1 << 62 if rolls_over else 1))
    used = position["streamed"] if is_stream else in_epoch
    if is_stream and used:
        passes[-1].draws = used
    elif used:
        passes.append(Pass(len(passes), parts, {0: at_epoch}, draws=used))
    index = len(passes) - 1 if used else None
    now = {**as_state(passes), "open": index, "used": used, "now": parts}
    return {**now, "rewind": at_epoch if in_epoch else None} if is_stream else now
