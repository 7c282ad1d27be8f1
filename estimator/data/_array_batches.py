"""Builds a batch of an `ArrayDataset` with one gather a field, in place of one read a sample."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._mxnet import Data, NDArray, mx
from .._mxnet.arrays import TYPE_FLAGS, from_numpy
from .._mxnet.unmodified import untouched

_data = mx.gluon.data
_is_plain_loader = untouched(_data.DataLoader, "__iter__", "_prefetch_iter")
_is_plain_dataset = untouched(_data.ArrayDataset, "__getitem__")


def can_gather(loader: Data) -> bool:
    return (
        _is_plain_loader(loader)
        and _is_plain_dataset(loader._dataset)
        and loader._batchify_fn is _data.dataloader.default_batchify_fn
        and loader._num_workers == 0
        and not loader._pin_memory
        and loader._iter is None
        and not loader.auto_reload
    )


def gathered(loader: Data, index_batches: Iterator[Any]) -> Iterator[Any]:
    for samples in index_batches:
        dataset = loader._dataset  # read anew, like its fields: a handler may have replaced them
        batch = _gather(dataset, samples) if _is_plain_dataset(dataset) else None
        yield loader._batchify_fn([dataset[i] for i in samples]) if batch is None else batch


def _gather(dataset: Any, samples: Any) -> Any:
    """None where the plain path must say what the batch is, or what is wrong with it."""
    indices = np.asarray(samples) if isinstance(samples, (list, np.ndarray)) else None
    if indices is None or indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
        return None
    fields = [_take(field, indices.astype(np.intp, copy=False)) for field in dataset._data]
    if any(field is None for field in fields):
        return None
    if mx.is_np_array():
        fields = [field.as_np_ndarray() for field in fields]
    return fields if len(fields) > 1 else fields[0]


def _take(field: Any, indices: np.ndarray) -> Any:
    if type(field) is np.ndarray:
        if field.dtype not in TYPE_FLAGS or not field.size:
            return None
        # `take` would first copy the whole of an array that is not contiguous.
        rows = field.take(indices, axis=0) if field.flags.c_contiguous else field[indices]
        return from_numpy(np.ascontiguousarray(rows), mx.current_context())
    if type(field) is (mx.np.ndarray if mx.is_np_array() else NDArray):
        shape, context = field.shape, field.context
        if len(shape) < 2 or np.dtype(field.dtype) not in TYPE_FLAGS:
            return None
        if indices.min() < 0 or indices.max() >= shape[0]:
            return None
        positions = from_numpy(indices.astype(np.int64, copy=False), context)
        return mx.nd.take(field.as_nd_ndarray(), positions)
    return None
