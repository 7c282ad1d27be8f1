"""Passes a batch to the GPUs through pinned memory, so that its transfer can overlap a step.

MXNet keeps no pool of pinned memory, and to free any waits for the device. So a few buffers are
used in turn. The engine writes each again only when its last transfer is done.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._mxnet import Array, Batch, Context, NDArray, mx

_BUFFERS_A_FIELD = 3  # one for each batch that can be in flight
# CUDA sends a small array with the call itself, and a huge one would pin too much memory.
_LEAST_BYTES, _MOST_BYTES = 1 << 16, 1 << 28


class Staging:
    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int, Any], Array] = {}
        self._turn = 0

    def staged(self, batch: Batch, positions: Sequence[Any], contexts: Sequence[Context]) -> Batch:
        """The batch with these fields in buffers. They are good only to be sent to `contexts`."""
        if type(batch) not in (list, tuple) or any(x.device_type != "gpu" for x in contexts):
            return batch
        self._turn = (self._turn + 1) % _BUFFERS_A_FIELD
        return [
            self._pinned(position, field, contexts[0]) if position in positions else field
            for position, field in enumerate(batch)
        ]

    def _pinned(self, position: int, field: Any, device: Context) -> Any:
        if type(field) is not NDArray or field.stype != "default" or mx.autograd.is_recording():
            return field
        shape, dtype = field.shape, field.dtype
        size, width = math.prod(shape), np.dtype(dtype).itemsize
        is_pageable = field.context.device_type in ("cpu", "cpu_shared")
        if not (is_pageable and _LEAST_BYTES <= size * width <= _MOST_BYTES):
            return field
        key = self._turn, position, dtype
        if key not in self._buffers or self._buffers[key].size < size:
            room = 1 << (size - 1).bit_length()  # so that growing lengths seldom need another
            self._buffers[key] = mx.nd.empty(room, mx.cpu_pinned(device.device_id), dtype)
        return field.copyto(self._buffers[key][:size].reshape(shape))
